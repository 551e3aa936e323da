/* How prompts and answers take turns. Pure: timings go in, and decisions come out.
 *
 * While answers run, a chunk is as long as lets them have a token every half second, and they get the time
 * that the prompt can spare while it keeps over half its rate. Where hardware cannot do both, as when every
 * chunk waits seconds for experts, the prompt keeps its half. */
#ifndef MR_ENGINE_PACING_H
#define MR_ENGINE_PACING_H

#include "moraine.h"

enum { MR_PACE_POINTS = 32 };

/* Start from zeros. */
typedef struct mr_pace {
    struct mr_pace_point {
        double rows, seconds;
    } points[MR_PACE_POINTS]; /* recent chunks, by the logarithm of their rows */
    double owed;              /* seconds of decode passes before the next chunk */
    double overtaken;         /* seconds that the oldest prompt has let others go first */
} mr_pace;

/* The most rows of a chunk while answers run. */
uint32_t mr_pace_rows(const mr_pace *pace, uint32_t prefill);
/* Whether a prompt with `left` tokens goes before the oldest, which has `oldest_left`. */
bool mr_pace_overtakes(const mr_pace *pace, uint32_t left, uint32_t oldest_left);
void mr_pace_chunk_ran(mr_pace *pace, uint32_t rows, uint32_t prefill, double seconds, bool overtook);
/* A step of the vision encoder, which is as long as a chunk. */
void mr_pace_encoder_ran(mr_pace *pace, double seconds, bool overtook);
void mr_pace_decode_ran(mr_pace *pace, double seconds);

/* The rows of the next pass over `left` tokens. Passes are of nearly equal length: a short one streams almost
 * as many experts as a long one, with less work to hide them behind. */
uint32_t mr_pace_divide(uint32_t left, uint32_t most);

#endif
