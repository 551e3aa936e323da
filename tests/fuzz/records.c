/* The small files in which the program, or Strata, keeps what it knows. Checksums are corrected. Whatever is
 * accepted then goes to the code that acts on it. */
#include "base/hash.h"
#include "base/os_shared.h"
#include "engine/engine.h"
#include "experts/policy/profile.h"
#include "experts/policy/ranking.h"
#include "fuzz.h"
#include "hub/partial.h"
#include "plan/reservations.h"
#include "selftest/result_file.h"
#include "speculative/tuner_file.h"
#include "support/scratch.h"

#include <math.h>
#include <stdio.h>
#include <unistd.h>

enum {
    LAYERS = 2,
    IN_A_LAYER = 4,
    EXPERTS = LAYERS * IN_A_LAYER,
    EXPERT_BYTES = 1 << 20,
    THREADS = 8,
    KEY = 0xab
};

#define SELFTEST_FILE "selftests/00000000000000ab"
#define SHA256 "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"

static const char *write_summed(const char *name, mr_text bytes) {
    char *copy = exact_copy(bytes);
    if (bytes.length >= 8)
        memcpy(copy + bytes.length - 8, &(uint64_t){mr_hash_bytes(copy, bytes.length - 8)}, 8);
    const char *path = write_file(name, (mr_text){copy, bytes.length});
    free(copy);
    return path;
}

/* ---- Expert profiles ---- */

static void rank(mr_expert_profile *stored) {
    mr_ranking *ranking;
    require_ok(
        mr_ranking_new(LAYERS, 0, IN_A_LAYER, 2, (uint32_t[]){EXPERT_BYTES, EXPERT_BYTES}, &ranking, &error));
    mr_ranking_import(ranking, stored->probabilities, stored->tokens);
    mr_ranking_observe_picks(ranking, (uint16_t[]){0, 3, 1, 2}, 1);
    mr_ranking_observe_counts(ranking, (uint32_t[EXPERTS]){9, 9, 0, 0, 0, 9, 4, 5}, 9);
    uint32_t order[EXPERTS], seen = 0;
    mr_ranking_order(ranking, order);
    for (size_t i = 0; i < EXPERTS; i++)
        seen |= 1U << order[i];
    require(seen == (1 << EXPERTS) - 1);
    const mr_vram_slot slots[] = {{.bytes = EXPERT_BYTES, .expert = 2},
                                  {.bytes = EXPERT_BYTES, .expert = MR_NO_EXPERT}};
    mr_swap swaps[MR_COUNT(slots)];
    for (uint32_t i = mr_ranking_choose(ranking, slots, MR_COUNT(slots), MR_GIB, swaps); i-- > 0;)
        require(swaps[i].slot < MR_COUNT(slots) && swaps[i].expert < EXPERTS && swaps[i].expert != 2);
    mr_ranking_export(ranking, stored->probabilities, &stored->tokens);
    mr_ranking_free(ranking);
}

static void share_misses(mr_expert_profile *stored) {
    mr_split *split;
    require_ok(mr_split_new(THREADS, -1, &stored->rates, &split, &error));
    for (int pass = 0; pass < 3; pass++) {
        uint8_t on_gpu[6];
        mr_split_decode(split, EXPERT_BYTES, true, on_gpu, MR_COUNT(on_gpu));
        for (size_t misses = 0; misses < MR_COUNT(on_gpu); misses++)
            require(on_gpu[misses] <= misses);
        require(mr_split_threads(split) - 1 < THREADS);
        mr_split_observe_decode(split, &(mr_miss_timing){EXPERT_BYTES, 1, 2, 3, 1e-4f, 2e-4f, 1.5e-4f}, 1);
    }
    mr_split_observe_copy(split, EXPERT_BYTES, 1e-4);
    mr_split_observe_cpu(split, EXPERT_BYTES, 2, 9, 1e-3);
    require(mr_split_prefill(split, EXPERT_BYTES, (uint32_t[]){1, 2, 50}, 3, 0) <= 3);
    stored->rates = mr_split_get_rates(split);
    mr_split_free(split);
}

