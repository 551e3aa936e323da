/* Computes rates, time to first token (TTFT) and inter-token latency (ITL), and reports their medians. */
#include "cli/bench/remote/results.h"

#include "base/os_process.h"
#include "cli/io/console.h"

#include <math.h>
#include <stdlib.h>
#include <time.h>

#define SUITE "moraine-standard-1"
enum { REPORT_VERSION = 1 };

static const char about[] = "The stages follow Strata's standard-v1, but the prompts are Moraine's own:\n"
                            "these are not results of Strata's tool.";

static const char *const metric_names[MR_METRIC_COUNT] = {
    "prompt_tokens",     "cached_tokens",  "output_tokens",  "prompt_per_second",
    "decode_per_second", "first_token_ms", "inter_token_ms", "draft_acceptance",
};

static const char *const caveat_texts[MR_CAVEATS] = {
    [MR_CAVEAT_PLAIN] =
        "The server refused the standard's sampling and thinking settings, so they were left out.",
    [MR_CAVEAT_SIZES_GUESSED] =
        "The server counts no tokens, so the prompts' sizes are guessed from their bytes.",
    [MR_CAVEAT_CLIENT_CLOCK] = "The server sends no timings, so rates come from this side's clock.",
    [MR_CAVEAT_DELTAS_COUNTED] = "The server's streams have no usage, so each delta counts as one token.",
    [MR_CAVEAT_OFF_SIZE] =
        "A prompt's size was more than 2% off its target: the server may have cut it short.",
    [MR_CAVEAT_CACHED] = "The server took more than the prompts' shared opening from its cache.",
    [MR_CAVEAT_INCOMPLETE] = "Not every case was measured.",
};

/* ---- Measuring ---- */

static double known_or(double value, double otherwise) {
    return isnan(value) ? otherwise : value;
}

static double ratio(double part, double whole) {
    return part > 0 && whole > 0 ? part / whole : NAN;
}

void mr_remote_results_measure(mr_remote_results *results, mr_remote_result *result,
                               const mr_remote_call *calls, double expected_prompt_tokens) {
    double tokens = 0, ended = 0;
    for (const mr_remote_call *call = calls; call < calls + result->clients; call++) {
        const mr_remote_stream *s = call->stream;
        double prompt = known_or(s->prompt_tokens, round(expected_prompt_tokens)),
               output = known_or(s->output_tokens, s->deltas), ttft = s->first - call->sent,
               inter_token = ratio(s->last - s->first, output - 1);
        const double metrics[MR_METRIC_COUNT] = {
            [MR_METRIC_PROMPT_TOKENS] = prompt,
            [MR_METRIC_CACHED_TOKENS] = s->cached_tokens,
            [MR_METRIC_OUTPUT_TOKENS] = output,
            [MR_METRIC_PROMPT_RATE] =
                known_or(s->prompt_rate, ratio(prompt - known_or(s->cached_tokens, 0), ttft)),
            [MR_METRIC_DECODE_RATE] = known_or(s->decode_rate, 1 / inter_token),
            [MR_METRIC_FIRST_TOKEN_MS] = 1e3 * ttft,
            [MR_METRIC_INTER_TOKEN_MS] = 1e3 * inter_token,
            [MR_METRIC_DRAFT_ACCEPTANCE] = s->drafts > 0 ? s->drafts_accepted / s->drafts : NAN,
        };
        for (size_t metric = 0; metric < MR_METRIC_COUNT; metric++)
            result->metrics[metric][result->requests] = metrics[metric];
        result->requests++;
        mr_buffer_append(&result->gaps, mr_buffer_text(&s->gaps));
        results->caveats[MR_CAVEAT_CLIENT_CLOCK] |= isnan(s->prompt_rate) && isnan(s->decode_rate);
        results->caveats[MR_CAVEAT_DELTAS_COUNTED] |= isnan(s->output_tokens);
        tokens += output;
        ended = fmax(ended, call->ended);
    }
    result->total_rates[result->rounds++] = ratio(tokens, ended - calls->sent);
}

