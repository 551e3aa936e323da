/* A model's vocabulary, arranged for finding the tokens that a constraint allows. Make one for each model: it
 * takes a fraction of a second. It never changes, so threads may share it. */
#ifndef MR_CHAT_LEXICON_H
#define MR_CHAT_LEXICON_H

#include "base/text.h"

typedef struct mr_lexicon mr_lexicon;

/* `model` must outlive it. */
moraine_status mr_lexicon_new(const moraine_model *model, mr_lexicon **lexicon, moraine_error *error);
void mr_lexicon_free(mr_lexicon *lexicon);

static inline mr_text mr_token_text(const moraine_model *model, moraine_token token) {
    mr_text text;
    text.data = moraine_token_text(model, token, &text.length);
    return text;
}

#endif
