/* Scoring experts for the cache, by exponentially decaying counts of their picks.
 *
 * Routing has locality on several time scales: the last few tokens, the paragraph, the topic, and the model's
 * lasting habits. Each scale s keeps its own counts, and the probability that a token picks expert e is a
 * mixture of their rates, with prior = experts_used / experts_per_layer:
 *
 *   p(e) = weight[UNIFORM] * prior + sum over s of weight[s] * (count[s][e] + prior) / (tokens[s] + 1)
 *
 * The weights follow the share of recent picks that each scale predicted (online expectation maximisation).
 * So steady routing is ranked by all its history, and changing routing by its recent past.
 *
 * An expert's score is the same sum, with less weight on the scales that fade before a swap could pay off. A
 * swap evicts the lowest score of a size for the highest one outside VRAM, if
 *
 *   score(candidate) > score(victim) + the cost of the copy + the standard deviation of score(victim) */
#include "experts/policy/ranking.h"

#include "base/numbers.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { PHRASE, PARAGRAPH, TOPIC, LASTING, SCALES };
enum { UNIFORM = SCALES, COMPONENTS }; /* the mixture also has the prior, for picks that no scale predicted */

static const float LIFETIME[SCALES] = {5, 48, 1024, 32768}; /* tokens until a count falls to 1/e */
static const float INITIAL_WEIGHTS[COMPONENTS] = {0.01f, 0.01f, 0.2f, 0.77f, 0.01f};
/* The share of a scale's lead that is left by the time a swap is complete and could pay off. */
static const float PERSISTENCE[SCALES] = {0.15f, 0.8f, 1, 1};

#define LEARNING_RATE 0.15f       /* of the weights, for a token */
#define MIN_WEIGHT 0.002f         /* from which a scale can come back */
#define IDLE_WEIGHT 0.03f         /* a useless scale's weight wanders up to this, and must not cause swaps */
#define SWAP_COST 0.5f            /* in misses: a copy mostly overlaps the dense work, which a miss cannot */
#define IMPORTED_MTP_TOKENS 128.f /* the most tokens that the MTP layer's stored probabilities count for */
#define SWAP_NOISE 1.f            /* standard deviations by which a candidate must beat its victim */

/* A CUSUM test detects a change of topic: it sums, over tokens, how much less than usual the picks agree with
 * the topic, less a slack for each token. */
#define CUSUM_LIMIT 2.5f
#define CUSUM_SLACK 0.45f
#define USUAL_TOKENS 64.f

/* Rather than shrink all counts at every token, a scale counts in ever larger units. */
#define LARGEST_UNIT 1e12f
#define SMALLEST_COUNT 1e-9f /* keeps denormal numbers out of the sums */

typedef struct tally {
    float of[SCALES];
} tally;

/* probability = base + the sum of factor * count */
typedef struct blend {
    float factor[SCALES], base;
} blend;

/* Prefill does not route in the MTP layer, so far fewer tokens stand behind its counts. */
enum { MODEL, MTP, PARTS };

typedef struct evidence {
    uint32_t first, end;  /* of the experts that it is about */
    float unit[SCALES];   /* what one pick adds now */
    float tokens[SCALES]; /* behind the counts */
    blend probability;
    float pick_score; /* what one pick adds to a score */
} evidence;

/* A binary heap with the largest key on top. A key is a float's bits above an index. */
typedef struct heap {
    uint64_t *keys;
    uint32_t count;
} heap;

/* The experts of one size, and the slots that take them. */
typedef struct size_group {
    uint32_t bytes, experts;
    const evidence *evidence;         /* of its first layer */
    float best_outside, worst_inside; /* scores; the second among the slots that may change */
    float gain;                       /* of the next swap */
    heap candidates, victims;
} size_group;

struct mr_ranking {
    uint32_t layers, per_layer, used, experts; /* with the MTP layer */
    uint32_t main_layers;
    tally *tallies;
    evidence parts[PARTS];
    float weights[COMPONENTS];
    float usual_agreement, cusum;

