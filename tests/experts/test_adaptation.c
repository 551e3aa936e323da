/* The ranking drives a cache of the real size on simulated routing, beside the best static cache. */
#include "base/numbers.h"
#include "base/os.h"
#include "dice.h"
#include "experts/policy/ranking.h"
#include "support/testing.h"

#include <string.h>

enum { LAYERS = 48, PER_LAYER = 512, USED = 10, EXPERTS = LAYERS * PER_LAYER, EXPERT_BYTES = 1382400 };
enum { SLOTS_12G = 5720, SLOTS_24G = 15040 };
enum { ROUND = 4 };                /* tokens between choices, and until a swap is complete */
enum { BYTES_A_TOKEN = 70000000 }; /* what 7 GB/s copies at 100 tokens a second */
enum { MEMORY = 64 };              /* tokens whose picks a later one may repeat */

typedef struct world {
    dice dice;
    double repeat; /* the share of picks that repeat a recent token's */
    float popularity[EXPERTS], cumulative[EXPERTS];
    uint16_t history[MEMORY][LAYERS][USED];
    uint32_t tokens;

    mr_ranking *ranking;
    uint32_t slot_count;
    mr_vram_slot slots[EXPERTS];
    bool cached[EXPERTS], ideal[EXPERTS];
    double choose_seconds, observe_seconds;
} world;

typedef struct score {
    double hits, ideal_hits; /* per cent */
    double swaps;            /* a token */
} score;

static int descending(const void *a, const void *b) {
    return (*(const float *)a < *(const float *)b) - (*(const float *)a > *(const float *)b);
}

/* Log-normal, adding up to USED, and none above 0.3. */
static void draw_popularity(dice *d, float *popularity) {
    for (int i = 0; i < PER_LAYER; i++)
        popularity[i] = (float)log_normal(d, 1.75);
    for (int round = 0; round < 20; round++) {
        float sum = 0;
        for (int i = 0; i < PER_LAYER; i++)
            sum += popularity[i];
        for (int i = 0; i < PER_LAYER; i++)
            popularity[i] = fminf(popularity[i] * USED / sum, 0.3f);
    }
}

static void new_topic(world *w) {
    for (int first = 0; first < EXPERTS; first += PER_LAYER) {
        draw_popularity(&w->dice, &w->popularity[first]);
        float sum = 0;
        for (int e = first; e < first + PER_LAYER; e++)
            w->cumulative[e] = sum += w->popularity[e];
    }
    static float sorted[EXPERTS];
    memcpy(sorted, w->popularity, sizeof sorted);
    qsort(sorted, EXPERTS, sizeof *sorted, descending);
    for (int e = 0; e < EXPERTS; e++)
        w->ideal[e] = w->popularity[e] > sorted[w->slot_count];
}

static uint16_t draw_expert(world *w, size_t layer) {
    if (w->tokens >= MEMORY && uniform(&w->dice) < w->repeat) {
        uint32_t distance = (uint32_t)pow(MEMORY, pow(uniform(&w->dice), 1.3));
        return w->history[(w->tokens - distance) % MEMORY][layer][below(&w->dice, USED)];
    }
    const float *cumulative = &w->cumulative[layer * PER_LAYER];
    float point = (float)uniform(&w->dice) * cumulative[PER_LAYER - 1];
    uint16_t index = 0;
    for (int step = PER_LAYER / 2; step > 0; step /= 2)
        index += cumulative[index + step - 1] < point ? step : 0;
    return index;
}

static bool contains(const uint16_t *picks, int count, uint16_t index) {
    for (int i = 0; i < count; i++)
        if (picks[i] == index)
            return true;
    return false;
}

static const uint16_t *route(world *w) {
    uint16_t(*picks)[USED] = w->history[w->tokens % MEMORY];
    for (size_t layer = 0; layer < LAYERS; layer++)
        for (int i = 0; i < USED; i += !contains(picks[layer], i, picks[layer][i]))
            picks[layer][i] = draw_expert(w, layer);
    w->tokens++;
    return (const uint16_t *)picks;
}

/* A victim is gone at once, and its successor serves from the next round on. */
static uint32_t swap(world *w) {
    for (uint32_t i = 0; i < w->slot_count; i++)
        w->cached[w->slots[i].expert] = true;
    static mr_swap swaps[EXPERTS];
    double start = mr_seconds();
    uint32_t count =
        mr_ranking_choose(w->ranking, w->slots, w->slot_count, (uint64_t)ROUND * BYTES_A_TOKEN, swaps);
    w->choose_seconds += mr_seconds() - start;
    assert_in_range(count, 0, ROUND * BYTES_A_TOKEN / EXPERT_BYTES);
    for (uint32_t i = 0; i < count; i++) {
        w->cached[w->slots[swaps[i].slot].expert] = false;
        w->slots[swaps[i].slot].expert = swaps[i].expert;
    }
    return count;
}

static score decode(world *w, uint32_t tokens) {
    score total = {0};
    w->choose_seconds = w->observe_seconds = 0;
    for (uint32_t token = 0; token < tokens; token++) {
        if (token % ROUND == 0)
            total.swaps += swap(w);
        const uint16_t *picks = route(w);
        for (int i = 0; i < LAYERS * USED; i++) {
            int expert = i / USED * PER_LAYER + picks[i];
            total.hits += w->cached[expert];
            total.ideal_hits += w->ideal[expert];
        }
        double start = mr_seconds();
        mr_ranking_observe_picks(w->ranking, picks, 1);
        w->observe_seconds += mr_seconds() - start;
    }
    double per_cent = 100.0 / (tokens * LAYERS * USED);
    return (score){total.hits * per_cent, total.ideal_hits * per_cent, total.swaps / tokens};
}

