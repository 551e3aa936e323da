/* The plan for several GPUs and the choice among them, for a model of the real shapes. */
#include "engine/real_shapes.h"
#include "experts/dice.h"
#include "plan/gpu_choice.h"
#include "support/testing.h"

#include <stdio.h>
#include <string.h>

static mr_device_info gpu_of(const char *name, const char *target, uint64_t gib, uint32_t multiprocessors) {
    mr_device_info gpu = {.vram_total = gib * MR_GIB,
                          .vram_free = gib * MR_GIB - 300 * MR_MIB,
                          .vram_context = 400 * MR_MIB,
                          .multiprocessors = multiprocessors};
    snprintf(gpu.name, sizeof gpu.name, "%s", name);
    snprintf(gpu.target, sizeof gpu.target, "%s", target);
    return gpu;
}

static mr_device_info integrated(const char *name, uint64_t gib, uint32_t multiprocessors) {
    mr_device_info gpu = gpu_of(name, "gfx1151", gib, multiprocessors);
    gpu.integrated = gpu.vram_in_ram = true;
    gpu.shared_limit = gib * MR_GIB;
    return gpu;
}

#define RTX_3060 gpu_of("RTX 3060", "sm_86", 12, 28)
#define RTX_4090 gpu_of("RTX 4090", "sm_89", 24, 128)
#define GTX_1660 gpu_of("GTX 1660", "sm_75", 6, 22)
#define R9700 gpu_of("R9700", "gfx1201", 32, 32)
#define STRIX_HALO integrated("Strix Halo", 124, 20)

static mr_gpu_list pair(mr_device_info first, mr_device_info second) {
    return (mr_gpu_list){2, {0, 1}, {first, second}};
}

static mr_hardware host_with(uint64_t ram_gib) {
    return (mr_hardware){.level = MR_CPU_AVX2,
                         .threads = 8,
                         .ram_total = ram_gib * MR_GIB,
                         .ram_available = (ram_gib - 3) * MR_GIB};
}

static void assert_within_vram(const mr_gpu_list *list, const moraine_options *options,
                               const moraine_plan *plan) {
    uint64_t limits[MORAINE_MOST_GPUS] = {0};
    for (uint32_t i = 0; i < list->count; i++) {
        const moraine_plan *stage = plan->cards[i];
        assert_true(stage->vram_driver + stage->vram_dense + stage->vram_work + stage->vram_pool <=
                    stage->vram_limit);
        assert_true(mr_plan_sequence(stage, plan->max_context) <= stage->sequence_room);
        assert_true(stage->sequence_room + stage->prompt_loan <= stage->vram_pool);
        const uint64_t limit = limits[mr_first_stage(list, i)] += stage->vram_limit;
        assert_true(limit <= list->gpus[i].vram_free && (!options->vram || limit <= options->vram));
    }
}

/* What holds for every plan of several GPUs. */
static void check_plan(mr_hardware host, const mr_gpu_list *list, const moraine_options *options,
                       const moraine_plan *plan) {
    assert_int_equal(plan->card_count, list->count);
    uint64_t layers = 0, experts = 0, ram = plan->ram_bytes, tables = 0;
    for (uint32_t i = 0; i < list->count; i++) {
        const moraine_plan *stage = plan->cards[i];
        assert_int_equal(stage->device_index, list->indices[i]);
        assert_int_equal(stage->first_layer, layers);
        assert_true(stage->layers > 0);
        assert_int_equal(stage->max_context, plan->max_context);
        assert_int_equal(stage->prefill, plan->cards[0]->prefill);
        assert_true(stage->batch == plan->batch && stage->spec == plan->spec && stage->kv == options->kv);
        layers += stage->layers;
        experts += stage->experts;
        tables += stage->disk_table > 0;
        ram += stage->unified ? stage->vram_bytes : 0;
    }
    assert_true(layers == LAYERS && experts == EXPERTS && plan->experts == EXPERTS && tables == 1);
    assert_true(plan->experts_in_vram + plan->experts_in_ram + plan->experts_on_disk >= EXPERTS);
    assert_true(ram <= plan->ram_limit && ram + plan->page_cache < host.ram_available);
    assert_true(plan->ram_experts + plan->ram_work + plan->ram_cache + plan->ram_sequences <=
                plan->ram_bytes);
    assert_true(plan->cards[0]->prefill <= plan->prefill && plan->prefill <= plan->max_context);
    assert_within_vram(list, options, plan);

    assert_true(!options->ram || plan->ram_limit <= options->ram);
    assert_true(!options->max_context || plan->max_context == options->max_context);
    assert_true(!options->prefill || plan->cards[0]->prefill == MR_MIN(options->prefill, plan->max_context));
    assert_true(!options->limit_experts || plan->experts_in_vram <= options->expert_cache);
    assert_true(!options->cache_ram || plan->ram_cache == options->cache_ram);
}