    uint32_t group_count;
    size_group *groups;
    uint32_t *layer_group;
    float swap_score; /* what a swap must gain */
    float *scores;    /* scratch, one for each expert */
    uint64_t *keys;   /* scratch, two for each expert */
};

/* ---- Learning ---- */

static float prior(const mr_ranking *ranking) {
    return (float)ranking->used / (float)ranking->per_layer;
}

/* Each scale counts one token of the prior beside its evidence, so an empty one is harmless. */
static blend blend_of(const mr_ranking *ranking, const evidence *part, const float weights[COMPONENTS]) {
    blend mix = {.base = weights[UNIFORM]};
    for (int s = 0; s < SCALES; s++) {
        float per_token = weights[s] / (part->tokens[s] + 1);
        mix.factor[s] = per_token / part->unit[s];
        mix.base += per_token;
    }
    mix.base *= prior(ranking);
    return mix;
}

static float blended(const blend *mix, const tally *t) {
    return (mix->factor[0] * t->of[0] + mix->factor[1] * t->of[1]) +
           (mix->factor[2] * t->of[2] + mix->factor[3] * t->of[3]) + mix->base;
}

static void update_probabilities(mr_ranking *ranking) {
    for (evidence *part = ranking->parts; part < ranking->parts + PARTS; part++)
        part->probability = blend_of(ranking, part, ranking->weights);
}

static void rescale(mr_ranking *ranking, evidence *part, int scale) {
    const float factor = 1 / part->unit[scale];
    for (uint32_t e = part->first; e < part->end; e++) {
        float count = ranking->tallies[e].of[scale] * factor;
        ranking->tallies[e].of[scale] = count < SMALLEST_COUNT ? 0 : count;
    }
    part->unit[scale] = 1;
}

/* Lets `rows` tokens pass, and returns what each of their picks adds. Their order is unknown, so each counts
 * for the average of what is left of them. */
static tally age(mr_ranking *ranking, evidence *part, uint32_t rows) {
    tally added;
    for (int s = 0; s < SCALES; s++) {
        float lifetimes = (float)rows / LIFETIME[s];
        float kept = expf(-fminf(lifetimes, 30)), gained = -LIFETIME[s] * expm1f(-lifetimes);
        part->tokens[s] = part->tokens[s] * kept + gained;
        part->unit[s] /= kept;
        if (part->unit[s] > LARGEST_UNIT)
            rescale(ranking, part, s);
        added.of[s] = part->unit[s] * gained / (float)rows;
    }
    return added;
}

/* Waiting for the old topic to decay would take thousands of tokens, so start the new one from the last few.
 */
static void change_topic(mr_ranking *ranking) {
    for (uint32_t e = 0; e < ranking->experts; e++)
        ranking->tallies[e].of[TOPIC] = ranking->tallies[e].of[PHRASE];
    for (evidence *part = ranking->parts; part < ranking->parts + PARTS; part++) {
        part->unit[TOPIC] = part->unit[PHRASE];
        part->tokens[TOPIC] = part->tokens[PHRASE];
    }
    ranking->weights[TOPIC] += ranking->weights[LASTING] / 2;
    ranking->weights[LASTING] /= 2;
    ranking->cusum = 0;
}

/* `topic_counts` is the sum of the topic's counts over the picks of `rows` new tokens. */
static void check_topic(mr_ranking *ranking, float topic_counts, uint32_t rows) {
    const evidence *model = &ranking->parts[MODEL];
    if (model->tokens[TOPIC] < 1)
        return;
    float agreement = topic_counts / (model->unit[TOPIC] * model->tokens[TOPIC] * (float)rows);
    float *usual = &ranking->usual_agreement;
    if (*usual == 0) {
        *usual = agreement;
        return;
    }
    ranking->cusum = fmaxf(0, ranking->cusum + (float)rows * (1 - CUSUM_SLACK - agreement / *usual));
    if (ranking->cusum > CUSUM_LIMIT)
        change_topic(ranking);
    else
        *usual -= (agreement - *usual) * expm1f(-(float)rows / USUAL_TOKENS);
}

