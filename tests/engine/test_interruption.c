/* A process that is suspended while the GPU waits for the CPU still gives its answer. */
#include "backend/gpu/context.h"
#include "engine/engine.h"
#include "pico.h"
#include "sim/sim.h"

#include <unistd.h>

enum { CALLS_BEFORE_THE_STALL = 9, STALL_SECONDS = 3 };

static mr_gpu_handler real;
static int calls;

static void compute_late(void *context, uint32_t layer, const uint32_t *choices, uint32_t picks,
                         mr_cpu_rows rows) {
    if (calls++ == CALLS_BEFORE_THE_STALL)
        sleep(STALL_SECONDS);
    real.compute_on_cpu(context, layer, choices, picks, rows);
}

static void the_answer_survives_a_stall(void **state) {
    (void)state;
    mr_sim_install(&(mr_sim_config){0});
    moraine_model *model = NULL;
    moraine_engine *engine = NULL;
    moraine_options options = {
        .size = sizeof options, .devices = "0", .max_context = 256, .limit_experts = true, .pin_pcie = true};
    assert_ok(moraine_model_open(NULL, &model, &error));
    assert_ok(moraine_engine_open(model, &options, &engine, &error));
    mr_gpu *gpu = (mr_gpu *)engine->backend;
    real = gpu->handler;
    gpu->handler.compute_on_cpu = compute_late;

    chat hello = golden_chat("hello");
    assert_golden_reply(engine, &hello);
    /* Two passes ran as two graphs each, and the third gave up. The rest ran in eager mode. */
    assert_int_equal(mr_sim_count().replays, 6);

    moraine_engine_close(engine);
    moraine_model_close(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_answer_survives_a_stall)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
