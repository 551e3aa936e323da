/* The memory plan, for a model of the real shapes on PCs from small to large. */
#include "engine/real_shapes.h"
#include "experts/experts.h"
#include "plan/plan.h"
#include "plan/replan.h"
#include "prefix_cache/slots.h"
#include "support/random.h"
#include "support/testing.h"

#include <string.h>

typedef struct pc {
    mr_device_info gpu;
    uint64_t ram;
} pc;

/* A desktop that holds 500 MiB of VRAM and 3 GiB of RAM. Without VRAM it has no GPU. */
static pc desktop(uint64_t vram_gib, uint64_t ram_gib) {
    return (pc){{.name = "a GPU",
                 .vram_total = vram_gib * MR_GIB,
                 .vram_free = vram_gib * MR_GIB - 500 * MR_MIB,
                 .vram_context = 400 * MR_MIB,
                 .drives_display = true},
                ram_gib * MR_GIB};
}

/* The GPU may use `limit_gib` of the RAM, and allocates from a carve-out if there is one. */
static pc integrated(uint64_t ram_gib, uint64_t limit_gib, uint64_t carve_out_gib) {
    pc p = desktop(carve_out_gib ? carve_out_gib : limit_gib, ram_gib);
    p.gpu.integrated = true;
    p.gpu.vram_in_ram = !carve_out_gib;
    p.gpu.carve_out = carve_out_gib * MR_GIB;
    p.gpu.shared_limit = limit_gib * MR_GIB;
    return p;
}

static moraine_status plan_for(const mr_model *model, const pc *p, moraine_options options,
                               moraine_plan *plan, moraine_error *error) {
    mr_hardware hardware = {.gpu = p->gpu.vram_total ? &p->gpu : NULL,
                            .level = MR_CPU_AVX2,
                            .threads = 8,
                            .ram_total = p->ram,
                            .ram_available = p->ram - 3 * MR_GIB};
    return mr_plan_make(model, &hardware, &options, plan, error);
}

static uint64_t full_sequence(const moraine_plan *plan) {
    return mr_plan_sequence(plan, plan->max_context);
}

static void check_gpu_plan(const mr_model *model, const pc *p, const moraine_options *options,
                           const moraine_plan *plan) {
    assert_int_equal(plan->vram_bytes,
                     plan->vram_driver + plan->vram_dense + plan->vram_work + plan->vram_pool);
    assert_true(plan->vram_bytes <= plan->vram_limit);
    assert_true(plan->vram_limit + options->vram_reserve <= p->gpu.vram_free);
    assert_true(!options->vram || plan->vram_limit <= options->vram);
    assert_true(plan->vram_driver > p->gpu.vram_context);
    assert_int_equal(plan->sequence_room + plan->prompt_loan + plan->vram_spare, plan->vram_pool);
    assert_true(plan->ram_pinned <= plan->ram_experts && plan->ram_experts <= expert_bytes(model));
    if (p->gpu.shared_limit && plan->ram_pinned)
        assert_true(plan->ram_pinned + (plan->unified ? plan->vram_bytes : 0) <= p->gpu.shared_limit);
    if (plan->mode == MORAINE_MODE_DISK || plan->mode == MORAINE_MODE_MAPPED)
        return;
    /* No allocation from the pool can send an expert to the disk. */
    assert_int_equal(plan->experts_on_disk, 0);
    assert_true(plan->vram_spare + plan->ram_experts >= expert_bytes(model));
}

/* What holds for every plan. */
static void check_plan(const mr_model *model, const pc *p, const moraine_options *options,
                       const moraine_plan *plan) {
    assert_int_equal(plan->ram_bytes, plan->ram_dense + plan->ram_experts + plan->ram_work + plan->ram_cache +
                                          plan->ram_sequences + (plan->device ? 0 : plan->sequence_room));
    assert_true(mr_plan_ram_taken(plan) <= plan->ram_limit);
    assert_true(plan->ram_limit <= (options->ram ? options->ram : p->ram - 5 * MR_GIB));
    assert_true(mr_plan_ram_taken(plan) + plan->page_cache <= p->ram - 4 * MR_GIB);
    assert_true(plan->prefill <= plan->max_context);
    assert_true(plan->experts_in_vram + plan->experts_in_ram + plan->experts_on_disk >= EXPERTS);
    assert_int_equal(plan->disk_experts == 0, plan->experts_on_disk == 0);
    assert_true(full_sequence(plan) <= plan->sequence_room);
    if (plan->device)
        check_gpu_plan(model, p, options, plan);
}