/* A profile that was accepted is accepted again once it has been updated. */
static void profile(mr_text input) {
    const char *path = write_summed("profile", input);
    mr_expert_profile stored = {.fingerprint = KEY,
                                .experts = EXPERTS,
                                .probabilities = (float[EXPERTS]){0},
                                .per_layer = IN_A_LAYER};
    bool found;
    moraine_error error = {0};
    if (!accepted(mr_expert_profile_load(path, &stored, &found, &error), &error))
        return;
    rank(&stored);
    share_misses(&stored);
    stored.experts = stored.before = IN_A_LAYER; /* as the second of two GPUs */
    require_ok(mr_expert_profile_save(path, &stored, &error));
    stored.before = 0;
    stored.experts = EXPERTS;
    require_ok(mr_expert_profile_save(path, &stored, &error));
    require_ok(mr_expert_profile_load(path, &stored, &found, &error));
}

static void spec_stats(mr_text input) {
    const char *path = write_summed("spec_stats", input);
    mr_spec_tuner tuner = mr_tuner_start();
    moraine_error error = {0};
    if (!accepted(mr_spec_stats_load(path, &tuner.stats, &error), &error))
        return;
    for (uint32_t pass = 0; pass < 6; pass++) {
        mr_proposal proposals[2] = {0};
        for (uint32_t i = 0; i <= pass; i++) {
            mr_proposal_add(&proposals[0], tuner.stats.by_depth[i].value);
            mr_proposal_add(&proposals[1], mr_spec_rate_by_match(&tuner.stats, 3 * i + 3)->value);
        }
        mr_tuner_probe(&tuner);
        mr_spec_mtp_step_pays(&tuner, proposals, (bool[]){true, false}, 2, 2, 6, pass);
        require(isfinite(mr_spec_allocate(&tuner, proposals, 2, 2, 6)));
        require(proposals[0].granted + proposals[1].granted <= 6 &&
                MR_MAX(proposals[0].granted, proposals[1].granted) <= pass + 1);
        mr_spec_learn_mtp(&tuner.stats, pass, (float)pass / 5, pass % 2);
        mr_spec_learn_rms(&tuner.stats, pass % 2, pass % 3);
        mr_tuner_pass_ran(&tuner, 2, 2 + pass % 3, 2, 0.01 * (1 + pass));
        mr_tuner_mtp_ran(&tuner, 1, 0.001);
    }
    require_ok(mr_spec_stats_save(path, &tuner.stats, &error));
    require_ok(mr_spec_stats_load(path, &tuner.stats, &error));
}

/* ---- The machine ---- */

static void selftest_result(mr_text input) {
    require_ok(mr_folder_create_private(scratch_path("selftests"), &error));
    write_summed(SELFTEST_FILE, input);
    const mr_verdict read = mr_verdict_load(scratch_path(""), KEY);
    require(read.outcome <= MR_SELFTEST_CRASHED && memchr(read.failure, 0, sizeof read.failure));
    moraine_error error = {0};
    if (!accepted(mr_verdict_save(scratch_path(""), KEY, &(mr_verdict){.outcome = MR_USABLE}, &error),
                  &error))
        require(read.outcome == MR_UNTESTED);
    else
        require(mr_verdict_load(scratch_path(""), KEY).outcome == MR_USABLE);
}

static const mr_gpu_list two_gpus = {
    2, {0, 1}, {{.bus_id = "0000:01:00.0", .vram_free = MR_GIB}, {.vram_free = MR_GIB}}};

/* The claim of another instance, which still holds its lock. */
static void reservation(mr_text input) {
    int lock;
    require_ok(mr_folder_create_private(scratch_path("instances"), &error));
    require_ok(mr_lock_take(scratch_path("instances/0.lock"), 0, &lock, &error));
    write_file("instances/0.claim", input);
    mr_reservations reservations = {0};
    mr_reservations_open(&reservations, scratch_path(""), true);
    mr_hardware host = {.ram_available = MR_GIB};
    mr_gpu_list gpus = two_gpus;
    const bool any = mr_reservations_deduct(&reservations, &host, &gpus);
    const uint64_t left[] = {host.ram_available, gpus.gpus[0].vram_free, gpus.gpus[1].vram_free};
    require(reservations.index == 1 && MR_MAX(left[0], MR_MAX(left[1], left[2])) <= MR_GIB);
    require(any == (left[0] + left[1] + left[2] < 3 * MR_GIB));
    mr_reservations_close(&reservations);
    mr_lock_release(lock);
}

/* ---- Strata's files ---- */

static moraine_model *hinted(void) {
    static moraine_model *model;
    if (!model)
        require_ok(moraine_model_open(NULL, &model, &error));
    return model;
}

