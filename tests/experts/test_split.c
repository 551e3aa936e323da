/* The split steers simulated machines with noisy clocks, beside every fixed fraction. */
#include "base/numbers.h"
#include "dice.h"
#include "experts/policy/split.h"
#include "support/testing.h"

enum { LAYERS = 48, TABLE = 129, EXPERT_BYTES = 1382400, WARM_UP = 48, PASSES = 1000 };

typedef struct machine {
    const char *name;
    double link, thread, ram; /* bytes a second */
    uint32_t threads;
    uint32_t good_threads; /* each one beyond these slows the others; 0 if all are good */
    double hindrance;      /* how much slower each side is beside the other, apart from RAM's limit */
} machine;

static const machine MACHINES[] = {
    {"PCIe 5, 8 threads", 47e9, 7e9, 107e9, 8, 0, 0},
    {"PCIe 5, 2 threads, i-quants", 47e9, 3e9, 107e9, 2, 0, 0},
    {"PCIe 5, 8 threads, i-quants", 47e9, 3e9, 107e9, 8, 0, 0},
    {"PCIe 4, bound by RAM", 25e9, 8e9, 42e9, 6, 0, 0},
    {"7 GB/s, 8 threads", 7e9, 7e9, 70e9, 8, 0, 0},
    {"7 GB/s, 2 slow threads", 7e9, 1e9, 20e9, 2, 0, 0},
    {"55 GB/s, 1 slow thread", 55e9, 0.3e9, 80e9, 1, 0, 0},
    {"sides that hinder each other", 25e9, 5e9, 80e9, 8, 0, 1.2},
};
static const machine *const FAST_LINK = &MACHINES[0], *const SLOW_LINK = &MACHINES[4];

typedef struct load {
    uint32_t rows;
    double miss_rate;
} load;

static const load LOADS[] = {{1, 0.03}, {1, 0.2}, {1, 0.35}, {8, 0.2}};

static double cpu_rate(const machine *m, uint32_t threads) {
    uint32_t good = m->good_threads ? MR_MIN(threads, m->good_threads) : threads;
    return fmin(m->thread * good, m->ram) / (1 + 0.04 * (threads - good));
}

/* Both sides read at a share of their rates until one is done. */
static mr_miss_timing true_timing(const machine *m, uint32_t rows, uint32_t threads, uint32_t on_gpu,
                                  uint32_t on_cpu) {
    uint32_t picks = on_cpu + (rows > 1 ? on_cpu / 4 : 0);
    double gpu = on_gpu * (EXPERT_BYTES / m->link);
    double cpu = (on_cpu + 0.3 * (picks - on_cpu)) * EXPERT_BYTES / cpu_rate(m, threads);
    double slowdown = fmax(1, (m->link + cpu_rate(m, threads)) / m->ram) * (1 + m->hindrance);
    double delay = fmin(gpu, cpu) * (slowdown - 1);
    gpu = fmax(15e-6 * sqrt(rows), 6e-6 + gpu + delay);
    cpu = on_cpu ? 3e-6 + cpu + delay : 0;
    return (mr_miss_timing){.expert_bytes = EXPERT_BYTES,
                            .on_gpu = on_gpu,
                            .on_cpu = on_cpu,
                            .cpu_picks = picks,
                            .gpu_seconds = (float)gpu,
                            .cpu_seconds = (float)cpu};
}

static float tick(double seconds, double phase) {
    return (float)(floor(seconds * 1e6 + phase) * 1e-6);
}

/* Adds noise and returns the layer's time. One report in fifty is wild, which that time does not include. */
static double measure(dice *d, mr_miss_timing *t) {
    double gpu = t->gpu_seconds * log_normal(d, 0.05), cpu = t->cpu_seconds * log_normal(d, 0.12);
    double round_trip = t->on_cpu ? 9e-6 * log_normal(d, 0.1) : 0, total = fmax(gpu, cpu + round_trip);
    double wild = uniform(d), phase = uniform(d);
    gpu *= wild < 0.007 ? 100 : wild < 0.01 ? 0 : 1;
    cpu *= wild > 0.99 ? 200 : 1;
    t->gpu_seconds = tick(gpu, phase);
    t->total_seconds = tick(fmax(gpu, cpu + round_trip), phase);
    t->cpu_seconds = (float)cpu;
    return total;
}

