/* The sampler. It never sorts the vocabulary: the maximum of each block of 64 logits rules most blocks out,
 * and a quickselect finds the best of the rest. */
#include "sampling/sampler.h"

#include "base/hash.h"
#include "base/numbers.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xmmintrin.h>

enum {
    SCAN_BLOCK = 64,   /* logits that one vectorised test can rule out, and one word of a mask covers */
    ITEM_BLOCKS = 128, /* for a thread of the pool at a time */
    FOLDS = 256,       /* blocks this far apart share a maximum in estimate_threshold */
    DRAFT_TOP_K = 20,  /* a draft's probability is its share among this many of the best tokens */
};

typedef struct candidate {
    float logit;
    float weight; /* 1 while top-k counts candidates, then the probability relative to the best */
    moraine_token token;
} candidate;

struct mr_sampler {
    uint32_t vocabulary;
    mr_thread_pool *pool;
    const float *logits;
    float
        *maxima; /* of each whole block of `logits`; NaN unless all in it are finite, -INFINITY if skipped */
    candidate *candidates;
    /* Zero between calls. During one, a penalised token has 1 plus the times that it was generated. */
    uint32_t *marks;
    moraine_token *penalised;
    size_t penalised_count;

    /* If set, a draft's logits are those of these tokens alone. `draft_index` gives each token's index among
     * them, or -1. */
    const moraine_token *draft_vocab;
    uint32_t draft_vocab_size;
    moraine_token *draft_index;
    bool narrow;          /* `vocabulary`, candidates and marks refer to the draft vocabulary */
    mr_slice_set skipped; /* of a draft */
};

_Static_assert(MR_SLICE_ALIGNMENT % SCAN_BLOCK == 0, "a block must lie in one slice");

moraine_status mr_sampler_new(uint32_t vocabulary, mr_thread_pool *pool, mr_sampler **sampler,
                              moraine_error *error) {
    mr_sampler *s = calloc(1, sizeof *s);
    if (s) {
        s->vocabulary = vocabulary;
        s->pool = pool;
        s->maxima = calloc(vocabulary / SCAN_BLOCK + 1, sizeof *s->maxima);
        s->candidates = calloc(vocabulary, sizeof *s->candidates);
        s->marks = calloc(vocabulary, sizeof *s->marks);
        s->penalised = calloc(vocabulary, sizeof *s->penalised);
    }
    if (!s || !s->maxima || !s->candidates || !s->marks || !s->penalised) {
        mr_sampler_free(s);
        return mr_fail_memory(error, "the sampler");
    }
    *sampler = s;
    return MORAINE_OK;
}

moraine_status mr_sampler_set_draft_vocabulary(mr_sampler *sampler, const moraine_token *tokens,
                                               uint32_t count, moraine_error *error) {
    if (!count)
        return MORAINE_OK;
    if (!(sampler->draft_index = malloc(sampler->vocabulary * sizeof *sampler->draft_index)))
        return mr_fail_memory(error, "the sampler");
    memset(sampler->draft_index, -1, sampler->vocabulary * sizeof *sampler->draft_index);
    for (uint32_t index = 0; index < count; index++)
        sampler->draft_index[tokens[index]] = (moraine_token)index;
    sampler->draft_vocab = tokens;
    sampler->draft_vocab_size = count;
    return MORAINE_OK;
}

void mr_sampler_free(mr_sampler *sampler) {
    if (!sampler)
        return;
    free(sampler->maxima);
    free(sampler->candidates);
    free(sampler->marks);
    free(sampler->penalised);
    free(sampler->draft_index);
    free(sampler);
}

/* ---- Selection ---- */

static bool ranks_before(candidate a, candidate b) {
    return a.logit > b.logit || (a.logit == b.logit && a.token < b.token);
}

static void swap(candidate *a, candidate *b) {
    candidate held = *a;
    *a = *b;
    *b = held;
}

/* Moves to the front the fewest best candidates whose weights reach `wanted`, at least one, and returns how
 * many they are. A weighted quickselect: linear time, and no order among them. */