/* Valid until the next call. */
static const moraine_plan *checked_plan(bool large, mr_gpu_list list, uint64_t ram_gib,
                                        moraine_options options) {
    static mr_gpu_list kept;
    static mr_stage_plans stages;
    static moraine_plan plan;
    kept = list;
    assert_ok(mr_plan_stages(real_model(large), host_with(ram_gib), &kept, &options, &stages, &plan, &error));
    check_plan(host_with(ram_gib), &kept, &options, &plan);
    return &plan;
}

static void two_large_gpus_hold_everything_in_short_micro_batches(void **state) {
    (void)state;
    const moraine_plan *plan =
        checked_plan(false, pair(RTX_4090, RTX_4090), 32, (moraine_options){.max_context = 65536});
    assert_int_equal(plan->experts_in_vram, EXPERTS);
    assert_int_equal(plan->mode, MORAINE_MODE_VRAM);
    assert_in_range(plan->cards[0]->layers, 23, 26);
    assert_int_equal(plan->cards[0]->prefill, 2048);
    assert_int_equal(plan->prefill, 8192);
    assert_string_equal(plan->device, "RTX 4090 + RTX 4090");
}

static void two_small_gpus_keep_off_the_disk_where_one_cannot(void **state) {
    (void)state;
    const mr_gpu_list one = {1, {0}, {RTX_3060}};
    moraine_plan alone;
    assert_ok(
        mr_plan_stages(real_model(false), host_with(31), &one, &(moraine_options){0}, NULL, &alone, &error));
    assert_true(alone.experts_on_disk > 0 && alone.card_count == 0 && alone.layers == LAYERS);
    const moraine_plan *plan = checked_plan(false, pair(RTX_3060, RTX_3060), 31, (moraine_options){0});
    assert_int_equal(plan->experts_on_disk, 0);
    assert_true(plan->experts_in_vram > 2 * alone.experts_in_vram);
}

static void the_faster_gpu_gets_more_layers_in_either_stage(void **state) {
    (void)state;
    assert_true(checked_plan(true, pair(RTX_4090, RTX_3060), 64, (moraine_options){0})->cards[0]->layers >
                32);
    assert_true(checked_plan(true, pair(RTX_3060, RTX_4090), 64, (moraine_options){0})->cards[1]->layers >
                32);
}

static void unified_memory_beside_a_gpu_is_counted_once(void **state) {
    (void)state;
    const moraine_plan *plan = checked_plan(true, pair(STRIX_HALO, R9700), 124, (moraine_options){0});
    assert_true(plan->cards[0]->unified && !plan->cards[1]->unified);
    assert_int_equal(plan->experts_on_disk, 0);
    assert_int_equal(plan->max_context, CONTEXT);
    assert_true(plan->cards[1]->layers > plan->cards[0]->layers);
}

static void a_gpu_named_twice_shares_its_ceiling(void **state) {
    (void)state;
    const mr_gpu_list twice = {2, {0, 0}, {RTX_4090, RTX_4090}};
    const moraine_plan *plan = checked_plan(false, twice, 64, (moraine_options){.vram = 16 * MR_GIB});
    assert_in_range(plan->vram_limit, 16 * MR_GIB - 1, 16 * MR_GIB);
    assert_int_equal(plan->vram_total, 24 * MR_GIB);
    assert_int_equal(plan->cards[0]->vram_driver - plan->cards[1]->vram_driver, 400 * MR_MIB);
}

static void a_refusal_names_the_gpu_and_a_context_that_fits(void **state) {
    (void)state;
    const mr_gpu_list list = pair(GTX_1660, GTX_1660);
    moraine_options options = {.max_context = CONTEXT, .vram = 4 * MR_GIB};
    moraine_error error;
    assert_int_equal(mr_plan_stages(real_model(false), host_with(64), &list, &options, &(mr_stage_plans){0},
                                    &(moraine_plan){0}, &error),
                     MORAINE_ERROR_CONTEXT);
    const char *remedy = strstr(error.message, "enough for ");
    assert_true(remedy && strstr(error.message, "on GPU "));
    options.max_context = (uint32_t)strtoul(remedy + strlen("enough for "), NULL, 10);
    checked_plan(false, list, 64, options);
}

static mr_gpu_list random_gpus(dice *d) {
    mr_gpu_list list = {.count = 2 + (below(d, 8) == 0) + (below(d, 16) == 0)};
    for (uint32_t i = 0; i < list.count; i++) {
        const bool again = i && below(d, 5) == 0;
        list.indices[i] = again ? list.indices[0] : i;
        list.gpus[i] = again              ? list.gpus[0]
                       : below(d, 6) == 0 ? integrated("APU", 8 + below(d, 120), 6 + below(d, 15))
                                          : gpu_of("GPU", "sm_86", 3 + below(d, 30), 20 + below(d, 150));
    }
    return list;
}

