/* The pictures of a job's prompt. Each is decoded and run through the vision encoder just before a prefill
 * chunk needs it, a little in each step, and its embeddings are freed once they are prefilled. */
#ifndef MR_ENGINE_JOB_PICTURES_H
#define MR_ENGINE_JOB_PICTURES_H

#include "model/inputs.h"

/* All zeros has none. */
typedef struct mr_job_pictures {
    uint32_t count;
    mr_picture_span *spans;
    moraine_picture **pictures;
    struct mr_encode_task *task; /* the picture that is being worked on, or NULL */
    uint32_t encoded;
    bool overtaking, overtaken; /* the second is cleared whenever it has encoded a picture */
} mr_job_pictures;

/* Takes references to the request's pictures, and writes their keys over their tokens in `tokens`, a copy of
 * its prompt. Free `set` after a failure too. */
moraine_status mr_job_pictures_open(mr_job_pictures *set, const moraine_model *model,
                                    const moraine_request *request, moraine_token *tokens,
                                    moraine_error *error);
void mr_job_pictures_free(mr_job_pictures *set);

/* Whether any token from `position` on is a picture's. */
static inline bool mr_job_pictures_remain(const mr_job_pictures *set, uint32_t position) {
    return set->count && mr_picture_span_end(&set->spans[set->count - 1]) > position;
}

/* Whether the embeddings for the tokens `from` to `to` - 1 are ready. */
bool mr_job_pictures_are_ready(const mr_job_pictures *set, uint32_t from, uint32_t to);
/* If not: encodes for a fraction of a second, which is smaller if it is `hurried`. It never waits for the
 * thread that decodes the file. */
moraine_status mr_job_pictures_prepare(mr_job_pictures *set, moraine_engine *engine, uint32_t from,
                                       uint32_t to, bool hurried, moraine_error *error);
/* Whether there is nothing to do until that thread has finished. */
bool mr_job_pictures_is_decoding(const mr_job_pictures *set);
/* Frees the pixels and embeddings of the pictures that end by `position`. */
void mr_job_pictures_drop(mr_job_pictures *set, uint32_t position);

/* Whether a job with few pictures left, from `position` on, goes before the oldest job that has any. That one
 * then gives up its decoding, but only once for each picture, so it cannot starve. */
bool mr_job_pictures_overtake(mr_job_pictures *set, uint32_t position, mr_job_pictures *oldest,
                              uint32_t its_position);

#endif