typedef struct outcome {
    double seconds;   /* in layers with misses */
    double gpu_share; /* of the misses */
} outcome;

/* The same `seed` gives the same misses to any split. */
static outcome run(mr_split *split, const machine *m, load l, uint32_t passes, uint64_t seed) {
    dice routing = {.seed = seed}, noise = {.seed = ~seed};
    double seconds = 0, all_misses = 0, gpu_misses = 0;
    for (uint32_t pass = 0; pass < passes; pass++) {
        uint8_t on_gpu[TABLE];
        mr_split_decode(split, EXPERT_BYTES, false, on_gpu, TABLE);
        for (uint32_t misses = 0; misses < TABLE; misses++)
            assert_true(on_gpu[misses] <= misses);
        uint32_t threads = mr_split_threads(split), count = 0;
        assert_in_range(threads, 1, m->threads);

        mr_miss_timing layers[LAYERS];
        for (int layer = 0; layer < LAYERS; layer++) {
            uint32_t misses = 0;
            for (uint32_t pick = 0; pick < 10 * l.rows; pick++)
                misses += uniform(&routing) < l.miss_rate;
            if (misses == 0)
                continue;
            layers[count] = true_timing(m, l.rows, threads, on_gpu[misses], misses - on_gpu[misses]);
            seconds += measure(&noise, &layers[count++]);
            all_misses += misses;
            gpu_misses += on_gpu[misses];
        }
        mr_split_observe_decode(split, layers, count);
    }
    return (outcome){seconds, gpu_misses / all_misses};
}

static mr_split *new_split(uint32_t threads, float fraction, const mr_split_rates *known) {
    mr_split *split;
    assert_int_equal(mr_split_new(threads, fraction, known, &split, NULL), MORAINE_OK);
    return split;
}

/* With the best thread count throughout, and none of the noise of a shared split. */
static double best_fixed_seconds(const machine *m, load l, uint32_t passes, uint64_t seed) {
    double best = INFINITY;
    for (int quarters = 0; quarters <= 4; quarters++) {
        machine fixed = *m;
        fixed.thread = cpu_rate(m, m->good_threads ? m->good_threads : m->threads);
        fixed.threads = 1;
        fixed.good_threads = 0;
        mr_split *split = new_split(1, (float)quarters / 4, NULL);
        best = fmin(best, run(split, &fixed, l, passes, seed).seconds);
        mr_split_free(split);
    }
    return best;
}

static double against_best_fixed(mr_split *split, const machine *m, load l, uint32_t passes) {
    return run(split, m, l, passes, 2).seconds / best_fixed_seconds(m, l, passes, 2);
}

static void the_split_matches_the_best_fixed_fraction(void **state) {
    (void)state;
    double worst = 0;
    print_message("time in layers with misses over the best fixed fraction's, passes %d to %d\n", WARM_UP,
                  WARM_UP + PASSES / 2);
    print_message("%-30s %8s %8s %8s %8s\n", "misses:", "3%", "20%", "35%", "8 rows");
    for (const machine *m = MACHINES; m < MACHINES + MR_COUNT(MACHINES); m++) {
        print_message("%-30s", m->name);
        for (size_t l = 0; l < MR_COUNT(LOADS); l++) {
            mr_split *split = new_split(m->threads, -1, NULL);
            run(split, m, LOADS[l], WARM_UP, 1);
            double ratio = against_best_fixed(split, m, LOADS[l], PASSES / 2);
            print_message(" %8.3f", ratio);
            worst = fmax(worst, ratio);
            mr_split_free(split);
        }
        print_message("\n");
    }
    assert_true(worst < 1.03);
}

