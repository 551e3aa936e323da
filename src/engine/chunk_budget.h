/* Chunked prefill: how long a chunk of a prompt may be while other jobs decode, and how much time those get
 * between chunks. Pure: timings go in, and decisions come out.
 *
 * A chunk is as long as still lets the decoding jobs have a token every half second, and they get the time
 * that prefill can spare while it keeps over half its throughput. Where the hardware cannot do both, as when
 * every chunk waits seconds for experts, prefill keeps its half. */
#ifndef MR_ENGINE_CHUNK_BUDGET_H
#define MR_ENGINE_CHUNK_BUDGET_H

#include "moraine.h"

enum { MR_CHUNK_TIMINGS = 32 };

/* Start from zeros. */
typedef struct mr_chunk_budget {
    struct mr_chunk_timing {
        double rows, seconds;
    } timings[MR_CHUNK_TIMINGS]; /* recent chunks, by the logarithm of their rows */
    double owed;                 /* seconds of decode passes before the next chunk */
    double overtaken;            /* seconds that the oldest prompt has let others go first */
} mr_chunk_budget;

/* The most rows of a chunk while other jobs decode. */
uint32_t mr_budget_chunk_rows(const mr_chunk_budget *budget, uint32_t prefill);
/* Whether a prompt with `left` tokens goes before the oldest, which has `oldest_left`. */
bool mr_budget_overtakes(const mr_chunk_budget *budget, uint32_t left, uint32_t oldest_left);
void mr_budget_chunk_ran(mr_chunk_budget *budget, uint32_t rows, uint32_t prefill, double seconds,
                         bool overtook);
/* A step of the vision encoder, which is as long as a chunk. */
void mr_budget_encoder_ran(mr_chunk_budget *budget, double seconds, bool overtook);
void mr_budget_decode_ran(mr_chunk_budget *budget, double seconds);

/* The rows of the next pass over `left` tokens. Passes are of nearly equal length: a short one streams almost
 * as many experts as a long one, with less work to hide them behind. */
uint32_t mr_even_chunk(uint32_t left, uint32_t max_rows);

#endif