static int compare_unknown_last(const void *a, const void *b) {
    double x = known_or(*(const double *)a, INFINITY), y = known_or(*(const double *)b, INFINITY);
    return (x > y) - (x < y);
}

/* Sorts the values, and interpolates among those that are known. */
static double quantile(double *values, size_t count, double share) {
    if (count)
        qsort(values, count, sizeof *values, compare_unknown_last);
    while (count && isnan(values[count - 1]))
        count--;
    if (!count)
        return NAN;
    double position = share * (double)(count - 1), below = values[(size_t)position];
    return below + (values[(size_t)ceil(position)] - below) * (position - floor(position));
}

/* ---- Reporting ---- */

static void report_label(mr_buffer *report, const char *key, const mr_remote_label *label) {
    MR_PUT(report, ", ?: ?", key, label->text[0] ? label->text : NULL);
}

static void report_count(mr_buffer *report, const char *key, double count) {
    if (isnan(count))
        MR_PUT(report, ", ?: ?", key, count);
    else
        MR_PUT(report, ", ?: ?", key, (uint64_t)count);
}

static void print_label(FILE *table, const char *before, const mr_remote_label *label) {
    fputs(before, table);
    mr_console_write(table, mr_text_of(label->text[0] ? label->text : "unknown"));
}

static void print_target(FILE *table, const mr_remote_target *target) {
    print_label(table, "Model    ", &target->model);
    if (isnan(target->context))
        fputs(", with a context of unknown size", table);
    else
        fprintf(table, ", with a context of %.0f tokens", target->context);
    print_label(table, "\nServer   ", &target->version);
    if (target->gpu.text[0]) {
        print_label(table, "\nGPU      ", &target->gpu);
        fprintf(table, ", %s VRAM",
                isnan(target->vram) ? "unknown" : mr_format_size((uint64_t)target->vram).text);
        print_label(table, ", driver ", &target->driver);
        fputs(strcmp(target->hardware_source, "local") ? "\n" : " (the first in this machine)\n", table);
    } else {
        fprintf(table, "\nGPU      %s\n", target->hardware_source ? "none" : "unknown");
    }
}

void mr_remote_results_begin(mr_remote_results *results, const mr_remote_target *target) {
    results->caveats[MR_CAVEAT_PLAIN] = target->params.plain;
    results->caveats[MR_CAVEAT_SIZES_GUESSED] = target->sizes_guessed;
    char date[16];
    const struct tm today = mr_utc(time(NULL));
    strftime(date, sizeof date, "%F", &today);

    mr_buffer *report = &results->report;
    MR_PUT(report, "{'version': ?, 'suite': ?, 'about': ?", REPORT_VERSION, SUITE, about);
    MR_PUT(report, ", 'tool': ?, 'date': ?", "moraine " MORAINE_VERSION, date);
    report_label(report, "model", &target->model);
    report_label(report, "server", &target->version);
    report_count(report, "context", target->context);
    MR_PUT(report, ", 'hardware': {'source': ?", target->hardware_source);
    report_label(report, "gpu", &target->gpu);
    report_count(report, "vram", target->vram);
    report_label(report, "driver", &target->driver);
    mr_put(report, "}, 'cases': [");

    fprintf(results->table, "Suite    " SUITE ", by moraine " MORAINE_VERSION " on %s\n", date);
    print_target(results->table, target);
    fprintf(results->table, "\n%13s %15s %26s %26s\n%13s %7s %7s %8s %8s %8s %8s %8s %8s %6s\n", "",
            "--- tokens ---", "---- tokens a second ----", "----- milliseconds ------", "", "prompt",
            "output", "prefill", "decode", "total", "TTFT", "ITL", "p99 gap", "right");
}

