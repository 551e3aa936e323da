/* The pictures of a job's prompt. Each is decoded and encoded just before a pass needs it, a little in each
 * step, and its vectors go once they are read. */
#ifndef MR_ENGINE_GALLERY_H
#define MR_ENGINE_GALLERY_H

#include "model/inputs.h"

enum { MR_GALLERY_ROWS = 8192 }; /* the most in a pass, while pictures are left */

/* All zeros has none. */
typedef struct mr_gallery {
    uint32_t count;
    mr_inset *insets;
    moraine_picture **pictures;
    struct mr_easel *easel; /* the picture that is being worked on, or NULL */
    uint32_t encoded;
    bool overtaking, overtaken; /* the second since it last encoded a picture */
} mr_gallery;

/* The most that the pictures of an engine's jobs take at a time, if one job at a time has vectors. */
typedef struct mr_gallery_needs {
    uint64_t vram, ram;
} mr_gallery_needs;

/* Zeros for a model without an encoder, and for all sections but the first. Goes by the plan's
 * `vision_on_gpu`, `prefill`, `max_context` and `threads`. */
mr_gallery_needs mr_gallery_measure(const mr_model *model, const moraine_plan *plan);

/* Holds the request's pictures, and stamps their places in `tokens`, a copy of its prompt. Free the gallery
 * after a failure too. */
moraine_status mr_gallery_open(mr_gallery *gallery, const moraine_model *model,
                               const moraine_request *request, moraine_token *tokens, moraine_error *error);
void mr_gallery_free(mr_gallery *gallery);

/* Whether any token from `position` on is a picture's. */
static inline bool mr_gallery_reaches(const mr_gallery *gallery, uint32_t position) {
    return gallery->count && mr_inset_end(&gallery->insets[gallery->count - 1]) > position;
}

/* Whether a pass over the tokens `from` to `to` - 1 has its vectors. */
bool mr_gallery_is_ready(const mr_gallery *gallery, uint32_t from, uint32_t to);
/* If not: works towards that, for a fraction of a second, which is smaller if it is `hurried`. It never waits
 * for the thread that decodes. */
moraine_status mr_gallery_prepare(mr_gallery *gallery, moraine_engine *engine, uint32_t from, uint32_t to,
                                  bool hurried, moraine_error *error);
/* Whether there is nothing to do until that thread has finished. */
bool mr_gallery_is_decoding(const mr_gallery *gallery);
/* Gives up what it has made of the pictures that end by `position`. */
void mr_gallery_drop(mr_gallery *gallery, uint32_t position);

/* Whether a job with few pictures left, from `position` on, goes before the oldest job that has any. That one
 * then gives up its decoding, but only once for each picture, so it always gets on. */
bool mr_gallery_overtakes(mr_gallery *gallery, uint32_t position, mr_gallery *oldest, uint32_t its_position);

#endif
