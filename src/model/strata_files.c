/* Reads expert profiles and draft vocabularies in the little-endian formats of Strata
 * (github.com/Niko1221/Strata).
 *
 * An expert profile is a `profile_header`, then `ranked` pairs of u16 (layer, expert), the busiest first. A
 * table of each expert's rank follows, which says the same again. A draft vocabulary is i32 token ids in any
 * order, and nothing else. */
#include "model/strata_files.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct profile_header {
    char magic[4];
    uint32_t version, layers, experts, slots, ranked;
} profile_header;

enum { PROFILE_VERSION = 1, READ_ITEMS = 1024 };

/* A profile has an order but no counts. A probability that falls by this power of e from the first rank to
 * the last gives the busiest quarter of the experts about half of the picks. */
#define FALL 2.5f

typedef moraine_status reader(mr_model *model, const mr_file *file, moraine_error *error);

static moraine_status read_path(mr_model *model, const char *path, reader *read, moraine_error *error) {
    mr_file file;
    MR_TRY(mr_file_open(&file, path, error));
    const moraine_status status = read(model, &file, error);
    mr_file_close(&file);
    return status;
}

/* ---- Expert profiles ---- */

static moraine_status read_header(const mr_dims *dims, const mr_file *file, profile_header *h,
                                  moraine_error *error) {
    *h = (profile_header){0};
    MR_TRY(mr_file_read(file, file->data, MR_MIN(file->size, sizeof *h), h, error));
    if (file->size < sizeof *h || memcmp(h->magic, "STRP", sizeof h->magic) != 0)
        return mr_fail(error, MORAINE_ERROR_FORMAT,
                       "%s is not an expert profile of Strata's: name its expert-profile.bin, or leave out "
                       "--expert-profile",
                       file->path);
    if (h->version != PROFILE_VERSION)
        return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                       "%s is an expert profile of version %" PRIu32
                       ", and Moraine reads %d: leave out --expert-profile",
                       file->path, h->version, PROFILE_VERSION);
    if (h->layers != dims->layers || h->experts != dims->experts)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "%s ranks %" PRIu32 " layers of %" PRIu32
                       " experts, and this model has %u of %u: name its own "
                       "profile, or leave out --expert-profile",
                       file->path, h->layers, h->experts, dims->layers, dims->experts);
    if (!h->ranked || h->ranked > dims->layers * dims->experts || file->size < sizeof *h + 4ULL * h->ranked)
        return mr_fail(error, MORAINE_ERROR_FORMAT,
                       "%s is damaged: it claims to rank %" PRIu32 " of %u experts in %" PRIu64
                       " bytes. Copy it again",
                       file->path, h->ranked, dims->layers * dims->experts, file->size);
    return MORAINE_OK;
}

/* `probabilities` starts as zeros. Experts that the file leaves out come after all others. */
static moraine_status read_ranks(const mr_dims *dims, const mr_file *file, uint32_t ranked,
                                 float *probabilities, moraine_error *error) {
    const uint32_t total = dims->layers * dims->experts;
    const float first = (float)dims->experts_used / (float)dims->experts * FALL / (1 - expf(-FALL));
    const float top = fminf(first, 1);
    uint16_t pairs[READ_ITEMS][2];
    for (uint32_t rank = 0; rank < ranked; rank++) {
        if (rank % READ_ITEMS == 0)
            MR_TRY(mr_file_read(file, file->data + sizeof(profile_header) + rank * sizeof *pairs,
                                MR_MIN(READ_ITEMS, ranked - rank) * sizeof *pairs, pairs, error));
        const uint32_t layer = pairs[rank % READ_ITEMS][0], expert = pairs[rank % READ_ITEMS][1];
        const bool exists = layer < dims->layers && expert < dims->experts;
        if (!exists || probabilities[layer * dims->experts + expert] > 0)
            return mr_fail(error, MORAINE_ERROR_FORMAT,
                           "%s is damaged: it ranks expert %u of layer %u%s. Copy it again", file->path,
                           expert, layer, exists ? " twice" : ", which does not exist");
        probabilities[layer * dims->experts + expert] = top * expf(-FALL * (float)rank / (float)total);
    }
    for (uint32_t expert = 0; expert < total; expert++)
        if (probabilities[expert] == 0)
            probabilities[expert] = top * expf(-FALL * (float)(ranked + total) / 2 / (float)total);
    return MORAINE_OK;
}

