/* What is behind moraine_model. */
#ifndef MR_ENGINE_MODEL_H
#define MR_ENGINE_MODEL_H

#include "format/tokenizer.h"
#include "model/model.h"

struct moraine_model {
    mr_model *files;
    mr_tokenizer *tokenizer;
    char *name, *chat_template;
    moraine_model_info info;
    moraine_sampling recommended[2]; /* without and with thinking; copied, since the file may change */
    struct mr_vision_state *vision;  /* NULL without a vision encoder */
};

#endif