/* Over a pass's picks, `share` is the mean of count / probability for each scale, and then of 1 /
 * probability. */
static void reweigh(mr_ranking *ranking, const float share[COMPONENTS], uint32_t rows) {
    float rate = fminf(LEARNING_RATE * (float)rows, 0.5f), uniform = prior(ranking) * share[UNIFORM];
    float *weights = ranking->weights, sum = 0;
    const evidence *model = &ranking->parts[MODEL];
    for (int s = 0; s < COMPONENTS; s++) {
        float likelihood =
            s == UNIFORM ? uniform : (share[s] / model->unit[s] + uniform) / (model->tokens[s] + 1);
        weights[s] = fmaxf(weights[s] * (1 + rate * (likelihood - 1)), MIN_WEIGHT);
        sum += weights[s];
    }
    for (int s = 0; s < COMPONENTS; s++)
        weights[s] /= sum;
}

static void count_picks(mr_ranking *ranking, size_t layer, const uint16_t *picks, size_t count,
                        const float added[SCALES]) {
    for (size_t i = 0; i < count; i++) {
        tally *t = &ranking->tallies[layer * ranking->per_layer + picks[i]];
        for (int s = 0; s < SCALES; s++)
            t->of[s] += added[s];
    }
}

void mr_ranking_observe_picks(mr_ranking *ranking, const uint16_t *picks, uint32_t rows) {
    if (rows == 0)
        return;
    evidence *model = &ranking->parts[MODEL];
    size_t per_layer = (size_t)rows * ranking->used;
    float per_pick = 1 / (float)(per_layer * ranking->main_layers);
    float share[COMPONENTS] = {0}, topic_counts = 0;
    for (size_t layer = 0; layer < ranking->main_layers; layer++)
        for (size_t i = 0; i < per_layer; i++) {
            const tally *t = &ranking->tallies[layer * ranking->per_layer + picks[layer * per_layer + i]];
            float inverse = per_pick / blended(&model->probability, t);
            for (int s = 0; s < SCALES; s++)
                share[s] += t->of[s] * inverse;
            share[UNIFORM] += inverse;
            topic_counts += t->of[TOPIC];
        }
    reweigh(ranking, share, rows);
    check_topic(ranking, topic_counts, rows);

    age(ranking, &ranking->parts[MTP], rows);
    tally added = age(ranking, model, rows);
    for (size_t layer = 0; layer < ranking->main_layers; layer++)
        count_picks(ranking, layer, picks + layer * per_layer, per_layer, added.of);
    update_probabilities(ranking);
}

void mr_ranking_observe_drafts(mr_ranking *ranking, const uint16_t *picks, uint32_t rows) {
    count_picks(ranking, ranking->main_layers, picks, (size_t)rows * ranking->used, ranking->parts[MTP].unit);
}

/* Prefill's totals say nothing about which scale predicts the next token, so they leave the weights alone.
 */
void mr_ranking_observe_counts(mr_ranking *ranking, const uint32_t *counts, uint32_t rows) {
    if (rows == 0)
        return;
    evidence *model = &ranking->parts[MODEL];
    float topic_counts = 0;
    for (uint32_t e = 0; e < model->end; e++)
        topic_counts += (float)counts[e] * ranking->tallies[e].of[TOPIC];
    check_topic(ranking, topic_counts, rows);

    tally added = age(ranking, model, rows);
    for (uint32_t e = 0; e < model->end; e++)
        for (int s = 0; s < SCALES; s++)
            ranking->tallies[e].of[s] += (float)counts[e] * added.of[s];
    update_probabilities(ranking);
}

float mr_ranking_probability(const mr_ranking *ranking, uint32_t expert) {
    const int part = expert < ranking->parts[MODEL].end ? MODEL : MTP;
    return blended(&ranking->parts[part].probability, &ranking->tallies[expert]);
}