static moraine_status read_profile(mr_model *model, const mr_file *file, moraine_error *error) {
    const mr_dims *dims = &model->weights.dims;
    profile_header header;
    MR_TRY(read_header(dims, file, &header, error));
    float *probabilities = calloc((size_t)dims->layers * dims->experts, sizeof *probabilities);
    if (!probabilities)
        return mr_fail_memory(error, "the expert profile");
    const moraine_status status = read_ranks(dims, file, header.ranked, probabilities, error);
    if (status != MORAINE_OK) {
        free(probabilities);
        return status;
    }
    free(model->expert_probabilities);
    model->expert_probabilities = probabilities;
    for (size_t layer = 0; layer < dims->layers; layer++)
        model->weights.layers[layer].moe.probabilities = probabilities + layer * dims->experts;
    return MORAINE_OK;
}

moraine_status mr_model_add_expert_profile(mr_model *model, const char *path, moraine_error *error) {
    return read_path(model, path, read_profile, error);
}

/* ---- Draft vocabularies ---- */

/* Sets `listed` of each token in the file. */
static moraine_status read_tokens(uint32_t vocabulary, const mr_file *file, moraine_token *listed,
                                  moraine_error *error) {
    moraine_token ids[READ_ITEMS];
    if (!file->size || file->size % sizeof *ids)
        return mr_fail(error, MORAINE_ERROR_FORMAT,
                       "%s is not a draft vocabulary, whose ids take 4 bytes each: it has %" PRIu64
                       ". Name Strata's draft_vocab.bin, or leave out --mtp-draft-vocab",
                       file->path, file->size);
    for (uint64_t at = 0; at < file->size; at += sizeof ids) {
        const size_t bytes = MR_MIN(sizeof ids, file->size - at);
        MR_TRY(mr_file_read(file, file->data + at, bytes, ids, error));
        for (const moraine_token *id = ids; id < ids + bytes / sizeof *ids; id++) {
            if ((uint32_t)*id >= vocabulary)
                return mr_fail(error, MORAINE_ERROR_FORMAT,
                               "%s lists the token %" PRId32
                               ", and this model has only %u: it is another model's "
                               "draft vocabulary, or none. Leave out --mtp-draft-vocab",
                               file->path, *id, vocabulary);
            listed[*id] = 1;
        }
    }
    return MORAINE_OK;
}

static moraine_status read_vocabulary(mr_model *model, const mr_file *file, moraine_error *error) {
    mr_weights *weights = &model->weights;
    moraine_token *tokens = calloc(weights->dims.vocabulary, sizeof *tokens);
    if (!tokens)
        return mr_fail_memory(error, "the draft vocabulary");
    const moraine_status status = read_tokens(weights->dims.vocabulary, file, tokens, error);
    if (status != MORAINE_OK) {
        free(tokens);
        return status;
    }
    weights->draft_vocab_size = 0;
    for (uint32_t id = 0; id < weights->dims.vocabulary; id++)
        if (tokens[id])
            tokens[weights->draft_vocab_size++] = (moraine_token)id;
    free(model->draft_vocab);
    weights->draft_vocab = model->draft_vocab = tokens;
    return MORAINE_OK;
}

moraine_status mr_model_add_draft_vocabulary(mr_model *model, const char *path, moraine_error *error) {
    return read_path(model, path, read_vocabulary, error);
}
