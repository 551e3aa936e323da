/* moraine perplexity: exp(mean(-log p(next token))) over independent windows of a text. With --baseline, also
 * the mean KL(baseline || this run) and the agreement of the top token, against another run's logits. */
#include "base/numbers.h"
#include "base/os.h"
#include "cli/commands/handler.h"
#include "cli/commands/logits.h"
#include "cli/io/console.h"
#include "cli/io/files.h"
#include "cli/session/session.h"
#include "json/json.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum { DEFAULT_WINDOW = 2048 };

typedef struct scoring {
    const moraine_tokens *tokens;
    size_t vocabulary, window;
    size_t first, end; /* of the window in progress */
    double started;

    mr_output *output; /* NULL without --out */
    mr_file baseline;  /* these two are zeros without --baseline */
    float *baseline_row;
    moraine_error failure;

    size_t scored, same_top;
    double loss, squared_loss, baseline_loss, kl_divergence;
} scoring;

typedef struct distribution {
    size_t top;
    double log_sum_exp; /* log softmax(logits)[i] = logits[i] - log_sum_exp */
} distribution;

static distribution distribution_of(const float *logits, size_t count) {
    size_t top = 0;
    for (size_t i = 1; i < count; i++)
        top = logits[i] > logits[top] ? i : top;
    double total = 0;
    for (size_t i = 0; i < count; i++)
        total += exp((double)logits[i] - logits[top]);
    return (distribution){top, logits[top] + log(total)};
}

static void compare(scoring *s, size_t index, const float *logits, distribution own) {
    const size_t bytes = s->vocabulary * sizeof(float);
    const float *row = s->baseline_row;
    if (mr_file_read(&s->baseline, s->baseline.data + index * bytes, bytes, s->baseline_row, &s->failure) !=
        MORAINE_OK)
        return;
    const distribution baseline = distribution_of(row, s->vocabulary);
    for (size_t i = 0; i < s->vocabulary; i++)
        s->kl_divergence += exp(row[i] - baseline.log_sum_exp) *
                            ((row[i] - baseline.log_sum_exp) - (logits[i] - own.log_sum_exp));
    s->baseline_loss += baseline.log_sum_exp - row[s->tokens->ids[index + 1]];
    s->same_top += baseline.top == own.top;
}

static void on_logits(void *user, size_t position, const float *logits) {
    scoring *s = user;
    const size_t index = s->first + position;
    if (s->output && !mr_output_write(s->output, logits, s->vocabulary * sizeof *logits))
        s->failure.status = MORAINE_ERROR_IO; /* closing it says why */
    if (index + 1 == s->end)
        return;
    const distribution own = distribution_of(logits, s->vocabulary);
    const double loss = own.log_sum_exp - logits[s->tokens->ids[index + 1]];
    s->scored++;
    s->loss += loss;
    s->squared_loss += loss * loss;
    if (s->baseline_row)
        compare(s, index, logits, own);
}

static bool on_progress(void *user, size_t done, size_t total) {
    (void)total;
    const scoring *s = user;
    return mr_session_show_prefill("scoring", s->started, s->first + done, s->tokens->count) &&
           s->failure.status == MORAINE_OK;
}

static moraine_status score_windows(scoring *s, mr_session *session, uint32_t rows, moraine_error *error) {
    MR_TRY(moraine_sequence_new(session->engine, &session->sequence, error));
    moraine_feed feed = MORAINE_FEED_INIT;
    feed.all_logits = true;
    feed.user = s;
    feed.on_logits = on_logits;
    feed.progress = on_progress;
    s->started = mr_seconds();
    for (s->first = 0; s->first < s->tokens->count; s->first = s->end) {
        s->end = MR_MIN(s->first + s->window, s->tokens->count);
        feed.tokens = s->tokens->ids + s->first;
        feed.count = s->end - s->first;
        feed.rows = (uint32_t)MR_MIN(rows, feed.count);
        moraine_sequence_clear(session->sequence);
        const moraine_status status = moraine_sequence_feed(session->sequence, &feed, error);
        if (s->failure.status != MORAINE_OK)
            return mr_fail(error, s->failure.status, "%s", s->failure.message);
        MR_TRY(status);
    }
    return MORAINE_OK;
}

static moraine_status score(scoring *s, const moraine_model *model, const mr_settings *settings,
                            moraine_error *error) {
    moraine_options options = mr_session_options(settings);
    MR_TRY(mr_session_check_context(model, &options, "--window", s->window, error));
    options.no_cache = true;
    options.cache_directory = NULL;
    options.max_context = (uint32_t)s->window;
    mr_session session;
    MR_TRY(mr_session_open(&session, model, &options, error));
    const moraine_status status = score_windows(s, &session, (uint32_t)settings->rows.value, error);
    mr_session_close(&session);
    return status;
}

