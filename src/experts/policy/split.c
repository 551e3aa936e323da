/* Balancing the cache misses between the CPU and PCIe. Each side's time is estimated from its own timings,
 * and the split minimises the greater of the two. Decode and prefill keep separate estimates, since their
 * kernels and transfers differ. */
#include "experts/policy/split.h"

#include "base/numbers.h"
#include "experts/policy/cost_model.h"
#include "experts/policy/thread_count.h"

#include <math.h>
#include <stdlib.h>

/* A middling PC, until the timings say otherwise. */
#define INITIAL_LINK_RATE (1 / 24e9f)
#define INITIAL_THREAD_RATE (1 / 5e9f)
#define INITIAL_RAM_RATE (1 / 50e9f)
#define INITIAL_PICK_SHARE 0.25f       /* of an expert's time, for each further row */
#define INITIAL_CONTENTION_RATE 5e-12f /* a byte */
#define INITIAL_CALL 5e-6f
#define INITIAL_CACHED 15e-6f
#define INITIAL_ROUND_TRIP 9e-6f

/* What it is worth that an expert stays in VRAM, as a share of its transfer: it saves later misses and swaps.
 */
#define KEEPING_CREDIT 0.25f

#define PROBE_BUDGET 0.005f /* of the time in layers with misses */
#define PROBE_DEBT 4.f      /* passes' worth, at most: an estimate that is far too high must not ban probes */
#define TRIAL_CLIP 0.5f     /* of a timing's logarithm */

enum { FREE_PROBES = 16 }; /* at the start, one a pass */
enum { IDLE_LAYERS = 48 }; /* of prefill, after which a side gets an expert to show its speed */

/* A probe shares one count of misses differently for one pass. */
typedef enum probe_kind { ALL_ON_GPU, ALL_ON_CPU, ONE_MORE, ONE_FEWER, PROBE_KINDS } probe_kind;

typedef struct probe {
    uint32_t misses, layers; /* a count that the last pass had, in so many layers; 0 if none is due */
    float pass_seconds;      /* of that pass's layers with misses */
    float debt;              /* seconds that probes have cost beyond their budget */
    uint32_t made;
} probe;

struct mr_split {
    float fixed_fraction; /* the GPU's share, or negative */
    uint32_t rounding;    /* the phase that spreads a fixed share's fractions evenly */
    mr_thread_tuner tuner;

    mr_cost link, cpu;          /* in decode: the GPU's side when it takes misses, and the CPU's own work */
    mr_cost cached, round_trip; /* the GPU's side when it takes none, and what the CPU's side adds */
    float picks_per_expert;
    bool keeping;
    probe probe;

    mr_cost copy, prefill_cpu;
    uint32_t idle_cpu, idle_link; /* layers of prefill in a row */
};

static const mr_work ONE_CALL = {{1}};

static mr_work work_of(float expert_bytes, float experts, float picks, float other_side) {
    return (mr_work){{[MR_COST_CALL] = 1,
                      [MR_COST_BYTE] = expert_bytes * experts,
                      [MR_COST_PICK_BYTE] = expert_bytes * MR_MAX(picks - experts, 0),
                      [MR_COST_CONTENDED] = expert_bytes * MR_MIN(experts, other_side)}};
}

static mr_work copy_of(float bytes) {
    return work_of(bytes, 1, 0, 0);
}

/* An estimate without timings of its own starts from its counterpart's. */
static void seed_from(const mr_cost *from, mr_cost *to) {
    if (from->observations > 0 && to->observations == 0) {
        to->rate[MR_COST_BYTE] = from->rate[MR_COST_BYTE];
        to->rate[MR_COST_PICK_BYTE] = from->rate[MR_COST_PICK_BYTE];
    }
}

/* The next of a sequence that fills the range from 0 to 1 evenly, by steps of the golden ratio. */
static double next_rounding(mr_split *split) {
    split->rounding += 0x9e3779b9U;
    return split->rounding * 0x1p-32;
}

static uint32_t fixed_share(const mr_split *split, uint32_t misses, double rounding) {
    return (uint32_t)((double)split->fixed_fraction * misses + rounding);
}

/* ---- Creating and freeing ---- */

