/* Checking the options, parsing --devices, and falling back from one GPU to another or to the CPU. */
#include "engine/devices.h"

#include "base/abi.h"
#include "base/callbacks.h"
#include "base/quota.h"
#include "plan/gpu_choice.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_THREADS = 1024, MAX_INDEX_DIGITS = 4 };

static moraine_status check_options(const moraine_options *options, moraine_error *error) {
    if (options->threads > MAX_THREADS)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "--threads is %" PRIu32 ", but may be at most %d",
                       options->threads, MAX_THREADS);
    if (options->pin_pcie && !(options->pcie_fraction >= 0 && options->pcie_fraction <= 1))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "--pcie-frac is %g, but must be from 0 to 1",
                       options->pcie_fraction);
    if (options->batch > MR_DECODE_ROWS || options->spec > MR_DECODE_ROWS)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "--%s is %" PRIu32 ", but may be at most %d",
                       options->batch > options->spec ? "batch" : "spec",
                       MR_MAX(options->batch, options->spec), MR_DECODE_ROWS);
    if (!(options->spec_min_p >= 0 && options->spec_min_p <= 1))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "--spec-min-p is %g, but must be from 0 to 1",
                       options->spec_min_p);
    if (options->kv != MORAINE_KV_F16 && options->kv != MORAINE_KV_INT8)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "--kv is %d, but must be f16 or int8",
                       (int)options->kv);
    if (options->no_cache && options->cache_directory)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "--cache-dir needs the cache: leave it out, or --cache off");
    return MORAINE_OK;
}

static moraine_status parse_indices(const char *devices, mr_gpu_list *list, moraine_error *error) {
    for (const char *next = devices;; next++) {
        const size_t digits = strspn(next, "0123456789");
        if (digits == 0 || digits > MAX_INDEX_DIGITS || (next[digits] != '\0' && next[digits] != ','))
            return mr_fail(
                error, MORAINE_ERROR_ARGUMENT,
                "--devices is \"%s\", but must be auto, cpu, reference or indices of GPUs, as in 0 or 0,1",
                devices);
        if (list->count == MORAINE_MOST_GPUS)
            return mr_fail(error, MORAINE_ERROR_ARGUMENT, "--devices may name at most %d GPUs",
                           MORAINE_MOST_GPUS);
        list->indices[list->count++] = (uint32_t)strtoul(next, NULL, 10);
        next += digits;
        if (*next == '\0')
            return MORAINE_OK;
    }
}

/* Damaged files, impossible options and cancellations would be no different on the CPU. */
static bool is_gpu_failure(moraine_status status) {
    return status == MORAINE_ERROR_DEVICE || status == MORAINE_ERROR_MEMORY ||
           status == MORAINE_ERROR_UNSUPPORTED;
}

static mr_hardware describe_host(mr_cpu_level level) {
    mr_quota quota = mr_quota_find();
    return (mr_hardware){.level = level,
                         .threads = mr_thread_pool_default_threads(),
                         .ram_total = quota.ram_total,
                         .ram_available = quota.ram_available,
                         .bulk_threads = mr_thread_pool_bulk_threads()};
}

static moraine_status choose(const mr_model *model, mr_hardware host, const moraine_options *options,
                             mr_gpu_choice *choice, moraine_error *error) {
    MR_TRY(mr_device_choose(&choice->list.indices[0], error));
    choice->list.count = 1;
    const uint32_t present = mr_device_count();
    mr_gpu_list usable = {0};
    for (uint32_t index = 0; present > 1 && index < present && usable.count < MORAINE_MOST_GPUS; index++) {
        moraine_error reason;
        if (mr_device_probe(index, &usable.gpus[usable.count], &reason) == MORAINE_OK)
            usable.indices[usable.count++] = index;
        else
            mr_notice(options, "leaving out GPU %" PRIu32 ": %s", index, reason.message);
    }
    if (usable.count > 1)
        *choice = mr_choose_gpus(model, host, &usable, options);
    return MORAINE_OK;
}

static moraine_status try_gpus(const mr_model *model, mr_hardware host, const moraine_options *options,
                               mr_attempt *attempt, void *context, moraine_error *error) {
    mr_gpu_choice choice = {0};
    MR_TRY(choose(model, host, options, &choice, error));
    moraine_status status = attempt(context, options, host, &choice.list, error);
    for (uint32_t i = 0; i < choice.fallback_count && is_gpu_failure(status); i++) {
        mr_notice(options, "trying GPU %" PRIu32 " alone: %s", choice.fallbacks[i], error->message);
        status = attempt(context, options, host, &(mr_gpu_list){.count = 1, .indices = {choice.fallbacks[i]}},
                         error);
    }
    return status;
}

moraine_status mr_devices_try(const mr_model *model, const moraine_options *options, mr_attempt *attempt,
                              void *context, moraine_error *error) {
    moraine_options own = MORAINE_OPTIONS_INIT;
    MR_TRY(mr_sized_read(&own, options, "moraine_options", error));
    MR_TRY(check_options(&own, error));

    const char *devices = own.devices ? own.devices : "auto";
    mr_gpu_list named = {0};
    if (strcmp(devices, "reference") == 0)
        return attempt(context, &own, describe_host(MR_CPU_REFERENCE), &named, error);
    mr_hardware host = describe_host(mr_cpu_detect());
    if (strcmp(devices, "auto") != 0) {
        if (strcmp(devices, "cpu") != 0)
            MR_TRY(parse_indices(devices, &named, error));
        return attempt(context, &own, host, &named, error);
    }

    moraine_error reason = {0};
    const moraine_status status = try_gpus(model, host, &own, attempt, context, &reason);
    if (status == MORAINE_OK)
        return MORAINE_OK;
    if (!is_gpu_failure(status))
        return mr_fail(error, status, "%s", reason.message);
    mr_notice(&own, "running on the CPU: %s", reason.message);
    return attempt(context, &own, host, &named, error);
}