/* As measured on an H100: the GPU takes a while to see even an answer that has long been there, and much
 * longer while swaps fill the link. */
static void a_slow_look_at_the_mailbox_is_not_blamed_on_the_cpu(void **state) {
    (void)state;
    mr_split *split = new_split(8, -1, NULL);
    dice d = {.seed = 1};
    uint32_t balanced = 0;
    for (uint32_t pass = 0; pass < PASSES; pass++) {
        uint8_t on_gpu[TABLE];
        mr_split_decode(split, EXPERT_BYTES, false, on_gpu, TABLE);
        balanced += on_gpu[2] == 1 && on_gpu[4] == 2;
        mr_miss_timing layers[LAYERS];
        for (uint32_t layer = 0; layer < LAYERS; layer++) {
            const uint32_t misses = 1 + below(&d, 6), gpu = on_gpu[misses], cpu = misses - gpu;
            const double gpu_seconds = 1e-6 * (gpu ? 16 + 29 * gpu : 20) * log_normal(&d, 0.03),
                         cpu_seconds = cpu ? 1e-6 * (9 + 28 * cpu) * log_normal(&d, 0.05) : 0,
                         look = pass % 4 == 0 && layer < 12 ? 30e-6 : 6e-6;
            layers[layer] =
                (mr_miss_timing){EXPERT_BYTES,
                                 gpu,
                                 cpu,
                                 cpu,
                                 (float)gpu_seconds,
                                 (float)(cpu ? fmax(gpu_seconds, cpu_seconds + 6e-6) + look : gpu_seconds),
                                 (float)cpu_seconds};
        }
        mr_split_observe_decode(split, layers, LAYERS);
    }
    assert_in_range(balanced, PASSES * 9 / 10, PASSES);
    mr_split_free(split);
}

/* Only probes can show that a side without work has become quick. */
static void an_idle_side_wins_its_work_back(void **state) {
    (void)state;
    machine slow_link = *FAST_LINK, slow_cpu = *FAST_LINK;
    slow_link.link = 3e9;
    slow_cpu.thread = 0.3e9;
    const machine *starts[] = {&slow_link, &slow_cpu};
    for (int i = 0; i < 2; i++) {
        mr_split *split = new_split(8, -1, NULL);
        run(split, starts[i], LOADS[1], WARM_UP, 1);
        assert_float_equal(run(split, starts[i], LOADS[1], PASSES, 3).gpu_share, i, 0.01);
        run(split, FAST_LINK, LOADS[1], 2 * PASSES, 4);
        assert_true(against_best_fixed(split, FAST_LINK, LOADS[1], 200) < 1.03);
        mr_split_free(split);
    }
}

static void threads_that_slow_the_others_are_left_out(void **state) {
    (void)state;
    const machine hybrid = {"", 12e9, 5e9, 80e9, 20, 8, 0};
    mr_split *split = new_split(hybrid.threads, -1, NULL);
    run(split, &hybrid, LOADS[1], 128, 1);
    assert_in_range(mr_split_get_rates(split).best_threads, 8, 9);
    assert_true(against_best_fixed(split, &hybrid, LOADS[1], 200) < 1.03);

    const machine even = {"", 12e9, 3e9, 80e9, 20, 0, 0};
    run(split, &even, LOADS[1], PASSES, 3);
    assert_int_equal(mr_split_get_rates(split).best_threads, 20);
    mr_split_free(split);
}