static size_t keep_best(candidate *candidates, size_t count, double wanted) {
    size_t low = 0, high = count; /* those before `low` stay and those from `high` go */
    while (high - low > 1) {
        swap(&candidates[low + mr_random_at(low, high) % (high - low)], &candidates[high - 1]);
        candidate pivot = candidates[high - 1];
        size_t split = low;
        double better = 0;
        for (size_t i = low; i < high - 1; i++) {
            if (ranks_before(candidates[i], pivot)) {
                better += candidates[i].weight;
                swap(&candidates[i], &candidates[split++]);
            }
        }
        swap(&candidates[split], &candidates[high - 1]);
        if (split > low && better >= wanted) {
            high = split;
            continue;
        }
        wanted -= better + pivot.weight;
        low = split + 1;
        if (wanted <= 0)
            return low;
    }
    return high;
}

/* Keeps the best `k`. As few as top logits can hold are also sorted, so that sums over them round alike
 * however they were found. */
static size_t keep_top_k(candidate *candidates, size_t count, size_t k) {
    if (count > k)
        count = keep_best(candidates, count, (double)k);
    for (size_t i = 1; i < count && count <= MR_TOP_LOGITS; i++)
        for (size_t at = i; at > 0 && ranks_before(candidates[at], candidates[at - 1]); at--)
            swap(&candidates[at], &candidates[at - 1]);
    return count;
}

/* ---- From logits to candidates ---- */

static void mark_penalised(mr_sampler *s, const moraine_sampling *sampling,
                           const mr_sampler_context *context) {
    size_t first = context->count;
    if (sampling->repetition_penalty != 1)
        first = 0;
    else if (sampling->presence_penalty != 0 || sampling->frequency_penalty != 0)
        first = context->prompt_count;
    for (size_t i = first; i < context->count; i++) {
        moraine_token token = context->tokens[i];
        if (token >= 0 && s->narrow)
            token = s->draft_index[token];
        /* A picture's, or one that is not drafted. */
        if (token < 0 || mr_slices_contain(s->skipped, s->vocabulary, (uint32_t)token))
            continue;
        if (!s->marks[token]) {
            s->marks[token] = 1;
            s->penalised[s->penalised_count++] = token;
        }
        s->marks[token] += i >= context->prompt_count;
    }
}

static bool is_allowed(const uint64_t *allowed, size_t token) {
    return !allowed || (allowed[token / SCAN_BLOCK] >> token % SCAN_BLOCK & 1);
}

/* The logit of a marked token. */
static float penalise(const mr_sampler *s, const moraine_sampling *sampling, size_t token, float logit) {
    const uint32_t generated = s->marks[token] - 1;
    logit = logit > 0 ? logit / sampling->repetition_penalty : logit * sampling->repetition_penalty;
    if (generated)
        logit -= sampling->presence_penalty + sampling->frequency_penalty * (float)generated;
    return MR_MIN(MR_MAX(logit, -FLT_MAX), FLT_MAX);
}

static void clear_marks(mr_sampler *s) {
    for (size_t i = 0; i < s->penalised_count; i++)
        s->marks[s->penalised[i]] = 0;
    s->penalised_count = 0;
}

/* Appends the marked tokens, with their penalties, to `count` candidates, and clears the marks. */
static size_t add_penalised(mr_sampler *s, const moraine_sampling *sampling, const float *logits,
                            const uint64_t *allowed, size_t count) {
    for (size_t i = 0; i < s->penalised_count; i++) {
        const moraine_token token = s->penalised[i];
        if (is_allowed(allowed, (size_t)token))
            s->candidates[count++] =
                (candidate){penalise(s, sampling, (size_t)token, logits[token]), 1, token};
    }
    clear_marks(s);
    return count;
}

typedef float quad __attribute__((vector_size(16), aligned(4)));

static float block_max(const float *logits) {
    quad maxima[2] = {*(const quad *)logits, *(const quad *)logits}, zeros[2] = {{0}, {0}};
    for (size_t i = 0; i < SCAN_BLOCK / 4; i++) {
        const quad four = ((const quad *)logits)[i];
        maxima[i % 2] = _mm_max_ps(maxima[i % 2], four);
        zeros[i % 2] += four * 0; /* NaN, unless it is finite */
    }
    const quad max = _mm_max_ps(maxima[0], maxima[1]), zero = zeros[0] + zeros[1];
    return MR_MAX(MR_MAX(max[0], max[1]), MR_MAX(max[2], max[3])) + (zero[0] + zero[1] + zero[2] + zero[3]);
}

