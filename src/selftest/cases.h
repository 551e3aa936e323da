/* The self-test's cases: passes that run on a GPU and on the CPU's reference alike. Between them they
 * launch every kernel. */
#ifndef MR_SELFTEST_CASES_H
#define MR_SELFTEST_CASES_H

#include "backend/gpu/gpu.h"
#include "selftest/compare.h"
#include "selftest/random_model.h"

typedef struct mr_case_runner mr_case_runner;

typedef struct mr_test_case {
    mr_random_model_kind model;
    mr_gpu_limits limits;
    moraine_status (*run)(mr_case_runner *runner, moraine_error *error);
} mr_test_case;

enum { MR_TEST_CASES = 7, MR_PICTURE_SIDE = 3 }; /* in tokens */

/* Single operations, each on fresh inputs. */
extern const mr_test_case mr_test_cases[MR_TEST_CASES];
/* Whole decode passes, of which a back end may capture the first as a graph and replay it for the others. */
extern const mr_test_case mr_whole_passes_case;

/* What a case runs on. */
typedef struct mr_test_target {
    const mr_random_model *model;
    mr_backend *backend;
    mr_thread_pool *pool;
    /* Of the back end's GPU, or NULL. Its number of multiprocessors shapes the launches, so a case
     * overrides that with large and small ones. */
    mr_device_info *gpu;
} mr_test_target;

/* Free the outputs after a failure too. */
moraine_status mr_test_case_run(const mr_test_case *test_case, const mr_test_target *target,
                                mr_test_output **outputs, moraine_error *error);

#endif