static moraine_status open_baseline(scoring *s, const char *path, moraine_error *error) {
    const uint64_t bytes = (uint64_t)s->tokens->count * s->vocabulary * sizeof(float);
    MR_TRY(mr_file_open(&s->baseline, path, error));
    if (s->baseline.size != bytes)
        return mr_fail(error, MORAINE_ERROR_FORMAT,
                       "%s has %" PRIu64 " bytes, and the logits of these %zu tokens take %" PRIu64
                       ": write it with --out, from the same text",
                       path, s->baseline.size, s->tokens->count, bytes);
    s->baseline_row = malloc(s->vocabulary * sizeof(float));
    return s->baseline_row ? MORAINE_OK : mr_fail_memory(error, "a row of logits");
}

static moraine_status print(const scoring *s, bool json, moraine_error *error) {
    const double count = (double)s->scored, mean = s->loss / count, perplexity = exp(mean);
    const double standard_error = perplexity * sqrt(fmax(s->squared_loss / count - mean * mean, 0) / count);
    const double baseline = exp(s->baseline_loss / count), kl_divergence = s->kl_divergence / count,
                 same_top = (double)s->same_top / count;
    if (!json) {
        printf("Perplexity %.4f +/- %.4f over %zu tokens, in windows of %zu\n", perplexity, standard_error,
               s->scored, s->window);
        if (s->baseline_row)
            printf("Baseline %.4f; KL divergence from it %.3g; same top token %.2f%%\n", baseline,
                   kl_divergence, 100 * same_top);
        return MORAINE_OK;
    }
    mr_buffer report = {0};
    MR_PUT(&report, "{'perplexity': ?, 'standard_error': ?, 'tokens': ?", perplexity, standard_error,
           s->scored);
    MR_PUT(&report, ", 'window': ?", s->window);
    if (s->baseline_row) {
        MR_PUT(&report, ", 'baseline_perplexity': ?, 'kl_divergence': ?, 'same_top': ?", baseline,
               kl_divergence, same_top);
    }
    mr_put(&report, "}");
    return mr_console_print_json(&report, error);
}

static moraine_status measure(scoring *s, const moraine_model *model, const mr_settings *settings,
                              moraine_error *error) {
    if (s->tokens->count < 2)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "perplexity needs a text of at least two tokens");
    s->window = MR_MIN(settings->window.given ? settings->window.value : DEFAULT_WINDOW, s->tokens->count);
    if (settings->baseline)
        MR_TRY(open_baseline(s, settings->baseline, error));
    if (s->output)
        MR_TRY(mr_output_open(s->output, settings->out, error));
    const moraine_status status = score(s, model, settings, error);
    MR_TRY(s->output ? mr_output_close(s->output, status, error) : status);
    return print(s, settings->json, error);
}

static moraine_status read_tokens(const moraine_model *model, const mr_settings *settings,
                                  moraine_tokens *tokens, moraine_error *error) {
    if (settings->tokens_file) {
        MR_TRY(mr_logits_read_ids(settings->tokens_file, moraine_model_describe(model)->vocabulary, tokens,
                                  error));
        return mr_input_refuse_piped("--tokens-file", error);
    }
    mr_buffer text = {0};
    moraine_status status = mr_session_read_prompt(settings, &text, error);
    if (status == MORAINE_OK)
        status = moraine_tokenize(model, mr_buffer_text(&text).data, text.length, settings->special, tokens,
                                  error);
    mr_buffer_free(&text);
    return status;
}

static moraine_status run(const moraine_model *model, const mr_settings *settings, moraine_error *error) {
    moraine_tokens tokens = {0};
    mr_output output;
    scoring s = {.tokens = &tokens,
                 .vocabulary = moraine_model_describe(model)->vocabulary,
                 .output = settings->out ? &output : NULL};
    moraine_status status = read_tokens(model, settings, &tokens, error);
    if (status == MORAINE_OK)
        status = measure(&s, model, settings, error);
    free(s.baseline_row);
    mr_file_close(&s.baseline);
    moraine_tokens_free(&tokens);
    return status;
}

static moraine_status check(const mr_settings *settings, moraine_error *error) {
    if (!!settings->prompt + !!settings->prompt_file + !!settings->tokens_file > 1)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "give only one of --prompt, --prompt-file and --tokens-file");
    if (settings->out && !strcmp(settings->out, "-"))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "perplexity prints its result, so --out must name a file");
    return MORAINE_OK;
}

const mr_handler mr_perplexity_handler = {.check = check, .run = run};