static moraine_plan checked_plan(const mr_model *model, pc p, moraine_options options) {
    moraine_plan plan;
    assert_ok(plan_for(model, &p, options, &plan, &error));
    check_plan(model, &p, &options, &plan);
    plan.device = NULL; /* it points into `p` */
    return plan;
}

static void assert_refused(pc p, moraine_options options, moraine_status status, const char *words) {
    moraine_plan plan;
    moraine_error error;
    assert_int_equal(plan_for(real_model(false), &p, options, &plan, &error), status);
    print_message("%s\n", error.message);
    assert_non_null(strstr(error.message, words));
}

static void every_pc_gets_a_plan_that_uses_it(void **state) {
    (void)state;
    const uint64_t vrams[] = {8, 10, 12, 16, 24, 32}, rams[] = {16, 32, 48, 64, 128};
    for (int large = 0; large < 2; large++)
        for (size_t c = 0; c < MR_COUNT(vrams); c++)
            for (size_t r = 0; r < MR_COUNT(rams); r++) {
                const mr_model *model = real_model(large);
                moraine_plan plan = checked_plan(model, desktop(vrams[c], rams[r]), (moraine_options){0});
                assert_int_equal(plan.vram_driver + plan.vram_dense + plan.vram_work + plan.vram_pool,
                                 plan.vram_limit);
                assert_true(plan.mode != MORAINE_MODE_DISK || plan.ram_bytes == plan.ram_limit);
                assert_true(plan.max_context == 65536 || full_sequence(&plan) <= plan.vram_pool / 2);
                assert_in_range(plan.max_context, 65536, CONTEXT);
                assert_in_range(plan.prefill, vrams[c] >= 12 ? 2048 : 1024, 8192);
                assert_true(vrams[c] < 24 || rams[r] < 64 || plan.max_context == CONTEXT);
                assert_true(rams[r] < 64 || plan.experts_in_ram == EXPERTS);
                if (!large && rams[r] == 32)
                    print_message("%2u GiB and 32: context %6u, prefill %u, experts %5u in VRAM, %u in RAM, "
                                  "%u on disk\n",
                                  (unsigned)vrams[c], plan.max_context, plan.prefill, plan.experts_in_vram,
                                  plan.experts_in_ram, plan.experts_on_disk);
            }
}

static void an_mtp_layer_fits_a_small_gpu(void **state) {
    (void)state;
    static mr_layer layers[LAYERS + 1];
    mr_model model = *real_model(false);
    memcpy(layers, model.weights.layers, LAYERS * sizeof *layers);
    layers[LAYERS] = layer_of(LAYERS + 3, MR_Q4_K, MR_Q8_0);
    layers[LAYERS].attention.sparse = false;
    model.weights.layers = layers;
    model.weights.dims.mtp_layers = 1;
    model.weights.mtp =
        (mr_mtp_weights){.eh_proj = matrix(MR_Q4_K, WIDTH, 2 * WIDTH), .output_hc = hyper_connection(0)};

    moraine_plan plan;
    const pc p = desktop(24, 64);
    assert_ok(plan_for(&model, &p, (moraine_options){.vram = 8 * MR_GIB}, &plan, &error));
    assert_true(plan.vram_driver + plan.vram_dense + plan.vram_work + plan.vram_pool <= 8 * MR_GIB);
    assert_true(plan.experts == EXPERTS + 512 && plan.experts_on_disk == 0 && plan.spec > 1);
    assert_in_range(plan.experts_in_vram, 2000, 4000);
    assert_in_range(plan.max_context, 65536, CONTEXT);
}

