/* What is behind moraine_picture, and what a model needs to open one. */
#ifndef MR_ENGINE_PICTURE_H
#define MR_ENGINE_PICTURE_H

#include "picture/picture.h"
#include "plan/pictures.h"

#include <stdatomic.h>

enum { MR_PICTURE_KEY_WORDS = 8 };

/* It keeps the file, not the pixels: those are needed only if the prefix cache lacks the picture. */
struct moraine_picture {
    atomic_uint refs;
    const moraine_model *model;
    moraine_picture_info info;
    uint32_t key[MR_PICTURE_KEY_WORDS]; /* of the file, its grid and the encoder */
    mr_picture_file file;
    uint8_t bytes[];
};

typedef struct mr_vision_state mr_vision_state;

/* Waits for the threads of cancelled decode tasks to end. */
void mr_vision_state_free(mr_vision_state *state);

/* Takes a reference, which moraine_picture_free gives up. */
moraine_picture *mr_picture_hold(const moraine_picture *picture);
/* Finds the picture's first token in `tokens`, from `*at` on. */
bool mr_picture_find(const moraine_picture *picture, const moraine_token *tokens, uint32_t count,
                     uint32_t *at);
/* Replaces its tokens by negative ids that spell its key, so that the prefix cache compares pictures by
 * comparing tokens. Its files have these ids. */
void mr_picture_stamp(const moraine_picture *picture, moraine_token *tokens);

/* A picture that is decoded and resized on a thread of its own. No call waits for that. */
typedef struct mr_decode_task mr_decode_task;

moraine_status mr_decode_task_start(const moraine_picture *picture, mr_decode_task **task,
                                    moraine_error *error);
bool mr_decode_task_is_done(const mr_decode_task *task);
/* Once it is done. They last until mr_decode_task_free. */
moraine_status mr_decode_task_pixels(const mr_decode_task *task, const uint8_t **rgb, moraine_error *error);
/* Cancels it, unless it is done. */
void mr_decode_task_free(mr_decode_task *task);

#endif