static void prefill(world *w, uint32_t rows) {
    static uint32_t counts[EXPERTS];
    memset(counts, 0, sizeof counts);
    for (uint32_t row = 0; row < rows; row++) {
        const uint16_t *picks = route(w);
        for (int i = 0; i < LAYERS * USED; i++)
            counts[i / USED * PER_LAYER + picks[i]]++;
    }
    mr_ranking_observe_counts(w->ranking, counts, rows);
}

/* From a cache filled with no knowledge, after a prompt of 4,096 tokens and 256 steps. */
static world *warm_world(uint32_t slot_count, double repeat) {
    world *w = allocate(1, sizeof *w);
    w->dice.seed = slot_count;
    w->repeat = repeat;
    w->slot_count = slot_count;
    uint32_t bytes[LAYERS];
    for (int layer = 0; layer < LAYERS; layer++)
        bytes[layer] = EXPERT_BYTES;
    assert_ok(mr_ranking_new(LAYERS, 0, PER_LAYER, USED, bytes, &w->ranking, &error));
    static uint32_t order[EXPERTS];
    mr_ranking_order(w->ranking, order);
    for (uint32_t i = 0; i < slot_count; i++)
        w->slots[i] = (mr_vram_slot){.bytes = EXPERT_BYTES, .expert = order[i]};
    new_topic(w);
    prefill(w, 4096);
    decode(w, 256);
    return w;
}

static void end_world(world *w) {
    mr_ranking_free(w->ranking);
    free(w);
}

static score report(const char *what, const world *w, score s) {
    print_message("%s, %u slots: %.2f%% hits, best static cache %.2f%%, %.2f swaps a token\n", what,
                  w->slot_count, s.hits, s.ideal_hits, s.swaps);
    return s;
}

static void steady_routing_settles_at_the_best_static_cache(void **state) {
    (void)state;
    const uint32_t sizes[] = {3470, SLOTS_12G, SLOTS_24G};
    for (size_t i = 0; i < MR_COUNT(sizes); i++) {
        world *w = warm_world(sizes[i], 0);
        score s = report("steady", w, decode(w, 512));
        print_message("  %.1f us to observe a token, %.0f us to choose\n", w->observe_seconds / 512 * 1e6,
                      w->choose_seconds * ROUND / 512 * 1e6);
        assert_true(s.hits > s.ideal_hits - 0.5);
        assert_true(s.swaps < 1);
        end_world(w);
    }
}

static void a_new_topic_is_followed_within_256_tokens(void **state) {
    (void)state;
    world *w = warm_world(SLOTS_12G, 0);
    for (int shift = 0; shift < 3; shift++) {
        new_topic(w);
        score first = decode(w, 8);
        assert_true(first.hits < 40);
        report("tokens 8 to 64 of a new topic", w, decode(w, 56));
        decode(w, 160);
        score s = report("tokens 224 to 256", w, decode(w, 32));
        assert_true(s.hits > s.ideal_hits - 5);
        decode(w, 256 << shift);
    }
    end_world(w);
}

static void prefill_on_a_new_topic_prepares_the_cache_for_decode(void **state) {
    (void)state;
    world *w = warm_world(SLOTS_12G, 0);
    new_topic(w);
    prefill(w, 512);
    decode(w, 96); /* the link needs this long to replace the cache */
    score s = report("after a prompt of 512 on a new topic", w, decode(w, 64));
    assert_true(s.hits > s.ideal_hits - 2.5);
    end_world(w);
}

/* Of a layer, on average, in the last `tokens` tokens. */
static double distinct_experts(const world *w, uint32_t tokens) {
    uint32_t count = 0;
    for (int layer = 0; layer < LAYERS; layer++) {
        bool seen[PER_LAYER] = {0};
        for (uint32_t i = 0; i < tokens * USED; i++) {
            uint16_t index = w->history[(w->tokens - 1 - i / USED) % MEMORY][layer][i % USED];
            count += !seen[index];
            seen[index] = true;
        }
    }
    return (double)count / LAYERS;
}

/* The real model has 17 distinct experts in 2 tokens, 41 to 48 in 8, and 110 to 158 in 64. */
static void locality_beats_the_best_static_cache(void **state) {
    (void)state;
    world *w = warm_world(SLOTS_12G, 0.65);
    score s = report("with locality", w, decode(w, 512));
    print_message("  %.1f distinct experts in 2 tokens, %.1f in 8, %.0f in 64\n", distinct_experts(w, 2),
                  distinct_experts(w, 8), distinct_experts(w, 64));
    assert_float_equal(distinct_experts(w, 2), 17, 0.7);
    double misses_saved = (s.hits - s.ideal_hits) / 100 * LAYERS * USED;
    assert_true(s.hits > s.ideal_hits + 3);
    assert_true(misses_saved > s.swaps);

    new_topic(w);
    decode(w, 224);
    s = report("with locality, tokens 224 to 256 of a new topic", w, decode(w, 32));
    assert_true(s.hits > s.ideal_hits);
    end_world(w);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(steady_routing_settles_at_the_best_static_cache),
        cmocka_unit_test(a_new_topic_is_followed_within_256_tokens),
        cmocka_unit_test(prefill_on_a_new_topic_prepares_the_cache_for_decode),
        cmocka_unit_test(locality_beats_the_best_static_cache),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
