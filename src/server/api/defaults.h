/* The served model, and the settings that hold where a request gives none. */
#ifndef MR_SERVER_API_DEFAULTS_H
#define MR_SERVER_API_DEFAULTS_H

#include "chat/chat.h"

/* Sampling settings that override the model's recommended ones. NAN leaves one as it is. */
typedef struct mr_sampling_overrides {
    double temperature, top_k, top_p, min_p, presence_penalty, frequency_penalty, repetition_penalty;
} mr_sampling_overrides;

typedef struct mr_api_defaults {
    const moraine_model *model;
    const char *model_name;
    bool thinking;
    mr_effort effort;                      /* when it thinks */
    uint32_t think_budget;                 /* in tokens; 0 for none */
    bool keep_reasoning, forget_reasoning; /* as in mr_chat */
    mr_sampling_overrides sampling;
    uint32_t max_new; /* also the cap on what a request asks for; 0 for no limit */
} mr_api_defaults;

#endif