static void find_some_maxima(void *user, uint32_t item, uint32_t thread) {
    (void)thread;
    mr_sampler *s = user;
    const size_t end = MR_MIN((item + 1) * ITEM_BLOCKS, s->vocabulary / SCAN_BLOCK);
    for (size_t block = (size_t)item * ITEM_BLOCKS; block < end; block++)
        s->maxima[block] = mr_slices_contain(s->skipped, s->vocabulary, (uint32_t)block * SCAN_BLOCK)
                               ? -INFINITY
                               : block_max(s->logits + block * SCAN_BLOCK);
}

/* A row that a GPU has just written is in no cache, and one core would spend 2% of a pass reading it. */
static void find_maxima(mr_sampler *s, const float *logits) {
    const uint32_t items = (uint32_t)mr_divide_up(s->vocabulary / SCAN_BLOCK, ITEM_BLOCKS);
    s->logits = logits;
    if (s->pool && items > 1)
        mr_thread_pool_run(s->pool, items, find_some_maxima, s);
    else
        for (uint32_t item = 0; item < items; item++)
            find_some_maxima(s, item, 0);
}

static float lowest_logit(const candidate *candidates, size_t count) {
    float lowest = FLT_MAX;
    for (size_t i = 0; i < count; i++)
        lowest = MR_MIN(lowest, candidates[i].logit);
    return lowest;
}

/* After find_maxima, a threshold that about twice `k` tokens pass, or -INFINITY. Their blocks lie in other
 * cores' caches, so all are prefetched here. */
static float estimate_threshold(mr_sampler *s, size_t k) {
    const size_t blocks = s->vocabulary / SCAN_BLOCK;
    if (blocks < FOLDS || k > FOLDS / 4)
        return -INFINITY;
    float folded[FOLDS];
    for (size_t i = 0; i < FOLDS; i++)
        folded[i] = -FLT_MAX;
    for (const float *maxima = s->maxima; maxima < s->maxima + blocks; maxima += FOLDS) {
        const size_t width = MR_MIN(FOLDS, (size_t)(s->maxima + blocks - maxima));
        for (size_t i = 0; i < width; i++)
            folded[i] = maxima[i] > folded[i] ? maxima[i] : folded[i];
    }
    for (size_t i = 0; i < FOLDS; i++)
        s->candidates[i] = (candidate){folded[i], 1, (moraine_token)i};
    const float threshold = lowest_logit(s->candidates, keep_best(s->candidates, FOLDS, 2 * (double)k + 1));
    for (size_t block = 0; block < blocks; block++)
        for (size_t i = 0; s->maxima[block] > threshold && i < SCAN_BLOCK; i += 64 / sizeof(float)) {
            __builtin_prefetch(s->logits + block * SCAN_BLOCK + i);
            __builtin_prefetch(s->marks + block * SCAN_BLOCK + i);
        }
    return threshold;
}

/* After find_maxima, collects candidates that include the best `k` unmarked tokens above `threshold`. Once
 * `k` are known, the worst of them becomes the threshold, which few blocks pass. */
static moraine_status scan(mr_sampler *s, const float *logits, const uint64_t *allowed, size_t k,
                           float threshold, size_t *found, moraine_error *error) {
    size_t count = 0;
    for (size_t start = 0; start < s->vocabulary; start += SCAN_BLOCK) {
        size_t end = MR_MIN(start + SCAN_BLOCK, s->vocabulary);
        bool masked = allowed && !allowed[start / SCAN_BLOCK];
        if (end - start == SCAN_BLOCK && s->maxima[start / SCAN_BLOCK] <= (masked ? FLT_MAX : threshold))
            continue;
        for (size_t i = start; i < end; i++) {
            if (!isfinite(logits[i]))
                return mr_fail(error, MORAINE_ERROR_FORMAT,
                               "the logit of token %zu is %g: the model's weights may be damaged", i,
                               logits[i]);
            if (logits[i] > threshold && !s->marks[i] && is_allowed(allowed, i))
                s->candidates[count++] = (candidate){logits[i], 1, (moraine_token)i};
        }
        if (count >= 2 * k) {
            count = keep_best(s->candidates, count, (double)k);
            threshold = lowest_logit(s->candidates, count);
        }
    }
    *found = count;
    return MORAINE_OK;
}