void mr_ranking_export(const mr_ranking *ranking, float *probabilities, float *tokens) {
    *tokens = ranking->parts[MODEL].tokens[LASTING];
    for (const evidence *part = ranking->parts; part < ranking->parts + PARTS; part++) {
        const float whole = part->unit[LASTING] * part->tokens[LASTING];
        for (uint32_t e = part->first; e < part->end; e++)
            probabilities[e] = whole > 0 ? fminf(ranking->tallies[e].of[LASTING] / whole, 1) : prior(ranking);
    }
}

/* How many of `tokens` were decoded is unknown, and it may be none. */
void mr_ranking_import(mr_ranking *ranking, const float *probabilities, float tokens) {
    ranking->parts[MODEL].tokens[LASTING] = fminf(tokens, LIFETIME[LASTING]);
    ranking->parts[MTP].tokens[LASTING] = fminf(tokens, IMPORTED_MTP_TOKENS);
    for (evidence *part = ranking->parts; part < ranking->parts + PARTS; part++) {
        part->unit[LASTING] = 1;
        for (uint32_t e = part->first; e < part->end; e++)
            ranking->tallies[e].of[LASTING] = probabilities[e] * part->tokens[LASTING];
    }
    update_probabilities(ranking);
}

/* ---- Choosing ---- */

/* Gives each expert its score: the part of its probability that lasts long enough to act on. */
static void score_experts(mr_ranking *ranking) {
    float weights[COMPONENTS] = {0};
    for (int s = 0; s < SCALES; s++)
        weights[s] = PERSISTENCE[s] * fmaxf(ranking->weights[s] - IDLE_WEIGHT, s == LASTING ? MIN_WEIGHT : 0);
    for (evidence *part = ranking->parts; part < ranking->parts + PARTS; part++) {
        const blend score = blend_of(ranking, part, weights);
        for (uint32_t e = part->first; e < part->end; e++)
            ranking->scores[e] = blended(&score, &ranking->tallies[e]);
        part->pick_score = score.base / prior(ranking);
    }
    /* A topic can be expected to go on for as long as it has lasted. */
    ranking->swap_score = SWAP_COST / (ranking->parts[MODEL].tokens[TOPIC] + 1);
}

/* Scores are positive, so their bits are in their order. Among equals, the lowest index is on top. */
static uint64_t key_of(float score, uint32_t index, bool lowest_on_top) {
    uint32_t bits;
    memcpy(&bits, &score, sizeof bits);
    return (uint64_t)(lowest_on_top ? ~bits : bits) << 32 | ~index;
}

static void sift_down(heap *h, uint32_t at) {
    uint64_t key = h->keys[at];
    for (uint32_t child; (child = 2 * at + 1) < h->count; at = child) {
        child += child + 1 < h->count && h->keys[child + 1] > h->keys[child];
        if (h->keys[child] <= key)
            break;
        h->keys[at] = h->keys[child];
    }
    h->keys[at] = key;
}

static void heap_arrange(heap *h) {
    for (uint32_t at = h->count / 2; at-- > 0;)
        sift_down(h, at);
}

static uint32_t heap_top(const heap *h) {
    return ~(uint32_t)h->keys[0];
}

static uint32_t heap_pop(heap *h) {
    uint32_t index = heap_top(h);
    h->keys[0] = h->keys[--h->count];
    sift_down(h, 0);
    return index;
}

/* Among equals the layers take turns, so a turn is an index within the layer above the layer's number. */
static uint32_t turn_of(uint32_t layer, uint32_t index) {
    return index << 16 | layer;
}

static uint32_t expert_at_turn(const mr_ranking *ranking, uint32_t turn) {
    return (turn & 0xffff) * ranking->per_layer + (turn >> 16);
}

/* Adds the experts of a layer whose score is above `threshold`. */
static void add_experts(const mr_ranking *ranking, uint32_t layer, float threshold, heap *h) {
    const float *scores = ranking->scores + (size_t)layer * ranking->per_layer;
    for (uint32_t i = 0; i < ranking->per_layer; i++)
        if (scores[i] > threshold)
            h->keys[h->count++] = key_of(scores[i], turn_of(layer, i), false);
}