static float known_or(float rate, float guess) {
    return rate > 0 && rate < 1 ? rate : guess;
}

moraine_status mr_split_new(uint32_t threads, float pcie_fraction, const mr_split_rates *known,
                            mr_split **split, moraine_error *error) {
    *split = malloc(sizeof **split);
    if (!*split)
        return mr_fail_memory(error, "the split of misses");

    mr_split_rates rates = known ? *known : (mr_split_rates){0};
    if (rates.threads != threads)
        rates = (mr_split_rates){.link_seconds_per_byte = rates.link_seconds_per_byte};
    float link = known_or(rates.link_seconds_per_byte, INITIAL_LINK_RATE);
    float cpu =
        known_or(rates.cpu_seconds_per_byte, fmaxf(INITIAL_THREAD_RATE / (float)threads, INITIAL_RAM_RATE));
    float pick = known_or(rates.cpu_seconds_per_pick_byte, INITIAL_PICK_SHARE * cpu);
    bool best_is_known = rates.best_threads >= 1 && rates.best_threads <= threads;

    mr_cost cpu_cost = mr_cost_prior(INITIAL_CALL, cpu, pick, INITIAL_CONTENTION_RATE);
    **split = (mr_split){
        .fixed_fraction = pcie_fraction,
        .tuner = mr_thread_tuner_start(threads, best_is_known ? rates.best_threads : threads),
        .link = mr_cost_prior(INITIAL_CACHED, link, 0, INITIAL_CONTENTION_RATE),
        .cpu = cpu_cost,
        .cached = mr_cost_prior(INITIAL_CACHED, 0, 0, 0),
        .round_trip = mr_cost_prior(INITIAL_ROUND_TRIP, 0, 0, 0),
        .picks_per_expert = 1,
        .copy = mr_cost_prior(INITIAL_CALL, link, 0, 0),
        .prefill_cpu = cpu_cost,
    };
    return MORAINE_OK;
}

void mr_split_free(mr_split *split) {
    free(split);
}

mr_split_rates mr_split_get_rates(const mr_split *split) {
    /* In decode few experts have a second row. */
    const mr_cost *picks = split->prefill_cpu.observations ? &split->prefill_cpu : &split->cpu;
    return (mr_split_rates){
        .link_seconds_per_byte = split->link.rate[MR_COST_BYTE],
        .cpu_seconds_per_byte = split->cpu.rate[MR_COST_BYTE],
        .cpu_seconds_per_pick_byte = picks->rate[MR_COST_PICK_BYTE],
        .threads = split->tuner.threads,
        .best_threads = split->tuner.best,
    };
}

uint32_t mr_split_threads(const mr_split *split) {
    return mr_thread_tuner_next(&split->tuner);
}

/* ---- Decode ---- */

static void observe_gpu_side(mr_split *split, const mr_miss_timing *layer) {
    if (layer->on_gpu == 0)
        mr_cost_observe(&split->cached, ONE_CALL, layer->gpu_seconds);
    else
        mr_cost_observe(&split->link,
                        work_of((float)layer->expert_bytes, (float)layer->on_gpu, 0, (float)layer->on_cpu),
                        layer->gpu_seconds);
}

/* Returns the timing's error, for the trial of thread counts. */
static float observe_cpu_side(mr_split *split, const mr_miss_timing *layer) {
    mr_work work = work_of((float)layer->expert_bytes, (float)layer->on_cpu, (float)layer->cpu_picks,
                           (float)layer->on_gpu);
    float error = mr_cost_error(&split->cpu, work, layer->cpu_seconds);
    if (!split->tuner.trial_is_next)
        mr_cost_observe(&split->cpu, work, layer->cpu_seconds);

    /* The rest of the total is the round trip only where the CPU surely ended last. Elsewhere it is an upper
     * bound, and taking it for more would make the CPU seem slow, so that it would never end last again. */
    const float rest = layer->total_seconds - layer->cpu_seconds;
    if (layer->cpu_seconds >= layer->gpu_seconds || rest < split->round_trip.rate[MR_COST_CALL])
        mr_cost_observe(&split->round_trip, ONE_CALL, rest);
    split->picks_per_expert +=
        ((float)layer->cpu_picks / (float)layer->on_cpu - split->picks_per_expert) / 32;
    return MR_MIN(MR_MAX(error, -TRIAL_CLIP), TRIAL_CLIP);
}