/* ---- The draw ---- */

/* Sets each weight to exp((logit - best) / temperature), and returns their sum. */
static double weigh(candidate *candidates, size_t count, float temperature) {
    float best = -FLT_MAX;
    for (size_t i = 0; i < count; i++)
        best = MR_MAX(best, candidates[i].logit);
    double total = 0;
    for (size_t i = 0; i < count; i++) {
        candidates[i].weight = expf((candidates[i].logit - best) / temperature);
        total += candidates[i].weight;
    }
    return total;
}

static uint64_t key_at(const moraine_sampling *sampling, size_t position) {
    return mr_random_at(mr_random_at(sampling->seed, 0), position);
}

/* From 0 to just under 1. */
static double uniform_of(uint64_t key, size_t token) {
    return (double)(int64_t)(mr_random_at(key, token) >> 11) * 0x1p-53;
}

/* Gumbel-max as an exponential race: the token with the least -log(1 - u) / weight wins. Its u depends only
 * on `key` and its id, so the order of the candidates does not matter, and slightly different logits seldom
 * change the winner. */
static moraine_token draw(const candidate *candidates, size_t count, float min_weight, uint64_t key) {
    moraine_token winner = candidates[0].token;
    double soonest = DBL_MAX;
    for (size_t i = 0; i < count; i++) {
        candidate c = candidates[i];
        if (c.weight < min_weight)
            continue;
        double uniform = uniform_of(key, (size_t)c.token);
        if (uniform >= soonest * c.weight) /* -log(1 - u) is at least u, which spares most logarithms */
            continue;
        double arrival = -log1p(-uniform) / c.weight;
        if (arrival < soonest) {
            soonest = arrival;
            winner = c.token;
        }
    }
    return winner;
}

/* Leaves the best `k` allowed tokens, with their penalties, in the first `*count` candidates. */
static moraine_status collect_top_k(mr_sampler *s, const moraine_sampling *sampling, const float *logits,
                                    const mr_sampler_context *context, size_t k, size_t *count,
                                    moraine_error *error) {
    *count = 0;
    find_maxima(s, logits);
    mark_penalised(s, sampling, context);
    const float threshold = estimate_threshold(s, k);
    moraine_status status = scan(s, logits, context->allowed, k, threshold, count, error);
    if (status == MORAINE_OK && *count < k &&
        threshold > -INFINITY) /* ties, penalties or the mask took too many */
        status = scan(s, logits, context->allowed, k, -INFINITY, count, error);
    *count = add_penalised(s, sampling, logits, context->allowed, *count);
    MR_TRY(status);
    if (*count == 0)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "the request allows no token at position %zu",
                       context->count);
    *count = keep_top_k(s->candidates, *count, k);
    return MORAINE_OK;
}

/* The same from top logits, which leaves exactly `k`. As long as penalties only lower logits, no token that
 * is missing there can pass the threshold, so any `k` that still do include the best. */
static bool collect_from_top(mr_sampler *s, const moraine_sampling *sampling, const mr_top_logits *top,
                             const mr_sampler_context *context, size_t k) {
    if (k > top->count || sampling->repetition_penalty < 1 || sampling->presence_penalty < 0 ||
        sampling->frequency_penalty < 0)
        return false;
    mark_penalised(s, sampling, context);
    size_t count = 0;
    for (const mr_token_logit *entry = top->tokens; entry < top->tokens + top->count; entry++) {
        const uint32_t token = entry->token;
        const float logit =
            s->penalised_count && s->marks[token] ? penalise(s, sampling, token, entry->logit) : entry->logit;
        if (logit > top->threshold && is_allowed(context->allowed, token) &&
            !mr_slices_contain(s->skipped, s->vocabulary, token))
            s->candidates[count++] = (candidate){logit, 1, (moraine_token)token};
    }
    clear_marks(s);
    return keep_top_k(s->candidates, count, k) == k;
}

/* 2^-|x| within 0.01%, but never below 2^-100; or 0 unless it `counts`. In a form that compilers vectorise.
 */