void mr_ranking_order(mr_ranking *ranking, uint32_t *order) {
    score_experts(ranking);
    heap model = {.keys = ranking->keys}, mtp = {.keys = ranking->keys + ranking->experts};
    for (uint32_t layer = 0; layer < ranking->layers; layer++)
        add_experts(ranking, layer, 0, layer < ranking->main_layers ? &model : &mtp);
    heap_arrange(&model);
    heap_arrange(&mtp);
    for (uint32_t round = 0; round < ranking->per_layer; round++)
        for (uint32_t layer = 0; layer < ranking->layers; layer++)
            *order++ = expert_at_turn(ranking, heap_pop(layer < ranking->main_layers ? &model : &mtp));
}

static size_group *group_of(const mr_ranking *ranking, uint32_t bytes) {
    for (uint32_t c = 0; c < ranking->group_count; c++)
        if (ranking->groups[c].bytes == bytes)
            return &ranking->groups[c];
    return NULL;
}

/* 0 for an empty slot. The scores of experts in slots are negated, which keeps them from being candidates. */
static float occupant_score(const mr_ranking *ranking, const mr_vram_slot *slot) {
    return slot->expert == MR_NO_EXPERT ? 0 : -ranking->scores[slot->expert];
}

/* What a candidate must exceed. A score is a sum of picks, so its variance grows with it. */
static float admission_threshold(const mr_ranking *ranking, const size_group *group, float occupant) {
    const float noise = sqrtf(occupant * group->evidence->pick_score);
    return occupant == 0 ? 0 : occupant + ranking->swap_score + SWAP_NOISE * noise;
}

/* Finds each group's worst occupant. Only the few experts that could replace it need sorting. */
static void find_lowest_scores(mr_ranking *ranking, const mr_vram_slot *slots, uint32_t slot_count) {
    for (uint32_t c = 0; c < ranking->group_count; c++) {
        ranking->groups[c].best_outside = 0;
        ranking->groups[c].worst_inside = INFINITY;
    }
    for (const mr_vram_slot *slot = slots; slot < slots + slot_count; slot++) {
        if (slot->expert != MR_NO_EXPERT)
            ranking->scores[slot->expert] = -fabsf(ranking->scores[slot->expert]);
        size_group *group = slot->locked ? NULL : group_of(ranking, slot->bytes);
        if (group && occupant_score(ranking, slot) < group->worst_inside)
            group->worst_inside = occupant_score(ranking, slot);
    }
}

static void gather_candidates(mr_ranking *ranking, const mr_vram_slot *slots, uint32_t slot_count) {
    for (uint32_t c = 0; c < ranking->group_count; c++)
        ranking->groups[c].candidates.count = ranking->groups[c].victims.count = 0;
    for (uint32_t layer = 0; layer < ranking->layers; layer++) {
        size_group *group = &ranking->groups[ranking->layer_group[layer]];
        add_experts(ranking, layer, admission_threshold(ranking, group, group->worst_inside),
                    &group->candidates);
    }
    for (size_group *group = ranking->groups; group < ranking->groups + ranking->group_count; group++) {
        heap_arrange(&group->candidates);
        if (group->candidates.count)
            group->best_outside = ranking->scores[expert_at_turn(ranking, heap_top(&group->candidates))];
    }
    for (uint32_t i = 0; i < slot_count; i++) {
        size_group *group = slots[i].locked ? NULL : group_of(ranking, slots[i].bytes);
        float occupant = occupant_score(ranking, &slots[i]);
        /* Slots beyond one for each expert could not be filled anyway. */
        if (group && occupant < group->best_outside && group->victims.count < group->experts)
            group->victims.keys[group->victims.count++] = key_of(occupant, i, true);
    }
    for (uint32_t c = 0; c < ranking->group_count; c++)
        heap_arrange(&ranking->groups[c].victims);
}

/* A miss and a copy both cost in proportion to the bytes, so the gains of all sizes compare directly. */
static float next_gain(const mr_ranking *ranking, const size_group *group, const mr_vram_slot *slots) {
    if (group->candidates.count == 0 || group->victims.count == 0)
        return 0;
    return ranking->scores[expert_at_turn(ranking, heap_top(&group->candidates))] -
           admission_threshold(ranking, group, occupant_score(ranking, &slots[heap_top(&group->victims)]));
}