static void ceilings_hold_and_replace_the_reserves(void **state) {
    (void)state;
    const mr_model *model = real_model(false);
    moraine_plan plan =
        checked_plan(model, desktop(80, 128), (moraine_options){.vram = 12 * MR_GIB, .ram = 8 * MR_GIB});
    assert_int_equal(plan.vram_limit, 12 * MR_GIB);
    assert_int_equal(plan.ram_limit, 8 * MR_GIB);
    assert_true(plan.experts_in_vram > 5720 && plan.experts_on_disk > 0);

    pc small = desktop(12, 32);
    small.gpu.drives_display = false;
    plan = checked_plan(model, small, (moraine_options){.vram = 24 * MR_GIB});
    assert_int_equal(plan.vram_limit, small.gpu.vram_free);
}

static void no_ceiling_takes_the_last_of_the_ram(void **state) {
    (void)state;
    static const uint64_t asked_gib[] = {28, 29, 64}; /* of 29 that are available */
    for (size_t i = 0; i < MR_COUNT(asked_gib); i++) {
        moraine_options options = {.ram = asked_gib[i] * MR_GIB};
        assert_int_equal(checked_plan(real_model(false), desktop(12, 32), options).ram_limit, 28 * MR_GIB);
    }
}

static void a_display_gets_the_larger_reserve(void **state) {
    (void)state;
    pc p = desktop(12, 64);
    uint64_t with = checked_plan(real_model(false), p, (moraine_options){0}).vram_limit;
    p.gpu.drives_display = false;
    uint64_t without = checked_plan(real_model(false), p, (moraine_options){0}).vram_limit;
    assert_true(with + 256 * MR_MIB < without && without < p.gpu.vram_free);
}

static void naming_the_gpus_size_leaves_the_desktop_some(void **state) {
    (void)state;
    pc p = desktop(12, 64);
    moraine_options options = {.vram = 12 * MR_GIB};
    assert_int_equal(checked_plan(real_model(false), p, options).vram_limit, p.gpu.vram_free - 512 * MR_MIB);
    options.reserve_vram = true;
    assert_int_equal(checked_plan(real_model(false), p, options).vram_limit, p.gpu.vram_free);
    options.reserve_vram = p.gpu.drives_display = false;
    assert_int_equal(checked_plan(real_model(false), p, options).vram_limit, p.gpu.vram_free);
}

static void experts_that_all_stay_in_vram_need_no_ram(void **state) {
    (void)state;
    const mr_model *model = real_model(false);
    moraine_plan plan = checked_plan(model, desktop(80, 16), (moraine_options){0});
    assert_int_equal(plan.vram_pool, expert_bytes(model) + plan.sequence_room + plan.prompt_loan);
    assert_true(plan.sequence_room >= full_sequence(&plan) + plan.batch * mr_plan_sequence(&plan, 32768));
    assert_int_equal(
        plan.prompt_loan,
        mr_experts_measure(&model->weights,
                           &(moraine_plan){.threads = 8, .prefill = 8192, .max_context = CONTEXT})
            .prefill_workspace);
    assert_int_equal(plan.experts_in_vram, EXPERTS);
    assert_int_equal(plan.ram_experts + plan.disk_experts, 0);

    /* One byte less, and a long sequence could evict any of them. */
    uint64_t exact = plan.vram_driver + plan.vram_dense + plan.vram_work + plan.vram_pool -
                     plan.sequence_room + full_sequence(&plan);
    assert_int_equal(checked_plan(model, desktop(80, 64), (moraine_options){.vram = exact}).ram_experts, 0);
    assert_int_equal(
        checked_plan(model, desktop(80, 64), (moraine_options){.vram = exact - 1}).experts_in_ram, EXPERTS);
}

static void a_large_gpu_is_filled_only_on_request(void **state) {
    (void)state;
    const mr_model *model = real_model(false);
    const moraine_plan usual = checked_plan(model, desktop(80, 64), (moraine_options){0});
    assert_true(usual.max_context == CONTEXT && usual.experts_in_vram == EXPERTS);
    assert_true(usual.vram_bytes < 52 * MR_GIB);
    const moraine_options asked[] = {{.vram = 79 * MR_GIB}, {.batch = 4}};
    for (size_t i = 0; i < MR_COUNT(asked); i++) {
        const moraine_plan plan = checked_plan(model, desktop(80, 64), asked[i]);
        assert_true(plan.sequence_room >= plan.batch * full_sequence(&plan));
    }
}