static void fixed_fractions_are_met(void **state) {
    (void)state;
    const float fractions[] = {0, 0.1f, 0.25f, 0.5f, 0.75f, 1};
    const uint32_t picks[3] = {1, 2, 500};
    for (size_t i = 0; i < MR_COUNT(fractions); i++) {
        double tolerance = fractions[i] == 0 || fractions[i] == 1 ? 0 : 0.01;
        mr_split *split = new_split(8, fractions[i], NULL);
        assert_true(fabs(run(split, SLOW_LINK, LOADS[0], PASSES, 1).gpu_share - fractions[i]) <= tolerance);
        double on_cpu = 0;
        for (int layer = 0; layer < 200; layer++)
            on_cpu += mr_split_prefill(split, EXPERT_BYTES, picks, 3, 0);
        assert_true(fabs(1 - on_cpu / 600 - fractions[i]) <= tolerance);
        mr_split_free(split);
    }
}

enum { MISSED = 240 };

static double copy_seconds(const machine *m, uint32_t experts) {
    return 5e-6 + experts * (EXPERT_BYTES / m->link);
}

static double cpu_seconds(const machine *m, uint32_t experts, uint32_t picks) {
    return 5e-6 + (experts + 0.2 * (picks - experts)) * EXPERT_BYTES / cpu_rate(m, m->threads);
}

/* Prefills a prompt, and returns the CPU's share of the last layer, whose time must be close to the best. */
static double prefill(mr_split *split, const machine *m, uint32_t rows) {
    uint32_t picks[MISSED], before[MISSED + 1] = {0}, taken = 0;
    double seconds[MISSED + 1], best = INFINITY;
    for (uint32_t i = 0; i < MISSED; i++) {
        picks[i] = 1 + rows * i * i / (MISSED * MISSED * 64);
        before[i + 1] = before[i] + picks[i];
    }
    for (uint32_t i = 0; i <= MISSED; i++) {
        seconds[i] = fmax(cpu_seconds(m, i, before[i]), copy_seconds(m, MISSED - i));
        best = fmin(best, seconds[i]);
    }
    dice noise = {.seed = rows};
    for (int layer = 0; layer < LAYERS; layer++) {
        taken = mr_split_prefill(split, EXPERT_BYTES, picks, MISSED, 0);
        mr_split_observe_cpu(split, EXPERT_BYTES, taken, before[taken],
                             cpu_seconds(m, taken, before[taken]) * log_normal(&noise, 0.05));
        mr_split_observe_copy(split, (uint64_t)(MISSED - taken) * EXPERT_BYTES,
                              copy_seconds(m, MISSED - taken) * log_normal(&noise, 0.02));
    }
    assert_true(seconds[taken] < 1.05 * best);
    return (double)taken / MISSED;
}

static void a_slow_link_moves_work_to_the_cpu(void **state) {
    (void)state;
    const machine *links[] = {FAST_LINK, SLOW_LINK};
    double one_row[2], eight_rows[2], short_prompt[2], long_prompt[2];
    for (int i = 0; i < 2; i++) {
        mr_split *split = new_split(8, -1, NULL);
        short_prompt[i] = prefill(split, links[i], 128);
        long_prompt[i] = prefill(split, links[i], 8192);
        one_row[i] = 1 - run(split, links[i], LOADS[1], 200, 1).gpu_share;
        eight_rows[i] = 1 - run(split, links[i], LOADS[3], 200, 1).gpu_share;
        print_message(
            "%s: the CPU takes %.2f of one row's misses, %.2f of eight rows', %.2f of a prompt of 128, "
            "%.2f of one of 8192\n",
            links[i]->name, one_row[i], eight_rows[i], short_prompt[i], long_prompt[i]);
        assert_true(long_prompt[i] < short_prompt[i]);
        mr_split_free(split);
    }
    assert_true(one_row[0] < 0.6 && eight_rows[0] < 0.6 && short_prompt[0] < 0.6);
    assert_true(one_row[1] > 0.95 && eight_rows[1] > 0.85 && short_prompt[1] > 0.85);
}

