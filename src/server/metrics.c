/* /metrics: Prometheus's text format, under the names that dashboards for vLLM and for llama.cpp already
 * use. */
#include "base/numbers.h"
#include "server/internal.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct metric {
    const char *name, *help; /* a name that ends in _total is a counter's */
    double value;
} metric;

__attribute__((format(printf, 2, 3))) static void put_line(mr_buffer *out, const char *format, ...) {
    char line[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    mr_buffer_add(out, line);
    mr_buffer_add(out, "\n");
}

static void put_head(mr_buffer *out, const char *name, const char *help, const char *type) {
    put_line(out, "# HELP %s %s\n# TYPE %s %s", name, help, name, type);
}

static void put_metrics(mr_buffer *out, const metric *metrics, size_t count) {
    for (const metric *m = metrics; m < metrics + count; m++) {
        put_head(out, m->name, m->help, strstr(m->name, "_total") ? "counter" : "gauge");
        put_line(out, "%s %.15g", m->name, m->value);
    }
}

static void put_histogram(mr_buffer *out, const char *name, const char *help, const mr_histogram *histogram) {
    put_head(out, name, help, "histogram");
    for (size_t i = 0; i < MR_BUCKETS; i++)
        put_line(out, "%s_bucket{le=\"%g\"} %" PRIu64, name, mr_bucket_seconds[i], histogram->within[i]);
    put_line(out, "%s_bucket{le=\"+Inf\"} %" PRIu64, name, histogram->count);
    put_line(out, "%s_sum %.15g\n%s_count %" PRIu64, name, histogram->sum, name, histogram->count);
}

/* Writes the metrics that have no name elsewhere, and leaves the figures for the others. */
static void begin(mr_http_request *request, mr_server_status *snapshot, mr_server_load *load) {
    mr_monitor_status(&request->server->monitor, snapshot);
    *load = mr_engine_thread_load(request->server->engine_thread);
    free(load->tasks);
    const moraine_stats *stats = &snapshot->stats;
    moraine_error cause;
    const bool ready = mr_takes_requests(snapshot) && !mr_health_check(&request->server->health, &cause);
    const metric metrics[] = {
        {"moraine_ready", "1 if requests are served.", ready},
        {"moraine_loaded", "1 if the model is loaded.", snapshot->loaded && !snapshot->unloaded},
        {"moraine_refusals_total", "Requests refused before any work.", (double)snapshot->refusals},
        {"moraine_expert_hits_total", "Routed experts in decode that were in VRAM.",
         (double)stats->expert_hits},
        {"moraine_expert_misses_total", "Routed experts in decode that were not.",
         (double)stats->expert_misses},
        {"moraine_expert_swaps_total", "Experts moved into VRAM.", (double)stats->expert_swaps},
        {"moraine_expert_file_reads_total", "Experts read from the files.", (double)stats->expert_file_reads},
        {"moraine_experts_in_vram", "Experts in VRAM.", stats->experts_in_vram},
        {"moraine_peak_vram_bytes", "Most VRAM used, as the driver reports it.", (double)stats->peak_vram},
        {"moraine_conversations", "Conversations in the prefix cache.", stats->conversations},
        {"moraine_conversations_ram_bytes", "RAM that they take.", (double)stats->cache_ram},
        {"moraine_conversations_disk_bytes", "Disk that they take.", (double)stats->cache_disk},
    };
    request->content_type = "text/plain; version=0.0.4; charset=utf-8";
    put_metrics(&request->out, metrics, MR_COUNT(metrics));
}

void mr_handle_metrics(mr_http_request *request) {
    if (strstr(request->accept, "application/json") && !strstr(request->accept, "text/plain")) {
        mr_handle_status(request);
        return;
    }
    mr_server_status snapshot;
    mr_server_load load;
    begin(request, &snapshot, &load);
    const mr_request_record *t = &snapshot.totals;
    const metric metrics[] = {
        {"vllm:num_requests_running", "Requests that run.", (double)load.running},
        {"vllm:num_requests_waiting", "Requests that wait for their turn.", (double)load.waiting},
        {"vllm:prompt_tokens_total", "Prompt tokens, prefilled or cached.",
         (double)(t->prefilled + t->reused)},
        {"vllm:generation_tokens_total", "Tokens generated.", (double)t->generated},
        {"vllm:prefix_cache_queries_total", "Prompt tokens looked up in the prefix cache.",
         (double)(t->prefilled + t->reused)},
        {"vllm:prefix_cache_hits_total", "Prompt tokens reused.", (double)t->reused},
        {"vllm:spec_decode_num_draft_tokens_total", "Draft tokens verified.", (double)t->drafts},
        {"vllm:spec_decode_num_accepted_tokens_total", "Draft tokens accepted.", (double)t->drafts_accepted},
    };
    static const char *const reasons[MR_FINISH_COUNT] = {"stop", "length", "abort", "error"};
    mr_buffer *out = &request->out;
    put_metrics(out, metrics, MR_COUNT(metrics));
    put_head(out, "vllm:request_success_total", "Requests that have ended.", "counter");
    for (size_t i = 0; i < MR_FINISH_COUNT; i++)
        put_line(out, "vllm:request_success_total{finished_reason=\"%s\"} %" PRIu64, reasons[i],
                 snapshot.finishes[i]);
    put_histogram(out, "vllm:time_to_first_token_seconds", "Queueing and prefill.", &snapshot.first_token);
    put_histogram(out, "vllm:e2e_request_latency_seconds", "From a request to its end.",
                  &snapshot.whole_request);
}

void mr_handle_llama_metrics(mr_http_request *request) {
    mr_server_status snapshot;
    mr_server_load load;
    begin(request, &snapshot, &load);
    const mr_request_record *t = &snapshot.totals;
    const metric metrics[] = {
        {"llamacpp:requests_processing", "Requests that run.", (double)load.running},
        {"llamacpp:requests_deferred", "Requests that wait for their turn.", (double)load.waiting},
        {"llamacpp:prompt_tokens_total", "Prompt tokens prefilled.", (double)t->prefilled},
        {"llamacpp:prompt_seconds_total", "Time spent on that.", t->prompt_seconds},
        {"llamacpp:prompt_tokens_seconds", "Their mean rate.",
         mr_per((double)t->prefilled, t->prompt_seconds)},
        {"llamacpp:tokens_predicted_total", "Tokens generated.", (double)t->generated},
        {"llamacpp:tokens_predicted_seconds_total", "Time spent on that.", t->generate_seconds},
        {"llamacpp:predicted_tokens_seconds", "Their mean rate.",
         mr_per((double)t->generated, t->generate_seconds)},
    };
    put_metrics(&request->out, metrics, MR_COUNT(metrics));
}