static void beside_a_game_the_kv_cache_moves_to_ram_and_the_context_stays(void **state) {
    (void)state;
    const mr_model *model = real_model(false);
    const mr_hardware host = {
        .level = MR_CPU_AVX2, .threads = 8, .ram_total = 64 * MR_GIB, .ram_available = 56 * MR_GIB};
    const moraine_options options = {.max_context = CONTEXT};
    mr_gpu_list gpus = {.count = 1, .gpus = {desktop(24, 64).gpu}};
    static mr_stage_plans stages;
    moraine_plan plan;
    assert_ok(mr_replan(model, host, &gpus, &options, &stages, &plan, &error));
    assert_int_equal(plan.kv_resident, 0);
    gpus.gpus[0].vram_free = 9 * MR_GIB;
    assert_ok(mr_replan(model, host, &gpus, &options, &stages, &plan, &error));
    assert_true(plan.kv_resident > 0 && plan.max_context == CONTEXT && plan.prefill >= 512);
    gpus.gpus[0].vram_free = 3 * MR_GIB;
    assert_int_equal(mr_replan(model, host, &gpus, &options, &stages, &plan, NULL), MORAINE_ERROR_MEMORY);
}

static void second_threads_are_the_default_only_beside_a_gpu(void **state) {
    (void)state;
    const mr_model *model = real_model(false);
    const mr_device_info gpu = desktop(24, 64).gpu;
    mr_hardware host = {.level = MR_CPU_AVX2,
                        .threads = 8,
                        .bulk_threads = 14,
                        .ram_total = 64 * MR_GIB,
                        .ram_available = 56 * MR_GIB};
    moraine_plan plan;
    assert_ok(mr_plan_make(model, &host, &(moraine_options){0}, &plan, &error));
    assert_int_equal(plan.threads, 8);
    host.gpu = &gpu;
    assert_ok(mr_plan_make(model, &host, &(moraine_options){0}, &plan, &error));
    assert_int_equal(plan.threads, 14);
    assert_ok(mr_plan_make(model, &host, &(moraine_options){.threads = 3}, &plan, &error));
    assert_int_equal(plan.threads, 3);
}

static void a_limited_cache_takes_only_its_share(void **state) {
    (void)state;
    for (uint32_t count = 0; count <= 1000; count += 1000) {
        moraine_plan plan = checked_plan(real_model(false), desktop(80, 64),
                                         (moraine_options){.limit_experts = true, .expert_cache = count});
        assert_int_equal(plan.experts_in_vram, count);
        assert_int_equal(plan.experts_in_ram, EXPERTS);
        assert_int_equal(plan.vram_pool, (uint64_t)count * 1382400 + plan.sequence_room + plan.prompt_loan);
    }
}

static void what_is_asked_for_is_kept(void **state) {
    (void)state;
    const mr_model *model = real_model(false);
    moraine_plan plan =
        checked_plan(model, desktop(12, 64), (moraine_options){.max_context = 200001, .threads = 3});
    assert_true(plan.max_context == 200001 && plan.threads == 3);
    assert_int_equal(checked_plan(model, desktop(24, 64), (moraine_options){.prefill = 32768}).prefill,
                     32768);
    assert_int_equal(checked_plan(model, desktop(24, 64), (moraine_options){.max_context = 300}).prefill,
                     300);
}

static void the_cpu_reads_experts_in_place(void **state) {
    (void)state;
    moraine_plan plan = checked_plan(real_model(false), desktop(0, 16), (moraine_options){0});
    assert_int_equal(plan.vram_limit + plan.vram_pool + plan.ram_experts, 0);
    assert_int_equal(plan.mode, MORAINE_MODE_MAPPED);
    assert_in_range(plan.experts_in_ram, 1000, 5000);
    assert_int_equal(checked_plan(real_model(false), desktop(0, 64), (moraine_options){0}).experts_on_disk,
                     0);
    assert_refused(desktop(0, 8), (moraine_options){0}, MORAINE_ERROR_MEMORY, "MiB short");
    assert_int_equal(plan.disk_table, 28800138240);
    assert_in_range(plan.prefill, 64, 512);
    assert_in_range(plan.max_context, 32768, CONTEXT - 1);
}

