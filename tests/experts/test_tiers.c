/* Experts moving between VRAM, RAM and the files. The back end's calls are made here, without kernels, so
 * that thousands of passes, evictions and shortages can be followed by a check of every expert's bytes. */
#include "backend/gpu/context.h"
#include "experts/internal.h"
#include "sim/sim.h"
#include "support/random.h"
#include "support/runner.h"
#include "support/runner_gpu.h"
#include "support/testing.h"

#include <string.h>

enum { TOPIC_PASSES = 150, TOPIC_EXPERTS = 6, MAX_LAYERS = 8 };

typedef struct fixture {
    runner_gpu gpu;
    suite_target target;
    runner runner;
    mr_experts *e;
    uint32_t total, passes;
    uint64_t seed;
    uint8_t *expected;
    float *in, *out;
} fixture;

static fixture *open_fixture(runner_gpu gpu, mr_sim_config sim) {
    mr_sim_install(&sim);
    fixture *f = allocate(1, sizeof *f);
    f->gpu = gpu;
    f->gpu.pcie_fraction = gpu.pcie_fraction > 0 ? gpu.pcie_fraction : -1;
    f->target = runner_gpu_target(&f->gpu);
    f->runner = runner_open(&f->target, SUITE_PICO | SUITE_MTP, MR_DECODE_ROWS, 256);
    f->e = f->gpu.experts;
    f->total = mr_expert_total(f->e->weights);
    f->expected = allocate(mr_largest_expert(f->e->weights), 1);
    f->in = allocate(4096, sizeof(float));
    f->out = allocate(MR_K_PICKS, sizeof(float[4096]));
    return f;
}

static void close_fixture(fixture *f) {
    runner_close(&f->runner);
    assert_int_equal(mr_sim_count().vram_bytes + mr_sim_count().pinned_bytes, 0);
    free(f->expected);
    free(f->in);
    free(f->out);
    free(f);
}

static uint32_t below(fixture *f, uint64_t bound) {
    return (uint32_t)(random_bits(&f->seed) % bound);
}

static moraine_stats stats_of(const fixture *f) {
    moraine_stats stats = {0};
    mr_experts_stats(f->e, &stats);
    return stats;
}

/* Every copy has the file's bytes, and the counts are true. The simulator's addresses are the host's. */
static void check(const fixture *f) {
    const mr_experts *e = f->e;
    uint32_t on_disk = 0, gpu_resident = 0, spare = 0, count = 0;
    for (uint32_t expert = 0; expert < f->total; expert++) {
        for (int part = 0; part < MR_PARTS; part++)
            assert_ok(mr_part_read(e->weights, expert, part, f->expected, &error));
        const uint8_t *copies[] = {(const uint8_t *)(uintptr_t)e->vram.resident[expert],
                                   mr_store_host_copy(e->store, expert)->ram};
        for (size_t i = 0; i < MR_COUNT(copies); i++)
            if (copies[i] && memcmp(copies[i], f->expected, mr_bytes_of_expert(e->weights, expert)) != 0)
                fail_with("expert %u is wrong in %s after %u passes", expert, i ? "RAM" : "VRAM", f->passes);
        on_disk += mr_is_on_disk(e, expert);
        gpu_resident += mr_gpu_resident(e, expert) != 0;
    }
    const mr_ram_slot *slots = mr_store_slots(e->store, &count);
    for (const mr_ram_slot *slot = slots; slot < slots + count; slot++)
        spare += slot->ram && !slot->busy && (slot->expert == MR_NO_EXPERT || e->vram.resident[slot->expert]);
    for (const mr_size_class *size_class = e->ram.classes; size_class < e->ram.classes + e->ram.class_count;
         size_class++)
        spare -= size_class->spare;
    assert_int_equal(on_disk, e->ram.on_disk);
    assert_int_equal(gpu_resident, e->ram.gpu_resident);
    assert_int_equal(spare, 0);
}

/* One row, which picks among a few experts that change with the topic. The CPU takes every miss. Returns how
 * many there were. */
static uint32_t run_pass(fixture *f) {
    mr_experts *e = f->e;
    const mr_dims *dims = &e->weights->dims;
    uint8_t on_gpu[MR_K_PICKS + 1];
    uint16_t picks[MAX_LAYERS * MR_MAX_USED];
    const mr_k_layer_stats stats[MAX_LAYERS] = {0};
    uint32_t misses = 0;
    static const mr_batch batch = {.rows = 1};
    e->gpu->pass.batch = &batch; /* whose bytes the end of the pass counts */
    mr_misses_begin(e, false, 1, on_gpu);
    for (uint32_t layer = 0; layer < dims->layers; layer++) {
        const uint32_t topic = f->passes / TOPIC_PASSES * TOPIC_EXPERTS, first = below(f, TOPIC_EXPERTS);
        uint32_t choices[MR_MAX_USED], count = 0;
        for (uint32_t i = 0; i < dims->experts_used; i++) {
            const uint32_t index = (topic + (first + i) % TOPIC_EXPERTS) % dims->experts;
            picks[layer * dims->experts_used + i] = (uint16_t)index;
            if (!mr_gpu_resident(e, layer * dims->experts + index))
                choices[count++] = index * MR_DECODE_ROWS;
        }
        if (count)
            mr_misses_compute(e, layer, choices, count, (mr_cpu_rows){f->in, f->out, 4096});
        misses += count;
    }
    assert_ok(mr_misses_end(e, 1, stats, picks, &error));
    if (below(f, 2)) /* so that copies finish at a rate that does not depend on the machine's load */
        mr_stream_sync(e->copies);
    f->passes++;
    return misses;
}