static moraine_options random_options(dice *d) {
    static const moraine_mode modes[] = {MORAINE_MODE_AUTO, MORAINE_MODE_AUTO, MORAINE_MODE_RESIDENT,
                                         MORAINE_MODE_MAPPED};
    moraine_options options = {.mode = modes[below(d, MR_COUNT(modes))]};
    options.vram = below(d, 4) ? 0 : (3 + below(d, 20)) * MR_GIB;
    options.ram = below(d, 4) ? 0 : (2 + below(d, 60)) * MR_GIB;
    options.max_context = below(d, 2) ? 0 : 1 + below(d, CONTEXT);
    options.prefill = below(d, 3) ? 0 : 1 + below(d, 1U << below(d, 14));
    options.kv = below(d, 2) ? MORAINE_KV_F16 : MORAINE_KV_INT8;
    options.kv_resident = below(d, 4) ? 0 : 4096;
    options.limit_experts = below(d, 6) == 0;
    options.expert_cache = below(d, EXPERTS);
    options.cache_ram = below(d, 6) ? 0 : 1 + below(d, 1U << 31);
    options.batch = below(d, 9);
    return options;
}

static void any_plan_is_valid_or_refused_for_memory(void **state) {
    (void)state;
    enum { ROUNDS = 150 };
    dice d = {.seed = 7};
    uint32_t valid = 0;
    for (int round = 0; round < ROUNDS; round++) {
        const mr_gpu_list list = random_gpus(&d);
        const moraine_options options = random_options(&d);
        const mr_hardware host = host_with(8 + below(&d, 120));
        mr_stage_plans stages;
        moraine_plan plan;
        moraine_error error;
        const moraine_status status =
            mr_plan_stages(real_model(round % 2), host, &list, &options, &stages, &plan, &error);
        if (status == MORAINE_OK)
            check_plan(host, &list, &options, &plan);
        else if (status != MORAINE_ERROR_MEMORY &&
                 !(status == MORAINE_ERROR_CONTEXT && options.max_context) &&
                 !(status == MORAINE_ERROR_ARGUMENT && options.prefill))
            fail_with("round %d: %s", round, error.message);
        valid += status == MORAINE_OK;
    }
    assert_in_range(valid, ROUNDS / 2, ROUNDS - 1);
}

/* ---- auto ---- */

static void keep_notice(void *user, const char *message) {
    snprintf(user, sizeof(moraine_error), "%s", message);
}

/* `expected` is as for --devices, and `left_out` what the notice names. */
static void assert_chooses(bool large, mr_gpu_list usable, uint64_t ram_gib, const char *expected,
                           const char *left_out) {
    char notice[sizeof(moraine_error)] = "", devices[64] = "";
    const mr_gpu_list chosen = mr_choose_gpus(real_model(large), host_with(ram_gib), &usable,
                                              &(moraine_options){.user = notice, .notice = keep_notice})
                                   .list;
    for (size_t i = 0; i < chosen.count; i++)
        snprintf(devices + strlen(devices), 8, "%s%u", i ? "," : "", chosen.indices[i]);
    assert_string_equal(devices, expected);
    assert_true(left_out ? strstr(notice, left_out) != NULL : !notice[0]);
}

static void auto_uses_the_gpus_that_help(void **state) {
    (void)state;
    assert_chooses(false, pair(RTX_3060, RTX_3060), 64, "1,0", NULL);
    assert_chooses(false, pair(RTX_4090, RTX_4090), 64, "1,0", NULL);
    const mr_device_info tiny = gpu_of("tiny", "sm_86", 4, 20);
    assert_chooses(false, pair(tiny, tiny), 64, "1,0", NULL); /* neither holds the dense weights */
}

static void auto_leaves_out_a_gpu_that_would_slow_the_others(void **state) {
    (void)state;
    assert_chooses(false, pair(STRIX_HALO, R9700), 124, "1", "GPU 0 (Strix Halo)");
    assert_chooses(false, pair(RTX_4090, GTX_1660), 64, "0", "GPU 1 (GTX 1660)");
    assert_chooses(true, pair(integrated("desktop", 32, 1), RTX_3060), 64, "1", "GPU 0 (desktop)");
    assert_chooses(true, (mr_gpu_list){3, {0, 1, 2}, {RTX_4090, GTX_1660, RTX_4090}}, 64, "2,0", "GPU 1");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(two_large_gpus_hold_everything_in_short_micro_batches),
        cmocka_unit_test(two_small_gpus_keep_off_the_disk_where_one_cannot),
        cmocka_unit_test(the_faster_gpu_gets_more_layers_in_either_stage),
        cmocka_unit_test(unified_memory_beside_a_gpu_is_counted_once),
        cmocka_unit_test(a_gpu_named_twice_shares_its_ceiling),
        cmocka_unit_test(a_refusal_names_the_gpu_and_a_context_that_fits),
        cmocka_unit_test(any_plan_is_valid_or_refused_for_memory),
        cmocka_unit_test(auto_uses_the_gpus_that_help),
        cmocka_unit_test(auto_leaves_out_a_gpu_that_would_slow_the_others),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