static void the_prefix_cache_gets_ram_that_experts_do_not_need(void **state) {
    (void)state;
    const mr_model *model = real_model(false);
    moraine_plan plan = checked_plan(model, desktop(24, 64), (moraine_options){0});
    assert_true(plan.experts_in_ram == EXPERTS && plan.ram_cache > 8 * MR_GIB);
    plan = checked_plan(model, desktop(12, 32), (moraine_options){0});
    assert_int_equal(plan.ram_cache, plan.ram_limit / 16);
    assert_int_equal(checked_plan(model, desktop(24, 32), (moraine_options){.no_cache = true}).ram_cache, 0);
    assert_int_equal(
        checked_plan(model, desktop(0, 32), (moraine_options){.cache_ram = 9 * MR_GIB}).ram_cache,
        9 * MR_GIB);
    assert_refused(desktop(24, 32), (moraine_options){.cache_ram = 30 * MR_GIB}, MORAINE_ERROR_MEMORY,
                   "--cache-ram");
}

static void smaller_or_paged_kv_makes_room_for_the_longest_context(void **state) {
    (void)state;
    const mr_model *model = real_model(false);
    moraine_options options = {.max_context = CONTEXT, .kv = MORAINE_KV_INT8};
    const moraine_plan small = checked_plan(model, desktop(10, 64), options);
    options = (moraine_options){.max_context = CONTEXT, .kv_resident = 32768};
    const moraine_plan paged = checked_plan(model, desktop(8, 64), options);
    assert_true(small.sequence_per_token <
                0.6 * (double)checked_plan(model, desktop(24, 64), (moraine_options){0}).sequence_per_token);
    assert_true(paged.kv_resident >= 32768 && paged.ram_sequences >= 6 * MR_GIB &&
                full_sequence(&paged) < 2 * MR_GIB);
    options.ram = 4 * MR_GIB;
    assert_refused(desktop(8, 64), options, MORAINE_ERROR_CONTEXT, "GiB of RAM");
}

static void count_notice(void *user, const char *message) {
    assert_non_null(strstr(message, "agents"));
    ++*(int *)user;
}

static void a_short_default_context_gets_a_notice(void **state) {
    (void)state;
    const mr_model *model = real_model(false);
    int notices = 0;
    moraine_options options = {.user = &notices, .notice = count_notice};
    for (uint64_t gib = 8; gib >= 6; gib -= 2) {
        moraine_plan plan = checked_plan(model, desktop(gib, 64), options);
        mr_plan_warn(model, &plan, &options);
        assert_int_equal(notices, gib == 6);
    }
    options.max_context = 4096;
    mr_plan_warn(model, &(moraine_plan){.max_context = 4096}, &options);
    assert_int_equal(notices, 1);
}

static void refusals_name_the_numbers_and_the_remedy(void **state) {
    (void)state;
    assert_refused(desktop(4, 64), (moraine_options){0}, MORAINE_ERROR_MEMORY, "close programs");
    assert_refused(desktop(24, 64), (moraine_options){.vram = 3 * MR_GIB}, MORAINE_ERROR_MEMORY,
                   "raise --vram");
    assert_refused(desktop(24, 64), (moraine_options){.ram = 64 * MR_MIB}, MORAINE_ERROR_MEMORY,
                   "raise --ram");
    assert_refused(desktop(0, 64), (moraine_options){.ram = 64 * MR_MIB}, MORAINE_ERROR_MEMORY,
                   "raise --ram");
    assert_refused(desktop(8, 64), (moraine_options){.prefill = 65536, .max_context = 65536},
                   MORAINE_ERROR_ARGUMENT, "lower --prefill");
    assert_refused(desktop(80, 64), (moraine_options){.max_context = CONTEXT + 1}, MORAINE_ERROR_CONTEXT,
                   "262144");
    assert_refused(desktop(8, 64), (moraine_options){.max_context = CONTEXT}, MORAINE_ERROR_CONTEXT,
                   "262144 tokens");
}

static void the_context_that_a_refusal_offers_is_the_longest(void **state) {
    (void)state;
    pc p = desktop(8, 64);
    moraine_plan plan;
    moraine_error error;
    plan_for(real_model(false), &p, (moraine_options){.max_context = CONTEXT}, &plan, &error);
    const char *offer = strstr(error.message, "enough for ");
    assert_non_null(offer);
    uint32_t longest = (uint32_t)strtoul(offer + strlen("enough for "), NULL, 10);
    assert_int_equal(
        checked_plan(real_model(false), p, (moraine_options){.max_context = longest}).max_context, longest);
    assert_refused(p, (moraine_options){.max_context = longest + 1}, MORAINE_ERROR_CONTEXT, "--max-context");
}