static inline float fast_exp2_negative(float x, int counts) {
    int32_t bits;
    memcpy(&bits, &x, sizeof bits);
    bits = MR_MIN(bits & INT32_MAX, 0x42c80000); /* 100: floats of one sign order as their bits do */
    memcpy(&x, &bits, sizeof x);
    const int32_t exponent = (int32_t)(127 - x);
    const float part = 127 - x - (float)exponent;
    bits = exponent << 23 & -counts;
    memcpy(&x, &bits, sizeof x);
    return x * (0.99992522F + part * (0.69583354F + part * (0.22606716F + part * 0.07802452F)));
}

/* The weight of all unmarked tokens up to `threshold`. */
static double weigh_rest(const mr_sampler *s, const float *logits, float threshold, float best,
                         float temperature) {
    const float scale = (float)M_LOG2E / temperature;
    float sums[SCAN_BLOCK] = {0};
    for (size_t start = 0; start < s->vocabulary; start += SCAN_BLOCK) {
        const size_t width = MR_MIN(SCAN_BLOCK, s->vocabulary - start);
        for (size_t i = 0; i < width; i++) {
            const int counts = (logits[start + i] <= threshold) & (s->marks[start + i] == 0);
            sums[i] += fast_exp2_negative((logits[start + i] - best) * scale, counts);
        }
    }
    double total = 0;
    for (size_t i = 0; i < SCAN_BLOCK; i++)
        total += sums[i];
    return total;
}

/* Without top-k every token would be a candidate, which takes milliseconds. This leaves out those that min-p
 * rules out, or that are so unlikely that all together they fit in what top-p cuts off. `*rest` is their
 * weight. No mask applies. */
static moraine_status collect_top_p(mr_sampler *s, const moraine_sampling *sampling, const float *logits,
                                    const mr_sampler_context *context, size_t *count, double *rest,
                                    moraine_error *error) {
    MR_TRY(collect_top_k(s, sampling, logits, context, 1, count, error));
    const float best = s->candidates[0].logit;
    const float min_weight = fmaxf(sampling->min_p, (1 - sampling->top_p) / (float)s->vocabulary) / 2;
    const float threshold = nextafterf(best + sampling->temperature * logf(min_weight), -INFINITY);
    mark_penalised(s, sampling, context);
    moraine_status status = scan(s, logits, NULL, s->vocabulary, threshold, count, error);
    *rest = weigh_rest(s, logits, threshold, best, sampling->temperature);
    *count = add_penalised(s, sampling, logits, NULL, *count);
    return status;
}

/* Without top-p either, no sum is needed. This keeps the few tokens whose noise could let them beat the best
 * one in the draw. */
static moraine_status collect_unfiltered(mr_sampler *s, const moraine_sampling *sampling, const float *logits,
                                         const mr_sampler_context *context, size_t *count,
                                         moraine_error *error) {
    MR_TRY(collect_top_k(s, sampling, logits, context, 1, count, error));
    const candidate best = s->candidates[0];
    const uint64_t key = key_at(sampling, context->count);
    const double soonest = -log1p(-uniform_of(key, (size_t)best.token));
    mark_penalised(s, sampling, context);
    size_t found = 0;
    for (size_t start = 0; start < s->vocabulary; start += SCAN_BLOCK) {
        const size_t end = MR_MIN(start + SCAN_BLOCK, s->vocabulary);
        const float max = end - start == SCAN_BLOCK ? s->maxima[start / SCAN_BLOCK] : best.logit;
        const float max_weight = expf((MR_MIN(max, best.logit) - best.logit) / sampling->temperature);
        if (max_weight < sampling->min_p)
            continue;
        for (size_t i = start; i < end; i++)
            if (uniform_of(key, i) <= soonest * max_weight && !s->marks[i] && is_allowed(context->allowed, i))
                s->candidates[found++] = (candidate){logits[i], 1, (moraine_token)i};
    }
    *count = add_penalised(s, sampling, logits, context->allowed, found);
    return MORAINE_OK;
}

/* Reorders the candidates, whose weights add up to `total`. */
static moraine_token pick(candidate *candidates, size_t count, double total, const moraine_sampling *sampling,
                          size_t position) {
    if (sampling->temperature == 0)
        count = keep_best(candidates, count, 0);
    else if (sampling->top_p < 1)
        count = keep_best(candidates, count, total * sampling->top_p);
    return draw(candidates, count, sampling->min_p, key_at(sampling, position));
}

static const moraine_sampling GREEDY = MORAINE_SAMPLING_INIT;

