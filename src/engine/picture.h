/* What is behind moraine_picture, and what a model needs to open one. */
#ifndef MR_ENGINE_PICTURE_H
#define MR_ENGINE_PICTURE_H

#include "picture/picture.h"

#include <stdatomic.h>

enum { MR_PICTURE_KEY_WORDS = 8 };

/* It keeps the file, not the pixels: those are needed only if no remembered conversation has it. */
struct moraine_picture {
    atomic_uint holders;
    const moraine_model *model;
    moraine_picture_info info;
    uint32_t key[MR_PICTURE_KEY_WORDS]; /* of the file, its grid and the encoder */
    mr_picture_file file;
    uint8_t bytes[];
};

typedef struct mr_viewer mr_viewer;

void mr_viewer_free(mr_viewer *viewer);

/* Until moraine_picture_free. */
moraine_picture *mr_picture_hold(const moraine_picture *picture);
/* Finds the picture's first token in `tokens`, from `*at` on. */
bool mr_picture_find(const moraine_picture *picture, const moraine_token *tokens, uint32_t count,
                     uint32_t *at);
/* Replaces its tokens by negative ids that spell its key, so that whatever compares tokens compares pictures
 * too. Conversations on disk have these ids. */
void mr_picture_stamp(const moraine_picture *picture, moraine_token *tokens);

#endif