static moraine_plan plan_at_24(uint64_t ram_gib, moraine_options options) {
    options.vram = 24 * MR_GIB;
    options.ram = ram_gib * MR_GIB;
    return checked_plan(real_model(false), desktop(80, 128), options);
}

static void less_ram_gives_each_mode_in_turn(void **state) {
    (void)state;
    const moraine_options none = {0};
    assert_int_equal(plan_at_24(40, none).mode, MORAINE_MODE_RAM);
    const moraine_plan roomy = plan_at_24(30, none), tight = plan_at_24(20, none);
    assert_true(roomy.mode == MORAINE_MODE_RESIDENT && roomy.max_context == CONTEXT);
    assert_true(tight.mode == MORAINE_MODE_RESIDENT && tight.max_context >= 65536 && tight.prefill == 8192);
    assert_true(tight.ram_cache >= 400 * MR_MIB);
    assert_int_equal(plan_at_24(19, (moraine_options){.max_context = CONTEXT}).mode, MORAINE_MODE_DISK);
    assert_int_equal(plan_at_24(8, none).mode, MORAINE_MODE_DISK);
    assert_int_equal(plan_at_24(2, none).mode, MORAINE_MODE_MAPPED);
}

static void modes_and_reserves_can_be_asked_for(void **state) {
    (void)state;
    const moraine_options resident = {.mode = MORAINE_MODE_RESIDENT};
    moraine_plan plan = plan_at_24(100, (moraine_options){.mode = MORAINE_MODE_MAPPED});
    assert_true(plan.mode == MORAINE_MODE_MAPPED && !plan.ram_experts && !plan.experts_on_disk);
    plan = plan_at_24(100, resident);
    assert_true(plan.mode == MORAINE_MODE_RESIDENT && plan.ram_experts < 24 * MR_GIB);
    assert_int_equal(plan_at_24(8, resident).mode, MORAINE_MODE_MAPPED);
    assert_int_equal(checked_plan(real_model(false), desktop(24, 32), resident).ram_limit, 25 * MR_GIB);

    assert_int_equal(plan_at_24(100, (moraine_options){.max_prefill = 32768}).prefill, 32768);
    assert_int_equal(plan_at_24(100, (moraine_options){.max_prefill = 1000}).prefill, 1000);
    const pc small = desktop(8, 64);
    assert_true(checked_plan(real_model(false), small, (moraine_options){.max_prefill = 32768}).prefill <
                32768);
    for (uint64_t mib = 0; mib <= 2000; mib += 2000) {
        const moraine_options options = {.reserve_vram = true, .vram_reserve = mib * MR_MIB};
        assert_int_equal(checked_plan(real_model(false), small, options).vram_limit,
                         small.gpu.vram_free - mib * MR_MIB);
    }
}

static void an_integrated_gpu_has_each_expert_once(void **state) {
    (void)state;
    const mr_model *model = real_model(false);
    moraine_plan plan = checked_plan(model, integrated(64, 64, 0), (moraine_options){0});
    assert_true(plan.unified && plan.mode == MORAINE_MODE_RAM && plan.max_context == CONTEXT);
    assert_int_equal(plan.experts_in_vram + plan.vram_spare, 0);
    assert_int_equal(plan.ram_pinned, expert_bytes(model));

    plan = checked_plan(model, integrated(64, 32, 0), (moraine_options){0});
    assert_true(plan.mode == MORAINE_MODE_RAM && plan.ram_pinned > 20 * MR_GIB);
    assert_int_equal(checked_plan(model, integrated(32, 32, 0), (moraine_options){0}).mode,
                     MORAINE_MODE_DISK);

    plan = checked_plan(model, integrated(96, 48, 32), (moraine_options){0});
    assert_true(!plan.unified && plan.mode == MORAINE_MODE_RESIDENT && plan.ram_pinned == plan.ram_experts);
    assert_true(plan.vram_spare + plan.ram_experts < expert_bytes(model) + 2 * MR_MIB);
}