/* Probes go to the counts of misses that occur, as often as they occur. */
static void aim_probe(probe *p, const mr_miss_timing *layers, uint32_t count) {
    const mr_miss_timing *chosen = &layers[p->made % count];
    p->misses = chosen->on_gpu + chosen->on_cpu;
    p->layers = 0;
    p->pass_seconds = 0;
    for (uint32_t i = 0; i < count; i++) {
        p->layers += layers[i].on_gpu + layers[i].on_cpu == p->misses;
        p->pass_seconds += layers[i].total_seconds;
    }
    p->debt = fmaxf(p->debt - PROBE_BUDGET * p->pass_seconds, 0);
}

void mr_split_observe_decode(mr_split *split, const mr_miss_timing *layers, uint32_t count) {
    if (count == 0)
        return;
    mr_cost *costs[] = {&split->link, &split->cpu, &split->cached, &split->round_trip};
    for (size_t i = 0; i < MR_COUNT(costs); i++)
        mr_cost_age(costs[i]);

    float error_sum = 0;
    uint32_t cpu_timings = 0;
    for (uint32_t i = 0; i < count; i++) {
        observe_gpu_side(split, &layers[i]);
        if (layers[i].on_cpu > 0) {
            error_sum += observe_cpu_side(split, &layers[i]);
            cpu_timings++;
        }
    }
    mr_thread_tuner_observe(&split->tuner, error_sum, cpu_timings);
    aim_probe(&split->probe, layers, count);
    seed_from(&split->link, &split->copy);
    seed_from(&split->cpu, &split->prefill_cpu);
}

static float layer_seconds(const mr_split *split, float expert_bytes, uint32_t misses, uint32_t on_gpu) {
    float gpu = (float)on_gpu, cpu = (float)(misses - on_gpu);
    float gpu_seconds = on_gpu == 0 ? split->cached.rate[MR_COST_CALL]
                                    : mr_cost_seconds(&split->link, work_of(expert_bytes, gpu, 0, cpu));
    const float credit =
        split->keeping && on_gpu ? KEEPING_CREDIT * expert_bytes * split->link.rate[MR_COST_BYTE] : 0;
    if (on_gpu == misses)
        return gpu_seconds - credit;
    float cpu_seconds =
        split->round_trip.rate[MR_COST_CALL] +
        mr_cost_seconds(&split->cpu, work_of(expert_bytes, cpu, cpu * split->picks_per_expert, gpu));
    return MR_MAX(gpu_seconds, cpu_seconds) - credit;
}

/* One more miss goes to one side or the other. If the sides hinder each other, one alone may beat both. */
static void balance(const mr_split *split, float expert_bytes, uint8_t *on_gpu, uint32_t count) {
    uint32_t shared = 0;
    for (uint32_t misses = 1; misses < count; misses++) {
        uint32_t shares[] = {shared, shared + 1, 0, misses}, best = 0;
        float seconds[MR_COUNT(shares)];
        for (uint32_t i = 0; i < MR_COUNT(shares); i++) {
            seconds[i] = layer_seconds(split, expert_bytes, misses, shares[i]);
            best = seconds[i] < seconds[best] ? i : best;
        }
        on_gpu[misses] = (uint8_t)shares[best];
        shared += seconds[1] < seconds[0];
    }
}

static uint32_t probed_share(probe_kind kind, uint32_t misses, uint32_t on_gpu) {
    switch (kind) {
    case ALL_ON_GPU:
        return misses;
    case ALL_ON_CPU:
        return 0;
    case ONE_MORE:
        return MR_MIN(on_gpu + 1, misses);
    default:
        return MR_MAX(on_gpu, 1) - 1;
    }
}

/* A side that gets no work shows no timings, and could never win it back. The next probe waits until the
 * budget has paid for this one, so near ties are probed often and hopeless sides seldom. */
