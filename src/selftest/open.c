/* Opening a GPU with the fallbacks that its self-test found, and running that test if no result is saved. */
#include "base/callbacks.h"
#include "base/numbers.h"
#include "selftest/selftest.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void mr_fallbacks_name(unsigned fallbacks, char *text, size_t bytes) {
    static const char *const names[] = {"portable kernels for decode", "portable kernels for prefill",
                                        "portable kernels for attention", "eager mode in place of graphs"};
    text[0] = '\0';
    for (size_t i = 0; i < MR_COUNT(names); i++) {
        const size_t used = strlen(text);
        if (fallbacks >> i & 1)
            snprintf(text + used, bytes - used, "%s%s",
                     !used                 ? ""
                     : fallbacks >> i == 1 ? " and "
                                           : ", ",
                     names[i]);
    }
}

moraine_status mr_selftest_renew(uint32_t index, const mr_device_info *gpu, const moraine_options *options,
                                 mr_selftest *test, moraine_error *error) {
    const mr_verdict before = mr_verdict_load(options->state_directory, mr_verdict_key(gpu));
    const moraine_status status = mr_selftest_run(index, &before, options->state_directory, test, error);
    const mr_verdict *verdict = status == MORAINE_OK ? &test->verdict : &before;
    moraine_error unsaved;
    if (mr_verdict_save(options->state_directory, mr_verdict_key(gpu), verdict, &unsaved) != MORAINE_OK)
        mr_notice(options, "the GPU's self-test will be repeated, because its result is not saved: %s",
                  unsaved.message);
    return status;
}

static moraine_status find_verdict(uint32_t index, const mr_device_info *gpu, const moraine_options *options,
                                   mr_verdict *verdict, moraine_error *error) {
    *verdict = mr_verdict_load(options->state_directory, mr_verdict_key(gpu));
    if (verdict->outcome == MR_USABLE || verdict->outcome == MR_UNUSABLE)
        return MORAINE_OK;
    MR_TRY(mr_progress(options, "testing the GPU", 0, 1, error));
    mr_selftest *test = malloc(sizeof *test);
    if (!test)
        return mr_fail_memory(error, "the self-test");
    const moraine_status status = mr_selftest_renew(index, gpu, options, test, error);
    if (status == MORAINE_OK)
        *verdict = test->verdict;
    free(test);
    MR_TRY(status);
    return mr_progress(options, "testing the GPU", 1, 1, error);
}

moraine_status mr_selftest_admit(const mr_device_info *gpu, const mr_verdict *verdict, moraine_error *error) {
    if (verdict->outcome == MR_SELFTEST_CRASHED)
        return mr_fail(error, MORAINE_ERROR_DEVICE,
                       "the %s stopped working in the self-test (%s). Start Moraine again, which tries the "
                       "portable kernels",
                       gpu->name, verdict->failure);
    if (verdict->outcome == MR_UNUSABLE)
        return mr_fail(
            error, MORAINE_ERROR_DEVICE,
            "the %s fails the self-test, even with the portable kernels (%s). That is most likely a fault of "
            "Moraine's, or of the compiler that built its kernels: please report what `moraine doctor` "
            "prints, and use --devices cpu until then. If the GPU is overclocked, try its stock settings",
            gpu->name, verdict->failure);
    return MORAINE_OK;
}

moraine_status mr_selftest_open(uint32_t index, const moraine_options *options, mr_device **device,
                                moraine_error *error) {
    *device = NULL;
    mr_device_info gpu;
    mr_verdict verdict = {.outcome = MR_USABLE};
    MR_TRY(mr_device_probe(index, &gpu, error));
    if (gpu.library && strncmp(gpu.driver, "HIP", strlen("HIP")) == 0) /* a machine may have several */
        mr_notice(options, "the %s uses %s from %s", gpu.name, gpu.driver, gpu.library);
    if (gpu.kernels_digest)
        MR_TRY(find_verdict(index, &gpu, options, &verdict, error));
    MR_TRY(mr_selftest_admit(&gpu, &verdict, error));
    if (verdict.fallbacks) {
        char instead[MR_FALLBACKS_TEXT];
        mr_fallbacks_name(verdict.fallbacks, instead, sizeof instead);
        mr_notice(
            options,
            "the %s fails part of the self-test (%s), so it runs more slowly, with %s. Please report what "
            "`moraine doctor` prints",
            gpu.name, verdict.failure, instead);
    }
    MR_TRY(mr_device_open_part(index, options->multiprocessors, device, error));
    mr_device_edit_info(*device)->fallbacks = verdict.fallbacks;
    return MORAINE_OK;
}