static void no_plan_exceeds_its_budget(void **state) {
    (void)state;
    uint64_t seed = 1;
    uint32_t modes[MORAINE_MODE_MAPPED + 1] = {0};
#define BELOW(bound) (random_bits(&seed) % (bound))
#define MAYBE(value) (BELOW(3) ? 0 : (value))
    for (int i = 0; i < 4000; i++) {
        const uint64_t ram = 8 + BELOW(128);
        pc p = BELOW(4) ? desktop(BELOW(8) ? 2 + BELOW(80) : 0, ram)
                        : integrated(ram, 2 + BELOW(ram - 1), MAYBE(2 + BELOW(96)));
        p.gpu.drives_display = BELOW(2);
        moraine_options options = {.vram = MAYBE(1 + BELOW(64 * MR_GIB))};
        options.ram = MAYBE(1 + BELOW(64 * MR_GIB));
        options.max_context = (uint32_t)MAYBE(1 + BELOW(CONTEXT));
        options.prefill = (uint32_t)MAYBE(1 + BELOW(16384));
        options.max_prefill = (uint32_t)MAYBE(1 + BELOW(32768));
        options.batch = (uint32_t)BELOW(9);
        options.kv = (moraine_kv)BELOW(2);
        options.kv_resident = (uint32_t)MAYBE(BELOW(65536));
        options.limit_experts = !BELOW(6);
        options.expert_cache = (uint32_t)BELOW(30000);
        options.no_cache = !BELOW(4);
        options.cache_ram = MAYBE(BELOW(16 * MR_GIB));
        options.mode = MAYBE(BELOW(2) ? MORAINE_MODE_RESIDENT : MORAINE_MODE_MAPPED);
        options.reserve_vram = !BELOW(4);
        options.vram_reserve = options.reserve_vram ? BELOW(4 * MR_GIB) : 0;

        const mr_model *model = real_model(BELOW(2));
        moraine_plan plan;
        moraine_error error;
        if (plan_for(model, &p, options, &plan, &error) == MORAINE_OK) {
            check_plan(model, &p, &options, &plan);
            modes[plan.mode]++;
        } else {
            assert_null(strstr(error.message, " 0 MiB short"));
            modes[MORAINE_MODE_AUTO]++;
        }
    }
    for (size_t mode = 0; mode < MR_COUNT(modes); mode++)
        assert_true(modes[mode] > 100);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_pc_gets_a_plan_that_uses_it),
        cmocka_unit_test(an_mtp_layer_fits_a_small_gpu),
        cmocka_unit_test(ceilings_hold_and_replace_the_reserves),
        cmocka_unit_test(no_ceiling_takes_the_last_of_the_ram),
        cmocka_unit_test(a_display_gets_the_larger_reserve),
        cmocka_unit_test(naming_the_gpus_size_leaves_the_desktop_some),
        cmocka_unit_test(experts_that_all_stay_in_vram_need_no_ram),
        cmocka_unit_test(a_large_gpu_is_filled_only_on_request),
        cmocka_unit_test(beside_a_game_the_kv_cache_moves_to_ram_and_the_context_stays),
        cmocka_unit_test(second_threads_are_the_default_only_beside_a_gpu),
        cmocka_unit_test(a_limited_cache_takes_only_its_share),
        cmocka_unit_test(what_is_asked_for_is_kept),
        cmocka_unit_test(the_cpu_reads_experts_in_place),
        cmocka_unit_test(the_prefix_cache_gets_ram_that_experts_do_not_need),
        cmocka_unit_test(smaller_or_paged_kv_makes_room_for_the_longest_context),
        cmocka_unit_test(a_short_default_context_gets_a_notice),
        cmocka_unit_test(refusals_name_the_numbers_and_the_remedy),
        cmocka_unit_test(the_context_that_a_refusal_offers_is_the_longest),
        cmocka_unit_test(less_ram_gives_each_mode_in_turn),
        cmocka_unit_test(modes_and_reserves_can_be_asked_for),
        cmocka_unit_test(an_integrated_gpu_has_each_expert_once),
        cmocka_unit_test(no_plan_exceeds_its_budget),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
