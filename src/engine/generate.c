/* Answering a prompt: read what is new in it, then choose and read one token after another. */
#include "engine/handles.h"
#include "engine/sized.h"

#include <string.h>

typedef struct generation {
    moraine_sequence *sequence;
    moraine_request request;
    moraine_sampling sampling;
    moraine_error *error;
    moraine_token token;   /* the latest choice, which the sequence has not read, */
    moraine_status choice; /* and whether there was one to make */
} generation;

/* Sampling inside the callback saves a copy of the logits. */
static void choose_token(void *user, size_t position, const float *logits) {
    generation *g = user;
    mr_history history = {
        .tokens = g->sequence->tokens, .count = position + 1, .prompt_count = g->request.prompt_count};
    g->choice =
        mr_sampler_choose(g->sequence->engine->sampler, &g->sampling, logits, &history, &g->token, g->error);
}

static bool report_progress(void *user, size_t done, size_t total) {
    const generation *g = user;
    return !g->request.progress || g->request.progress(g->request.user, done, total);
}

/* Reads tokens and chooses the next. */
static moraine_status advance(generation *g, const moraine_token *tokens, size_t count, bool is_prompt) {
    moraine_feed feed = MORAINE_FEED_INIT;
    feed.tokens = tokens;
    feed.count = count;
    feed.user = g;
    feed.on_logits = choose_token;
    feed.progress = is_prompt ? report_progress : NULL;
    MR_TRY(moraine_sequence_feed(g->sequence, &feed, g->error));
    if (g->choice != MORAINE_OK) /* what spoilt the logits is in the state too */
        moraine_sequence_clear(g->sequence);
    return g->choice;
}

/* Recurrent state cannot be wound back, and the first choice needs the logits of a new token. */
static bool extends(const moraine_sequence *sequence, const moraine_request *request) {
    return sequence->count < request->prompt_count &&
           memcmp(sequence->tokens, request->prompt, sequence->count * sizeof *request->prompt) == 0;
}

static moraine_status read_prompt(generation *g, moraine_result *result) {
    const moraine_request *request = &g->request;
    if (!extends(g->sequence, request))
        moraine_sequence_clear(g->sequence);
    size_t reused = g->sequence->count;
    result->reused_tokens = reused;
    return advance(g, request->prompt + reused, request->prompt_count - reused, true);
}

/* Hands over the latest choice. Returns whether the answer ends with it, and if so records why. */
static bool emit(const generation *g, moraine_result *result) {
    const moraine_request *request = &g->request;
    const moraine_engine *engine = g->sequence->engine;
    result->generated_tokens++;
    bool wants_more = !request->on_token || request->on_token(request->user, g->token);
    if (mr_tokenizer_is_stop(engine->model->tokenizer, g->token))
        result->finish = MORAINE_FINISH_STOP;
    else if (!wants_more)
        result->finish = MORAINE_FINISH_CANCELLED;
    else if (result->generated_tokens == request->max_new)
        result->finish = MORAINE_FINISH_LENGTH;
    else if (g->sequence->count == engine->plan.max_context)
        result->finish = MORAINE_FINISH_CONTEXT;
    else
        return false;
    return true;
}

static moraine_status accept_request(generation *g, const moraine_request *request) {
    MR_TRY(mr_sized_read(&g->request, request, "moraine_request", g->error));
    MR_TRY(mr_sized_read(&g->sampling, g->request.sampling, "moraine_sampling", g->error));
    MR_TRY(mr_sampling_check(&g->sampling, g->error));
    if (g->request.prompt_count == 0)
        return mr_fail(g->error, MORAINE_ERROR_ARGUMENT, "the prompt is empty: give at least one token");
    return mr_tokens_check(g->sequence->engine, 0, g->request.prompt, g->request.prompt_count, g->error);
}

moraine_status moraine_generate(moraine_sequence *sequence, const moraine_request *request,
                                const moraine_result **result, moraine_error *error) {
    generation g = {.sequence = sequence,
                    .request = MORAINE_REQUEST_INIT,
                    .sampling = MORAINE_SAMPLING_INIT,
                    .error = error};
    MR_TRY(accept_request(&g, request));
    moraine_result *outcome = &sequence->result;
    *outcome = (moraine_result){.prompt_tokens = g.request.prompt_count};
    if (result)
        *result = outcome;

    double start = mr_seconds();
    moraine_status status = read_prompt(&g, outcome);
    double prompt_read = mr_seconds();
    while (status == MORAINE_OK && !emit(&g, outcome))
        status = advance(&g, &g.token, 1, false);
    outcome->prompt_seconds = prompt_read - start;
    outcome->generate_seconds = mr_seconds() - prompt_read;

    if (status != MORAINE_CANCELLED)
        return status;
    outcome->finish = MORAINE_FINISH_CANCELLED;
    return MORAINE_OK;
}