static size_t top_k_of(const mr_sampler *s, const moraine_sampling *sampling) {
    return sampling->temperature == 0 ? 1 : sampling->top_k ? sampling->top_k : s->vocabulary;
}

/* From the first `count` candidates. `rest` is the weight of other tokens that count towards top-p. */
static moraine_token choose(mr_sampler *s, const moraine_sampling *sampling, size_t count, double rest,
                            size_t position) {
    candidate *best = s->candidates;
    return count == 1
               ? best->token
               : pick(best, count, weigh(best, count, sampling->temperature) + rest, sampling, position);
}

moraine_status mr_sampler_choose(mr_sampler *sampler, const moraine_sampling *sampling, const float *logits,
                                 const mr_sampler_context *context, moraine_token *token,
                                 moraine_error *error) {
    sampling = sampling ? sampling : &GREEDY;
    size_t k = top_k_of(sampler, sampling), count;
    double rest = 0;
    const bool unlimited = k == sampler->vocabulary && sampling->temperature >= FLT_MIN;
    if (unlimited && sampling->top_p == 1)
        MR_TRY(collect_unfiltered(sampler, sampling, logits, context, &count, error));
    else if (unlimited && !context->allowed)
        MR_TRY(collect_top_p(sampler, sampling, logits, context, &count, &rest, error));
    else
        MR_TRY(collect_top_k(sampler, sampling, logits, context, k, &count, error));
    *token = choose(sampler, sampling, count, rest, context->count);
    return MORAINE_OK;
}

bool mr_sampler_choose_from_top(mr_sampler *sampler, const moraine_sampling *sampling,
                                const mr_top_logits *top, const mr_sampler_context *context,
                                moraine_token *token) {
    sampling = sampling ? sampling : &GREEDY;
    const size_t k = top_k_of(sampler, sampling);
    if (k >= sampler->vocabulary || !collect_from_top(sampler, sampling, top, context, k))
        return false;
    *token = choose(sampler, sampling, k, 0, context->count);
    return true;
}

/* ---- Drafts ---- */

static size_t draft_top_k(const moraine_sampling *sampling) {
    return sampling->temperature != 0 && sampling->top_k ? MR_MIN(sampling->top_k, DRAFT_TOP_K) : DRAFT_TOP_K;
}

/* The sampler as it is for a draft's logits. It shares its arrays with the original. */
static mr_sampler draft_view(const mr_sampler *s, const mr_sampler_context *context) {
    mr_sampler view = *s;
    view.narrow = s->draft_vocab != NULL;
    view.vocabulary = view.narrow ? s->draft_vocab_size : s->vocabulary;
    view.skipped = context->skipped;
    return view;
}

static moraine_token choose_draft(mr_sampler *s, const moraine_sampling *sampling, size_t count,
                                  size_t position, float *probability) {
    candidate *best = s->candidates;
    for (size_t i = 0; s->draft_vocab && i < count; i++)
        best[i].token = s->draft_vocab[best[i].token];
    const double total = weigh(best, count, sampling->temperature == 0 ? 1 : sampling->temperature);
    const moraine_token token = pick(best, count, total, sampling, position);
    while (best->token != token)
        best++;
    *probability = (float)(best->weight / total);
    return token;
}

bool mr_sampler_draft(mr_sampler *sampler, const moraine_sampling *sampling, const float *logits,
                      const mr_sampler_context *context, moraine_token *token, float *probability) {
    sampling = sampling ? sampling : &GREEDY;
    mr_sampler view = draft_view(sampler, context);
    size_t count;
    if (collect_top_k(&view, sampling, logits, context, draft_top_k(sampling), &count, NULL) != MORAINE_OK)
        return false;
    *token = choose_draft(sampler, sampling, count, context->count, probability);
    return true;
}

bool mr_sampler_draft_from_top(mr_sampler *sampler, const moraine_sampling *sampling,
                               const mr_top_logits *top, const mr_sampler_context *context,
                               moraine_token *token, float *probability) {
    sampling = sampling ? sampling : &GREEDY;
    mr_sampler view = draft_view(sampler, context);
    const size_t k = draft_top_k(sampling);
    if (!collect_from_top(&view, sampling, top, context, k))
        return false;
    *token = choose_draft(sampler, sampling, k, context->count, probability);
    return true;
}
