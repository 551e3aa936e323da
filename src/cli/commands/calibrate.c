/* The engine tunes itself on whatever it runs, so a calibration is only a varied conversation. */
#include "base/numbers.h"
#include "cli/commands/doctor.h"
#include "cli/io/console.h"
#include "cli/io/signals.h"
#include "cli/session/session.h"

enum { ANSWER_TOKENS = 384, LONGEST_PROMPT = 4096 };

/* Experts and drafts differ by subject and language. The first comes again at the end. */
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
    uint32_t answer_tokens;
    moraine_tokens prompt;
    moraine_tokens written; /* all answers so far */
    bool closing, unsaved;
} calibrator;

static bool on_token(void *user, moraine_token token) {
    return moraine_tokens_append(&((calibrator *)user)->written, &token, 1, NULL) == MORAINE_OK &&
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

/* The question follows up to `quoted` tokens of the earlier answers. */
static moraine_status ask(calibrator *c, const char *question, size_t quoted, mr_calibration *sum,
                          double *rate, moraine_error *error) {
    c->prompt.count = 0;
    MR_TRY(add_text(c, "<|im_start|>user\n", error));
    MR_TRY(moraine_tokens_append(&c->prompt, c->written.ids, MR_MIN(quoted, c->written.count), error));
    MR_TRY(add_text(c, question, error));
    MR_TRY(add_text(c, "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n", error));
    moraine_sampling sampling = MORAINE_SAMPLING_INIT;
    moraine_sampling_recommend(c->model, false, &sampling);
    const moraine_request request = {.size = sizeof request,
                                     .prompt = c->prompt.ids,
                                     .prompt_count = c->prompt.count,
                                     .sampling = &sampling,
                                     .max_new = c->answer_tokens,
                                     .user = c,
                                     .on_token = on_token};
    const moraine_result *result = NULL;
    MR_TRY(moraine_generate(c->engine, &request, &result, error));
    if (result->finish == MORAINE_FINISH_CANCELLED)
        return mr_interrupted() ? MORAINE_CANCELLED : mr_fail_memory(error, "the answers");
    sum->tokens += result->generated_tokens;
    sum->drafts += result->drafts;
    sum->drafts_accepted += result->drafts_accepted;
    sum->seconds += result->prompt_seconds + result->generate_seconds;
    *rate = (double)result->generated_tokens / result->generate_seconds;
    return MORAINE_OK;
}

/* Prompts are shared between the CPU and the GPU by their own timings: short ones and long ones differ. An
 * answer that copies its prompt tries the drafts that come from the context. */
static moraine_status converse(calibrator *c, mr_calibration *sum, moraine_error *error) {
    const size_t longest = MR_MIN(LONGEST_PROMPT, moraine_engine_plan(c->engine)->max_context / 2);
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
                    .answer_tokens =
                        settings->max_new.given ? (uint32_t)settings->max_new.value : ANSWER_TOKENS};
    moraine_options options = mr_session_options(settings);
    if (!options.state_directory)
        return mr_fail(error, MORAINE_ERROR_IO,
                       "there is no folder to save a calibration in: set MORAINE_HOME");
    options.cache_directory = NULL; /* these are not the user's conversations */
    options.user = &c;
    options.notice = on_notice;

    mr_session session;
    moraine_status status = mr_session_open(&session, model, &options, error);
    c.engine = session.engine;
    if (status == MORAINE_OK)
        status = converse(&c, result, error);
    c.closing = true;
    mr_session_close(&session);
    moraine_tokens_free(&c.prompt);
    moraine_tokens_free(&c.written);
    if (status == MORAINE_OK && c.unsaved)
        return mr_fail(error, MORAINE_ERROR_IO, "the calibration is not saved: make %.800s writable",
                       options.state_directory);
    return status;
}
