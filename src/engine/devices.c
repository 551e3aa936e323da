#include "engine/devices.h"

#include "base/callbacks.h"
#include "base/quota.h"
#include "engine/sized.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_THREADS = 1024, MOST_INDEX_DIGITS = 4 };

static moraine_status check_options(const moraine_options *options, moraine_error *error) {
    if (options->threads > MOST_THREADS)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "--threads is %" PRIu32 ", but may be at most %d",
                       options->threads, MOST_THREADS);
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

static moraine_status parse_index(const char *devices, uint32_t *index, moraine_error *error) {
    size_t digits = strspn(devices, "0123456789");
    if (digits == 0 || digits > MOST_INDEX_DIGITS || devices[digits] != '\0')
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "--devices is \"%s\", but must be auto, cpu, reference or the index of one GPU",
                       devices);
    *index = (uint32_t)strtoul(devices, NULL, 10);
    return MORAINE_OK;
}

/* Damaged files, impossible options and cancellations would be no different on the CPU. */
static bool blames_the_gpu(moraine_status status) {
    return status == MORAINE_ERROR_DEVICE || status == MORAINE_ERROR_MEMORY ||
           status == MORAINE_ERROR_UNSUPPORTED;
}

static mr_hardware describe_host(mr_cpu_level level) {
    mr_quota quota = mr_quota_find();
    return (mr_hardware){.level = level,
                         .threads = mr_pool_default_threads(),
                         .ram_total = quota.ram_total,
                         .ram_available = quota.ram_available};
}

moraine_status mr_devices_try(const moraine_options *options, mr_attempt *attempt, void *context,
                              moraine_error *error) {
    moraine_options own = MORAINE_OPTIONS_INIT;
    MR_TRY(mr_sized_read(&own, options, "moraine_options", error));
    MR_TRY(check_options(&own, error));

    const char *devices = own.devices ? own.devices : "auto";
    if (strcmp(devices, "reference") == 0)
        return attempt(context, &own, describe_host(MR_CPU_REFERENCE), NULL, error);
    mr_hardware host = describe_host(mr_cpu_detect());
    if (strcmp(devices, "cpu") == 0)
        return attempt(context, &own, host, NULL, error);
    uint32_t index = 0;
    if (strcmp(devices, "auto") != 0) {
        MR_TRY(parse_index(devices, &index, error));
        return attempt(context, &own, host, &index, error);
    }

    moraine_error reason = {0};
    moraine_status status = mr_device_choose(&index, &reason);
    if (status == MORAINE_OK)
        status = attempt(context, &own, host, &index, &reason);
    if (status == MORAINE_OK)
        return MORAINE_OK;
    if (!blames_the_gpu(status))
        return mr_fail(error, status, "%s", reason.message);
    mr_notice(&own, "running on the CPU: %s", reason.message);
    return attempt(context, &own, host, NULL, error);
}