uint32_t mr_ranking_choose(mr_ranking *ranking, const mr_vram_slot *slots, uint32_t slot_count,
                           uint64_t max_bytes, mr_swap *swaps) {
    score_experts(ranking);
    find_lowest_scores(ranking, slots, slot_count);
    gather_candidates(ranking, slots, slot_count);

    size_group *first = ranking->groups, *end = first + ranking->group_count;
    for (size_group *group = first; group < end; group++)
        group->gain = next_gain(ranking, group, slots);
    for (uint32_t count = 0;; count++) {
        size_group *best = NULL;
        for (size_group *group = first; group < end; group++)
            if (group->bytes <= max_bytes && group->gain > (best ? best->gain : 0))
                best = group;
        if (!best)
            return count;
        swaps[count].slot = heap_pop(&best->victims);
        swaps[count].expert = expert_at_turn(ranking, heap_pop(&best->candidates));
        best->gain = next_gain(ranking, best, slots);
        max_bytes -= best->bytes;
    }
}

/* ---- Creating and freeing ---- */

static void form_groups(mr_ranking *ranking, const uint32_t *expert_bytes) {
    for (uint32_t layer = 0; layer < ranking->layers; layer++) {
        size_group *group = group_of(ranking, expert_bytes[layer]);
        if (!group) {
            group = &ranking->groups[ranking->group_count++];
            group->bytes = expert_bytes[layer];
            group->evidence = &ranking->parts[layer < ranking->main_layers ? MODEL : MTP];
        }
        group->experts += ranking->per_layer;
        ranking->layer_group[layer] = (uint32_t)(group - ranking->groups);
    }
    uint64_t *keys = ranking->keys;
    for (size_group *group = ranking->groups; group < ranking->groups + ranking->group_count; group++) {
        group->candidates.keys = keys;
        group->victims.keys = keys + group->experts;
        keys += 2 * (size_t)group->experts;
    }
}

moraine_status mr_ranking_new(uint32_t layers, uint32_t mtp_layers, uint32_t experts_per_layer,
                              uint32_t experts_used, const uint32_t *expert_bytes, mr_ranking **ranking,
                              moraine_error *error) {
    *ranking = NULL;
    mr_ranking *r = calloc(1, sizeof *r);
    if (!r)
        return mr_fail_memory(error, "the ranking of experts");
    r->main_layers = layers;
    r->layers = layers + mtp_layers;
    r->per_layer = experts_per_layer;
    r->used = experts_used;
    r->experts = r->layers * experts_per_layer;
    r->tallies = calloc(r->experts, sizeof *r->tallies);
    r->scores = calloc(r->experts, sizeof *r->scores);
    r->keys = calloc(r->experts, 2 * sizeof *r->keys);
    r->groups = calloc(r->layers, sizeof *r->groups);
    r->layer_group = calloc(r->layers, sizeof *r->layer_group);
    if (!r->tallies || !r->scores || !r->keys || !r->groups || !r->layer_group) {
        mr_ranking_free(r);
        return mr_fail_memory(error, "the ranking of experts");
    }
    form_groups(r, expert_bytes);
    r->parts[MODEL].end = r->parts[MTP].first = layers * experts_per_layer;
    r->parts[MTP].end = r->experts;
    for (int s = 0; s < SCALES; s++)
        r->parts[MODEL].unit[s] = r->parts[MTP].unit[s] = 1;
    memcpy(r->weights, INITIAL_WEIGHTS, sizeof r->weights);
    update_probabilities(r);
    *ranking = r;
    return MORAINE_OK;
}

void mr_ranking_free(mr_ranking *ranking) {
    if (!ranking)
        return;
    free(ranking->tallies);
    free(ranking->scores);
    free(ranking->keys);
    free(ranking->groups);
    free(ranking->layer_group);
    free(ranking);
}