/* Returns the misses of the topic's last third. */
static uint32_t run_topic(fixture *f, bool moves_limit) {
    uint32_t late = 0;
    for (uint32_t pass = 0; pass < TOPIC_PASSES; pass++) {
        const uint32_t misses = run_pass(f);
        late += pass >= TOPIC_PASSES / 3 * 2 ? misses : 0;
        if (moves_limit && !below(f, 6))
            mr_vram_cache_set_pool_limit(f->e,
                                         below(f, 3) ? below(f, mr_all_expert_bytes(f->e->weights) / 4) : 0);
        check(f);
    }
    mr_vram_cache_set_pool_limit(f->e, f->e->pool_bytes);
    return late;
}

static void swaps_and_evictions_need_no_file_reads(void **state) {
    (void)state;
    for (int refuses = 0; refuses < 2; refuses++) {
        fixture *f = open_fixture((runner_gpu){.cached = 0.7f, .spare = 0.5f, .in_ram = 0.6f},
                                  (mr_sim_config){.refuse_pins = refuses});
        for (int topic = 0; topic < 3; topic++) {
            run_topic(f, true);
            assert_int_equal(f->e->ram.on_disk, 0);
        }
        /* Even with the whole pool allocated, the slabs come to hold what the topic needs. */
        for (int topic = 0; topic < 2; topic++) {
            mr_vram_cache_set_pool_limit(f->e, 0);
            assert_in_range(run_topic(f, false), 0, TOPIC_PASSES / 3);
        }
        assert_int_equal(stats_of(f).expert_file_reads, 0);
        close_fixture(f);
    }
}

static void ram_follows_what_is_hot(void **state) {
    (void)state;
    fixture *f =
        open_fixture((runner_gpu){.cached = 0.15f, .spare = 0.1f, .in_ram = 0.4f}, (mr_sim_config){0});
    for (int topic = 0; topic < 4; topic++) {
        const uint64_t before = stats_of(f).expert_file_reads;
        const uint32_t late_misses = run_topic(f, topic % 2);
        const uint64_t reads = stats_of(f).expert_file_reads - before;
        print_message("%u reads, and %u late misses\n", (unsigned)reads, late_misses);
        assert_in_range(reads, 1, late_misses / 2); /* a third of the passes has that many misses */
    }
    close_fixture(f);
}

static void memory_goes_back_and_returns(void **state) {
    (void)state;
    fixture *f =
        open_fixture((runner_gpu){.cached = 0.7f, .spare = 0.5f, .in_ram = 0.6f}, (mr_sim_config){0});
    const mr_sim_counts whole = mr_sim_count();
    int64_t vram = 0, ram = 0;
    for (int step = 0; step < 300; step++) {
        run_pass(f);
        const int64_t size = (int64_t)below(f, mr_all_expert_bytes(f->e->weights) / 4);
        const bool of_vram = below(f, 2), gives = below(f, 2);
        const int64_t shrunk = of_vram ? mr_experts_yield_vram(f->e, gives ? size : -size)
                                       : mr_experts_yield_ram(f->e, gives ? size : -16 * size);
        assert_true(gives ? shrunk >= 0 : shrunk <= 0 && shrunk >= (of_vram ? -size : -16 * size));
        *(of_vram ? &vram : &ram) += shrunk;
        assert_true((int64_t)(whole.vram_bytes - mr_sim_count().vram_bytes) >= vram);
        assert_int_equal(whole.pinned_bytes - mr_sim_count().pinned_bytes, ram);
        check(f);
    }
    assert_true(stats_of(f).expert_file_reads > 0);
    assert_int_equal(mr_experts_yield_vram(f->e, -vram), -vram);
    assert_int_equal(mr_experts_yield_ram(f->e, -ram), -ram);
    assert_int_equal(mr_sim_count().vram_bytes, whole.vram_bytes);
    for (int topic = 0; topic < 5 && f->e->ram.on_disk; topic++)
        run_topic(f, false);
    assert_int_equal(f->e->ram.on_disk, 0);
    close_fixture(f);
}

static void an_integrated_gpu_reads_experts_in_ram(void **state) {
    (void)state;
    fixture *f =
        open_fixture((runner_gpu){.in_ram = 0.6f}, (mr_sim_config){.integrated = true, .multiprocessors = 4});
    const uint64_t uploaded = mr_sim_count().uploaded_bytes;
    for (int topic = 0; topic < 3; topic++)
        assert_in_range(run_topic(f, false), 0, TOPIC_PASSES / 3);
    assert_int_equal(mr_sim_count().uploaded_bytes, uploaded);
    close_fixture(f);
}

static void a_pass_has_a_split_for_as_many_misses_as_its_rows_can_have(void **state) {
    (void)state;
    fixture *f = open_fixture((runner_gpu){.in_ram = 1, .pcie_fraction = 1}, (mr_sim_config){0});
    for (uint32_t rows = 1; rows <= MR_DECODE_ROWS; rows++) {
        for (int draft = 0; draft < 2; draft++) {
            uint8_t on_gpu[MR_K_PICKS + 1] = {0};
            mr_misses_begin(f->e, draft, rows, on_gpu);
            for (uint32_t misses = 0; misses <= rows * f->e->weights->dims.experts_used; misses++)
                assert_int_equal(on_gpu[misses], misses);
        }
    }
    close_fixture(f);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(swaps_and_evictions_need_no_file_reads),
        cmocka_unit_test(ram_follows_what_is_hot),
        cmocka_unit_test(memory_goes_back_and_returns),
        cmocka_unit_test(an_integrated_gpu_reads_experts_in_ram),
        cmocka_unit_test(a_pass_has_a_split_for_as_many_misses_as_its_rows_can_have),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