/* The CPU's side takes 14 us more than its expert, and the GPU's 15. */
static uint8_t single_miss_on_gpu(float link_seconds, float cpu_seconds, bool keeping) {
    const mr_split_rates rates = {link_seconds / EXPERT_BYTES, cpu_seconds / EXPERT_BYTES, .threads = 8};
    mr_split *split = new_split(8, -1, &rates);
    uint8_t on_gpu[2];
    mr_split_decode(split, EXPERT_BYTES, keeping, on_gpu, MR_COUNT(on_gpu));
    mr_split_free(split);
    return on_gpu[1];
}

static void a_near_tie_goes_to_the_link_if_the_expert_will_stay(void **state) {
    (void)state;
    assert_int_equal(single_miss_on_gpu(30e-6f, 27e-6f, false), 0);
    assert_int_equal(single_miss_on_gpu(30e-6f, 27e-6f, true), 1);
    assert_int_equal(single_miss_on_gpu(60e-6f, 27e-6f, true), 0);
}

static void a_busy_link_leaves_prefill_to_the_cpu(void **state) {
    (void)state;
    const uint32_t picks[4] = {1, 1, 1, 1};
    mr_split *split = new_split(8, -1, NULL);
    assert_in_range(mr_split_prefill(split, EXPERT_BYTES, picks, 4, 0), 1, 3);
    assert_int_equal(mr_split_prefill(split, EXPERT_BYTES, picks, 4, MR_GIB), 4);
    mr_split_free(split);
}

static void saved_rates_serve_the_next_start(void **state) {
    (void)state;
    mr_split *split = new_split(8, -1, NULL);
    run(split, SLOW_LINK, LOADS[3], 200, 1);
    mr_split_rates rates = mr_split_get_rates(split);
    mr_split_free(split);
    assert_float_equal(rates.link_seconds_per_byte * SLOW_LINK->link, 1, 0.1);
    assert_float_equal(rates.cpu_seconds_per_byte * cpu_rate(SLOW_LINK, 8), 1, 0.15);

    rates.best_threads = 6;
    split = new_split(8, -1, &rates);
    assert_int_equal(mr_split_threads(split), 6);
    assert_true(run(split, SLOW_LINK, LOADS[1], 1, 1).gpu_share == 0);
    mr_split_free(split);

    split = new_split(4, -1, &rates); /* another pool: only the link's rate still holds */
    assert_int_equal(mr_split_threads(split), 4);
    assert_true(mr_split_get_rates(split).link_seconds_per_byte == rates.link_seconds_per_byte);
    assert_true(mr_split_get_rates(split).cpu_seconds_per_byte != rates.cpu_seconds_per_byte);
    mr_split_free(split);
}

static void a_broken_clock_does_no_lasting_harm(void **state) {
    (void)state;
    const float readings[] = {0, -1, NAN, INFINITY};
    for (size_t i = 0; i < MR_COUNT(readings); i++) {
        mr_split *split = new_split(8, -1, NULL);
        mr_miss_timing broken = {EXPERT_BYTES, 1, 1, 1, readings[i], readings[i], readings[i]};
        for (int pass = 0; pass < 100; pass++)
            mr_split_observe_decode(split, &broken, 1);
        run(split, FAST_LINK, LOADS[1], 2 * PASSES, 1);
        assert_true(against_best_fixed(split, FAST_LINK, LOADS[1], 200) < 1.03);
        mr_split_free(split);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_split_matches_the_best_fixed_fraction),
        cmocka_unit_test(a_slow_look_at_the_mailbox_is_not_blamed_on_the_cpu),
        cmocka_unit_test(an_idle_side_wins_its_work_back),
        cmocka_unit_test(threads_that_slow_the_others_are_left_out),
        cmocka_unit_test(fixed_fractions_are_met),
        cmocka_unit_test(a_slow_link_moves_work_to_the_cpu),
        cmocka_unit_test(a_busy_link_leaves_prefill_to_the_cpu),
        cmocka_unit_test(a_near_tie_goes_to_the_link_if_the_expert_will_stay),
        cmocka_unit_test(saved_rates_serve_the_next_start),
        cmocka_unit_test(a_broken_clock_does_no_lasting_harm),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
