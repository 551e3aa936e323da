#include "cli/workload.h"

#include "base/hash.h"
#include "base/os.h"
#include "cli/console.h"
#include "cli/signals.h"

#include <stdlib.h>

static bool take(const char **text, const char *word) {
    size_t length = strlen(word);
    bool present = !strncmp(*text, word, length);
    *text += present ? length : 0;
    return present;
}

bool mr_workload_parse_count(const char **text, uint32_t *count) {
    uint64_t value;
    if (!mr_parse_digits(text, INT32_MAX, &value))
        return false;
    if (take(text, "k") || take(text, "K"))
        value *= 1024;
    *count = (uint32_t)value;
    return value <= INT32_MAX;
}

bool mr_workload_parse(const char **text, mr_workload *workload) {
    const char *start = *text;
    *workload = (mr_workload){.prompt = take(text, "pp"), .steps = 1, .rows = 1};
    if (!workload->prompt && !take(text, "tg"))
        return false;
    if (!mr_workload_parse_count(text, workload->prompt ? &workload->rows : &workload->steps))
        return false;
    if (!workload->prompt && take(text, "x") && !mr_workload_parse_count(text, &workload->rows))
        return false;
    if (take(text, "@") && !mr_workload_parse_count(text, &workload->depth))
        return false;
    snprintf(workload->name, sizeof workload->name, "%.*s", (int)(*text - start), start);
    return mr_workload_tokens(workload) > 0 && mr_workload_tokens(workload) <= INT32_MAX;
}

typedef struct observer {
    const mr_workload *workload;
    double started;
    uint64_t passes;
    size_t fed; /* by the steps before this one */
} observer;

/* Nobody reads them, but asking for the logits is what brings them to the host. */
static void on_logits(void *user, size_t position, const float *logits) {
    (void)user, (void)position, (void)logits;
}

static bool on_pass(void *user, size_t done, size_t total) {
    observer *o = user;
    (void)total;
    o->passes++;
    return mr_session_show_reading(o->workload->name, o->started, o->fed + done,
                                   mr_workload_tokens(o->workload));
}

moraine_status mr_workload_run(const mr_workload *workload, const mr_session *session, uint32_t vocabulary,
                               uint64_t seed, mr_run *run, moraine_error *error) {
    moraine_token *ids = calloc(workload->rows, sizeof *ids);
    if (!ids)
        return mr_fail_memory(error, "the benchmark's tokens");
    observer o = {.workload = workload, .started = mr_seconds()};
    moraine_feed feed = MORAINE_FEED_INIT;
    feed.tokens = ids;
    feed.count = workload->rows;
    feed.rows = workload->prompt ? 0 : workload->rows;
    feed.all_logits = !workload->prompt;
    feed.user = &o;
    feed.on_logits = on_logits;
    feed.progress = on_pass;

    /* A step's ids exist only once the step before has returned its logits, so the engine cannot look ahead.
     */
    moraine_status status = MORAINE_OK;
    for (uint32_t step = 0; step < workload->steps && status == MORAINE_OK; step++, o.fed += workload->rows) {
        for (uint32_t row = 0; row < workload->rows; row++)
            ids[row] = (moraine_token)(mr_random_at(seed, o.fed + row) % vocabulary);
        status = moraine_sequence_feed(session->sequence, &feed, error);
        if (status == MORAINE_OK && mr_interrupted())
            status = mr_fail(error, MORAINE_CANCELLED, "interrupted");
    }
    if (status == MORAINE_OK && workload->prompt)
        status = moraine_engine_settle(session->engine, error);
    *run = (mr_run){.seconds = mr_seconds() - o.started, .passes = o.passes};
    mr_progress_end();
    free(ids);
    return status;
}
