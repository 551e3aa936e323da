#include "engine/tokenize.h"

#include "engine/engine.h"

moraine_status mr_tokenize_within(const moraine_model *model, mr_text text, bool special, size_t most,
                                  moraine_tokens *tokens, moraine_error *error) {
    return mr_tokenizer_encode_within(model->tokenizer, text.data, text.length, special, most, tokens, error);
}