static void expert_profile(mr_text input) {
    const mr_model *files = hinted()->files;
    const float *before = files->expert_probabilities;
    moraine_error error = {0};
    if (!accepted(moraine_model_add_expert_profile(hinted(), write_file("ranks", input), &error), &error)) {
        require(files->expert_probabilities == before);
        return;
    }
    for (uint32_t i = 0; i < files->weights.dims.layers * files->weights.dims.experts; i++)
        require(files->expert_probabilities[i] > 0 && files->expert_probabilities[i] <= 1);
}

static void draft_vocabulary(mr_text input) {
    const mr_weights *weights = &hinted()->files->weights;
    moraine_error error = {0};
    if (!accepted(moraine_model_add_draft_vocabulary(hinted(), write_file("tokens", input), &error), &error))
        return;
    require(weights->draft_vocab_size && weights->draft_vocab_size <= input.length / 4);
    for (uint32_t i = 0; i < weights->draft_vocab_size; i++)
        require((uint32_t)weights->draft_vocab[i] < weights->dims.vocabulary &&
                (!i || weights->draft_vocab[i - 1] < weights->draft_vocab[i]));
}

/* ---- Downloads ---- */

/* The sizes of the whole file and of what is on the disk, a line each, and the record of progress. */
static void progress(mr_text input) {
    uint64_t sizes[2];
    for (int i = 0; i < 2; i++) {
        char *digits = string_of(take_until(&input, '\n'));
        sizes[i] = strtoull(digits, NULL, 10) % (64 * MR_GIB);
        free(digits);
    }
    const mr_hub_file file = {.path = "a.gguf", .size = MR_MAX(sizes[0], 1), .sha256 = SHA256};
    require(!truncate(write_file("a.gguf.partial", mr_text_of("")), (off_t)sizes[1]));
    write_file("a.gguf.progress", input);
    mr_partial partial;
    require_ok(mr_partial_open(&partial, &file, scratch_path("a.gguf"), &error));
    uint64_t received = 0;
    for (size_t i = 0; i < partial.pieces; i++) {
        const uint64_t start = i * partial.piece_bytes, reached = partial.reached[i];
        require(reached == start ||
                (reached > start && reached <= MR_MIN(mr_partial_piece_end(&partial, i), sizes[1])));
        received += reached - start;
    }
    require(received == partial.received);
    mr_partial_close(&partial);
}

/* ---- Seeds, as the program writes them ---- */

static void add_file(fuzz_seeds *seeds, char entry, const char *name) {
    mr_buffer bytes = {0};
    read_file(scratch_path(name), &bytes);
    seeds_add(seeds, entry, mr_buffer_text(&bytes));
    mr_buffer_free(&bytes);
}

static void generate(fuzz_seeds *seeds) {
    for (uint32_t experts = EXPERTS - IN_A_LAYER; experts <= EXPERTS + IN_A_LAYER; experts += IN_A_LAYER) {
        const mr_expert_profile stored = {.fingerprint = KEY,
                                          .experts = experts,
                                          .probabilities =
                                              (float[EXPERTS + IN_A_LAYER]){.5f, .9f, .1f, .5f, 1},
                                          .tokens = 500,
                                          .rates = {5e-11f, 3e-11f, 1e-11f, THREADS, 6}};
        require_ok(mr_expert_profile_save(scratch_path("profile"), &stored, &error));
        add_file(seeds, '0', "profile");
    }
    const mr_spec_tuner tuner = mr_tuner_start();
    require_ok(mr_spec_stats_save(scratch_path("spec_stats"), &tuner.stats, &error));
    add_file(seeds, '1', "spec_stats");
    require_ok(mr_verdict_save(scratch_path(""), KEY, &(mr_verdict){MR_UNUSABLE, 0, 1, "wrong"}, &error));
    add_file(seeds, '2', SELFTEST_FILE);
    mr_reservations reservations = {0};
    mr_reservations_open(&reservations, scratch_path(""), true);
    mr_reservations_post(&reservations, MR_MIB, &two_gpus, (uint64_t[]){MR_MIB, 2 * MR_GIB});
    add_file(seeds, '3', "instances/0.claim");
    mr_reservations_close(&reservations);
    const mr_dims *dims = &hinted()->files->weights.dims;
    const uint32_t ranks[] = {
        0x50525453 /* STRP */, 1, dims->layers, dims->experts, 2, 3, 0x00010002, 0, 0x00030001};
    seeds_add(seeds, '4', (mr_text){(const char *)ranks, sizeof ranks});
}

const fuzz_target records_target = {
    "records",
    {profile, spec_stats, selftest_result, reservation, expert_profile, draft_vocabulary, progress},
    generate,
    1000};
