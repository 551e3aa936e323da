/* moraine doctor --calibrate. The engine tunes itself on whatever it runs (expert profile, CPU/GPU split,
 * speculative decoding statistics), so calibrating only means running a varied set of prompts. */
#include "base/numbers.h"
#include "cli/commands/doctor.h"
#include "cli/io/console.h"
#include "cli/io/signals.h"
#include "cli/session/session.h"

enum { DEFAULT_MAX_NEW = 384, MAX_PROMPT_TOKENS = 4096 };

/* Expert routing and draft acceptance vary with subject and language. The first prompt is repeated at the
 * end, to compare the decode rate before and after. */
static const char *const QUESTIONS[] = {
    "Explain how a glacier shapes a valley, for a curious reader.",
    "Write a Python module with an LRU cache that expires its entries, and tests for it.",
    "A train covers 240 km. At 20 km/h more it would arrive an hour sooner. Find its speed, step by step.",
    "请写一个关于灯塔看守人的短篇故事。",
    "Write a JSON array of twelve fictional books, each with a title, an author, a year and three tags.",
    "Write a C function that parses an IPv6 address, and explain each case that it has to handle.",
    "Erkläre den Unterschied zwischen Inflation und Deflation, mit Beispielen.",
};

typedef struct calibrator {
    const moraine_model *model;
    moraine_engine *engine;
    uint32_t max_new;
    moraine_tokens prompt;
    moraine_tokens generated; /* all output so far */
    bool closing, unsaved;
} calibrator;

static bool on_token(void *user, moraine_token token) {
    return moraine_tokens_append(&((calibrator *)user)->generated, &token, 1, NULL) == MORAINE_OK &&
           !mr_interrupted();
}

static void on_notice(void *user, const char *message) {
    calibrator *c = user;
    c->unsaved |= c->closing;
    mr_console_note("moraine: %s", message);
}

static moraine_status add_text(calibrator *c, const char *text, moraine_error *error) {
    return moraine_tokenize(c->model, text, strlen(text), true, &c->prompt, error);
}

/* Generates one response. The prompt is up to `quoted` tokens of earlier output, then `question`. */
static moraine_status ask(calibrator *c, const char *question, size_t quoted, mr_calibration *sum,
                          double *rate, moraine_error *error) {
    c->prompt.count = 0;
    MR_TRY(add_text(c, "<|im_start|>user\n", error));
    MR_TRY(moraine_tokens_append(&c->prompt, c->generated.ids, MR_MIN(quoted, c->generated.count), error));
    MR_TRY(add_text(c, question, error));
    MR_TRY(add_text(c, "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n", error));
    moraine_sampling sampling = MORAINE_SAMPLING_INIT;
    moraine_sampling_recommend(c->model, false, &sampling);
    const moraine_request request = {.size = sizeof request,
                                     .prompt = c->prompt.ids,
                                     .prompt_count = c->prompt.count,
                                     .sampling = &sampling,
                                     .max_new = c->max_new,
                                     .user = c,
                                     .on_token = on_token};
    const moraine_result *result = NULL;
    MR_TRY(moraine_generate(c->engine, &request, &result, error));
    if (result->finish == MORAINE_FINISH_CANCELLED)
        return mr_interrupted() ? MORAINE_CANCELLED : mr_fail_memory(error, "the generated tokens");
    sum->tokens += result->generated_tokens;
    sum->drafts += result->drafts;
    sum->drafts_accepted += result->drafts_accepted;
    sum->seconds += result->prompt_seconds + result->generate_seconds;
    *rate = (double)result->generated_tokens / result->generate_seconds;
    return MORAINE_OK;
}

/* The CPU/GPU split of prefill is tuned from its own timings, which depend on the prompt length, so one short
 * and one long prompt follow the questions. They ask for a copy of their text, which exercises prompt
 * lookup. */
static moraine_status run_prompts(calibrator *c, mr_calibration *sum, moraine_error *error) {
    const size_t longest = MR_MIN(MAX_PROMPT_TOKENS, moraine_engine_plan(c->engine)->max_context / 2);
    const size_t count = MR_COUNT(QUESTIONS), steps = count + 3;
    for (size_t step = 0; step < steps; step++) {
        mr_progress_show("calibrating", step, steps);
        const size_t quoted = step == count ? longest / 16 : step == count + 1 ? longest : 0;
        const char *question = quoted ? "\n\nRepeat the text above, and correct its mistakes."
                                      : QUESTIONS[step < count ? step : 0];
        MR_TRY(ask(c, question, quoted, sum, step ? &sum->last_rate : &sum->first_rate, error));
    }
    return MORAINE_OK;
}

moraine_status mr_calibrate(const moraine_model *model, const mr_settings *settings, mr_calibration *result,
                            moraine_error *error) {
    *result = (mr_calibration){0};
    calibrator c = {.model = model,
                    .max_new = settings->max_new.given ? (uint32_t)settings->max_new.value : DEFAULT_MAX_NEW};
    moraine_options options = mr_session_options(settings);
    if (!options.state_directory)
        return mr_fail(error, MORAINE_ERROR_IO,
                       "there is no folder to save a calibration in: set MORAINE_HOME");
    options.cache_directory = NULL; /* keep these prompts out of the user's prefix cache */
    options.user = &c;
    options.notice = on_notice;

    mr_session session;
    moraine_status status = mr_session_open(&session, model, &options, error);
    c.engine = session.engine;
    if (status == MORAINE_OK)
        status = run_prompts(&c, result, error);
    c.closing = true;
    mr_session_close(&session);
    moraine_tokens_free(&c.prompt);
    moraine_tokens_free(&c.generated);
    if (status == MORAINE_OK && c.unsaved)
        return mr_fail(error, MORAINE_ERROR_IO, "the calibration is not saved: make %.800s writable",
                       options.state_directory);
    return status;
}
