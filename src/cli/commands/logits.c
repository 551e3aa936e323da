/* moraine logits: the model's raw output for given token ids. */
#include "cli/commands/logits.h"

#include "base/numbers.h"
#include "base/os.h"
#include "cli/commands/handler.h"
#include "cli/io/files.h"
#include "cli/session/session.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "logits are written as they lie in memory");

/* `text` must be zero-terminated. */
static moraine_status parse_ids(mr_text text, const char *name, uint32_t vocabulary, moraine_tokens *tokens,
                                moraine_error *error) {
    static const char spaces[] = " \t\r\n", separators[] = " \t\r\n,";
    const char *at = text.data + strspn(text.data, spaces), *end = text.data + text.length;
    if (*at == '[') {
        at++;
        while (end > at && memchr(spaces, end[-1], sizeof spaces - 1))
            end--;
        if (*--end != ']')
            return mr_fail(error, MORAINE_ERROR_FORMAT, "%s opens an array, but does not end with ']'", name);
    }
    while ((at += strspn(at, separators)) < end) {
        const char *word = at;
        uint64_t id;
        if (!mr_parse_digits(&at, vocabulary - 1, &id) || (at < end && !strspn(at, separators)))
            return mr_fail(error, MORAINE_ERROR_FORMAT, "%s: item %zu is '%.*s', not a token id from 0 to %u",
                           name, tokens->count + 1, (int)MR_MIN(strcspn(word, " \t\r\n,]"), 24), word,
                           vocabulary - 1);
        MR_TRY(moraine_tokens_append(tokens, &(moraine_token){(moraine_token)id}, 1, error));
    }
    return tokens->count ? MORAINE_OK : mr_fail(error, MORAINE_ERROR_FORMAT, "%s holds no token ids", name);
}

moraine_status mr_logits_read_ids(const char *path, uint32_t vocabulary, moraine_tokens *tokens,
                                  moraine_error *error) {
    mr_buffer contents = {0};
    moraine_status status = mr_input_read(path, &contents, error);
    if (status == MORAINE_OK)
        status = parse_ids(mr_buffer_text(&contents), mr_input_name(path), vocabulary, tokens, error);
    mr_buffer_free(&contents);
    return status;
}

typedef struct sink {
    mr_output output;
    size_t row_bytes;
    double started;
    bool failed;
} sink;

static void on_logits(void *user, size_t position, const float *logits) {
    sink *s = user;
    (void)position;
    s->failed = !mr_output_write(&s->output, logits, s->row_bytes);
}

static bool on_progress(void *user, size_t done, size_t total) {
    const sink *s = user;
    return mr_session_show_prefill("computing logits", s->started, done, total) && !s->failed;
}

static moraine_status compute(const moraine_model *model, const mr_settings *settings,
                              const moraine_tokens *tokens, moraine_error *error) {
    moraine_options options = mr_session_options(settings);
    MR_TRY(mr_session_check_context(model, &options, mr_input_name(settings->tokens_file), tokens->count,
                                    error));
    options.no_cache = true;
    options.cache_directory = NULL;
    if (!options.max_context)
        options.max_context = (uint32_t)tokens->count;

    sink s = {.row_bytes = moraine_model_describe(model)->vocabulary * sizeof(float)};
    moraine_feed feed = MORAINE_FEED_INIT;
    feed.tokens = tokens->ids;
    feed.count = tokens->count;
    feed.rows = (uint32_t)MR_MIN(settings->rows.value, tokens->count);
    feed.all_logits = !settings->last;
    feed.user = &s;
    feed.on_logits = on_logits;
    feed.progress = on_progress;

    MR_TRY(mr_output_open(&s.output, settings->out, error));
    mr_session session;
    moraine_status status = mr_session_open(&session, model, &options, error);
    if (status == MORAINE_OK) {
        status = moraine_sequence_new(session.engine, &session.sequence, error);
        s.started = mr_seconds();
        if (status == MORAINE_OK)
            status = moraine_sequence_feed(session.sequence, &feed, error);
        mr_session_close(&session);
    }
    return mr_output_close(&s.output, status, error);
}

static moraine_status run(const moraine_model *model, const mr_settings *settings, moraine_error *error) {
    moraine_tokens tokens = {0};
    moraine_status status =
        mr_logits_read_ids(settings->tokens_file, moraine_model_describe(model)->vocabulary, &tokens, error);
    if (status == MORAINE_OK)
        status = compute(model, settings, &tokens, error);
    moraine_tokens_free(&tokens);
    return status;
}

static moraine_status check(const mr_settings *settings, moraine_error *error) {
    if (!settings->tokens_file || !settings->out)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "logits needs --tokens-file and --out");
    return MORAINE_OK;
}

const mr_handler mr_logits_handler = {.check = check, .run = run};