static void explore(mr_split *split, float expert_bytes, uint8_t *on_gpu, uint32_t count) {
    probe *p = &split->probe;
    uint32_t misses = p->misses;
    if (misses == 0 || misses >= count || p->debt > 0)
        return;
    uint32_t usual = on_gpu[misses], tried = usual;
    while (tried == usual)
        tried = probed_share((probe_kind)(p->made++ % PROBE_KINDS), misses, usual);
    on_gpu[misses] = (uint8_t)tried;
    p->misses = 0;
    if (p->made > FREE_PROBES) {
        float loss = layer_seconds(split, expert_bytes, misses, tried) -
                     layer_seconds(split, expert_bytes, misses, usual);
        p->debt = fminf((float)p->layers * loss, PROBE_DEBT * p->pass_seconds);
    }
}

static void decide(const mr_split *split, uint32_t expert_bytes, double rounding, uint8_t *on_gpu,
                   uint32_t count) {
    if (split->fixed_fraction >= 0) {
        for (uint32_t misses = 0; misses < count; misses++)
            on_gpu[misses] = (uint8_t)fixed_share(split, misses, rounding);
    } else if (count > 0) {
        on_gpu[0] = 0;
        balance(split, (float)expert_bytes, on_gpu, count);
    }
}

void mr_split_decode(mr_split *split, uint32_t expert_bytes, bool keeping, uint8_t *on_gpu, uint32_t count) {
    split->keeping = keeping;
    decide(split, expert_bytes, split->fixed_fraction >= 0 ? next_rounding(split) : 0, on_gpu, count);
    if (split->fixed_fraction < 0 && count > 0)
        explore(split, (float)expert_bytes, on_gpu, count);
}

void mr_split_draft(mr_split *split, uint32_t expert_bytes, uint8_t *on_gpu, uint32_t count) {
    split->keeping = false;
    decide(split, expert_bytes, 0.5, on_gpu, count);
}

/* ---- Prefill ---- */

void mr_split_observe_copy(mr_split *split, uint64_t bytes, double seconds) {
    if (bytes == 0)
        return;
    mr_cost_age(&split->copy);
    mr_cost_observe(&split->copy, copy_of((float)bytes), (float)seconds);
    seed_from(&split->copy, &split->link);
}

void mr_split_observe_cpu(mr_split *split, uint32_t expert_bytes, uint32_t experts, uint32_t picks,
                          double seconds) {
    if (experts == 0)
        return;
    mr_cost_age(&split->prefill_cpu);
    mr_cost_observe(&split->prefill_cpu, work_of((float)expert_bytes, (float)experts, (float)picks, 0),
                    (float)seconds);
    seed_from(&split->prefill_cpu, &split->cpu);
}

/* The CPU takes experts for as long as it would end before the link does without its help. */
static uint32_t balance_prefill(const mr_split *split, float expert_bytes, const uint32_t *picks,
                                uint32_t count, float queued_bytes) {
    float rows = 0;
    for (uint32_t taken = 0; taken < count; taken++) {
        rows += (float)picks[taken];
        float cpu = split->round_trip.rate[MR_COST_CALL] +
                    mr_cost_seconds(&split->prefill_cpu, work_of(expert_bytes, (float)(taken + 1), rows, 0));
        if (cpu >=
            mr_cost_seconds(&split->copy, copy_of(queued_bytes + expert_bytes * (float)(count - taken))))
            return taken;
    }
    return count;
}

uint32_t mr_split_prefill(mr_split *split, uint32_t expert_bytes, const uint32_t *picks, uint32_t count,
                          uint64_t queued_bytes) {
    if (count == 0)
        return 0;
    if (split->fixed_fraction >= 0)
        return count - fixed_share(split, count, next_rounding(split));

    uint32_t taken = balance_prefill(split, (float)expert_bytes, picks, count, (float)queued_bytes);
    if (split->idle_cpu >= IDLE_LAYERS)
        taken = MR_MAX(taken, 1);
    if (split->idle_link >= IDLE_LAYERS)
        taken = MR_MIN(taken, count - 1);
    split->idle_cpu = taken == 0 ? split->idle_cpu + 1 : 0;
    split->idle_link = taken == count && queued_bytes == 0 ? split->idle_link + 1 : 0;
    return taken;
}