static void print_metric(FILE *table, int width, int decimals, double value) {
    if (isnan(value))
        fprintf(table, " %*s", width, "-");
    else
        fprintf(table, " %*.*f", width, value < 1e4 ? decimals : 0, value);
}

static void publish_metrics(mr_remote_results *results, mr_remote_result *result) {
    mr_buffer *report = &results->report;
    mr_put(report, ", 'requests': [");
    for (uint32_t request = 0; request < result->requests; request++) {
        mr_put(report, ", {");
        for (size_t metric = 0; metric < MR_METRIC_COUNT; metric++)
            MR_PUT(report, ", ?: ?", metric_names[metric], result->metrics[metric][request]);
        mr_put(report, "}");
    }
    mr_put(report, "]");

    double medians[MR_METRIC_COUNT], total = quantile(result->total_rates, result->rounds, 0.5);
    for (size_t metric = 0; metric < MR_METRIC_COUNT; metric++) {
        medians[metric] = quantile(result->metrics[metric], result->requests, 0.5);
        MR_PUT(report, ", ?: ?", metric_names[metric], medians[metric]);
    }
    MR_PUT(report, ", 'total_per_second': ?", total);
    double *gaps = (void *)result->gaps.data;
    size_t gap_count = result->gaps.failed ? 0 : result->gaps.length / sizeof *gaps;
    double long_gap = quantile(gaps, gap_count, 0.99);
    MR_PUT(report, ", 'gap_p50_ms': ?, 'gap_p99_ms': ?, 'gap_max_ms': ?", quantile(gaps, gap_count, 0.5),
           long_gap, quantile(gaps, gap_count, 1));

    FILE *table = results->table;
    print_metric(table, 7, 0, medians[MR_METRIC_PROMPT_TOKENS]);
    print_metric(table, 7, 0, medians[MR_METRIC_OUTPUT_TOKENS]);
    print_metric(table, 8, 1, medians[MR_METRIC_PROMPT_RATE]);
    print_metric(table, 8, 1, medians[MR_METRIC_DECODE_RATE]);
    print_metric(table, 8, 1, total);
    print_metric(table, 8, 0, medians[MR_METRIC_FIRST_TOKEN_MS]);
    print_metric(table, 8, 1, medians[MR_METRIC_INTER_TOKEN_MS]);
    print_metric(table, 8, 1, long_gap);
    if (result->checks) {
        MR_PUT(report, ", 'checks': ?, 'right': ?", result->checks, result->right);
        fprintf(table, " %4u/%u", result->right, result->checks);
    }
}

void mr_remote_results_add(mr_remote_results *results, mr_remote_result *result) {
    mr_progress_end();
    if (!results->stage || strcmp(results->stage, result->stage) != 0)
        fprintf(results->table, "%s\n", results->stage = result->stage);
    fprintf(results->table, "  %-11s", result->name);
    mr_buffer *report = &results->report;
    MR_PUT(report, ", {'stage': ?, 'name': ?, 'clients': ?", result->stage, result->name, result->clients);
    MR_PUT(report, ", 'outcome': ?", result->outcome);
    if (result->reason[0]) {
        results->caveats[MR_CAVEAT_INCOMPLETE] = true;
        MR_PUT(report, ", 'reason': ?", result->reason);
        fprintf(results->table, " %s: %s", result->outcome, result->reason);
    } else {
        publish_metrics(results, result);
    }
    mr_put(report, "}");
    fputc('\n', results->table);
}

void mr_remote_results_end(mr_remote_results *results) {
    mr_progress_end();
    fprintf(results->table, "\nFigures are medians. %s\n", about);
    mr_put(&results->report, "], 'caveats': [");
    for (size_t i = 0; i < MR_CAVEATS; i++)
        if (results->caveats[i]) {
            MR_PUT(&results->report, ", ?", caveat_texts[i]);
            fprintf(results->table, "%s\n", caveat_texts[i]);
        }
    mr_put(&results->report, "]}");
}
