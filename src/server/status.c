/* /status and /status/experts, which the web page's monitor polls. */
#include "base/numbers.h"
#include "base/os.h"
#include "server/internal.h"

#include <stdlib.h>

void mr_put_loading(const mr_server_status *snapshot, mr_buffer *out) {
    if (snapshot->loaded && !snapshot->waking)
        mr_put(out, ",'loading':null");
    else
        MR_PUT(out, ",'loading':{'stage':?,'done':?,'total':?}", snapshot->stage, snapshot->stage_done,
               snapshot->stage_total);
}

static void put_machine(const mr_server_setup *setup, const mr_server_status *snapshot, mr_buffer *out) {
    const moraine_plan *plan = &snapshot->plan;
    const moraine_stats *stats = &snapshot->stats;
    MR_PUT(out, ",'device':{'gpu':?,'driver':?,'cpu_kernels':?", plan->device, plan->driver,
           plan->cpu_kernels);
    if (plan->vram_total)
        MR_PUT(out, ",'vram_total':?", plan->vram_total);
    else
        mr_put(out, ",'vram_total':null");
    if (!snapshot->loaded) {
        mr_put(out, ",'threads':null},'plan':null,'memory':null,'experts':null,'cache':null");
        return;
    }
    MR_PUT(out, ",'threads':?},'plan':{'max_context':?,'prefill':?,'batch':?,'spec':?,'kv':?,'queue':?}",
           plan->threads, plan->max_context, plan->prefill, plan->batch, plan->spec,
           plan->kv == MORAINE_KV_INT8 ? "int8" : "f16", setup->queue);
    MR_PUT(out,
           ",'memory':{'vram':{'limit':?,'peak':?,'driver':?,'dense':?,'work':?,'experts':?,'sequences':?}",
           plan->vram_limit, stats->peak_vram, plan->vram_driver, plan->vram_dense, plan->vram_work,
           stats->vram_experts, stats->vram_sequences);
    MR_PUT(out, ",'ram':{'limit':?,'dense':?,'experts':?,'work':?,'sequences':?,'conversations':?}",
           plan->ram_limit, plan->ram_dense, plan->ram_experts, plan->ram_work, stats->ram_sequences,
           stats->cache_ram);
    MR_PUT(out, ",'disk':{'experts':?,'table':?,'conversations':?}}", plan->disk_experts, plan->disk_table,
           stats->cache_disk);
    MR_PUT(out, ",'experts':{'total':?,'in_vram':?,'in_ram':?,'on_disk':?", plan->experts,
           stats->experts_in_vram, plan->experts_in_ram, plan->experts_on_disk);
    MR_PUT(out,
           ",'hits':?,'misses':?,'misses_on_cpu':?,'swaps':?,'file_reads':?},'cache':{'conversations':?}",
           stats->expert_hits, stats->expert_misses, stats->misses_on_cpu, stats->expert_swaps,
           stats->expert_file_reads, stats->conversations);
}

static void put_active(mr_engine_thread *thread, mr_buffer *out) {
    static const char *const phases[] = {"waiting", "reading", "writing"};
    mr_server_load load = mr_engine_thread_load(thread);
    double now = mr_seconds();
    MR_PUT(out, ",'running':?,'waiting':?,'active':[", load.running, load.waiting);
    for (size_t i = 0; i < load.count; i++) {
        const mr_task_status *task = &load.tasks[i];
        MR_PUT(out, ",{'id':?,'api':?,'phase':?,'age_s':?,'prompt_tokens':?,'prompt_done':?,'predicted_n':?}",
               task->number, task->api, phases[task->phase], now - task->arrived, task->prompt_tokens,
               task->prompt_done, task->generated);
    }
    mr_put(out, "]");
    free(load.tasks);
}

static void put_recent(const mr_server_status *snapshot, mr_buffer *out) {
    mr_put(out, ",'recent':[");
    for (uint64_t age = 0; age < MR_MIN(snapshot->requests, MR_RECENT); age++) {
        const mr_request_record *r = &snapshot->recent[(snapshot->requests - 1 - age) % MR_RECENT];
        MR_PUT(out, ",{'id':?,'api':?,'finish':?,'age_s':?,'wait_ms':?,'cache_n':?", r->number, r->api,
               mr_request_finish_name(r->finish), mr_seconds() - r->ended, r->wait_seconds * 1e3, r->reused);
        MR_PUT(out,
               ",'prompt_n':?,'prompt_ms':?,'prompt_per_second':?,'predicted_n':?,'predicted_ms':?,"
               "'predicted_per_second':?",
               r->prefilled, r->prompt_seconds * 1e3, mr_per((double)r->prefilled, r->prompt_seconds),
               r->generated, r->generate_seconds * 1e3, mr_per((double)r->generated, r->generate_seconds));
        MR_PUT(out, ",'draft_n':?,'draft_n_accepted':?,'hit_rate':?,'expert_file_reads':?}", r->drafts,
               r->drafts_accepted, r->hit_rate, r->file_reads);
    }
    mr_put(out, "]");
}

void mr_handle_status(mr_http_request *request) {
    static const char *const states[] = {"loading", "ready", "draining", "unloaded"};
    mr_server *server = request->server;
    const moraine_model_info *info = moraine_model_describe(server->setup.model);
    mr_buffer *out = &request->out;
    mr_server_status snapshot;
    mr_monitor_status(&server->monitor, &snapshot);
    moraine_error cause;
    const char *trouble = mr_health_check(&server->health, &cause);
    MR_PUT(out, "{'state':?,'version':?,'uptime_s':?", trouble ? trouble : states[snapshot.state],
           MORAINE_VERSION, mr_seconds() - snapshot.started);
    mr_put_loading(&snapshot, out);
    MR_PUT(out,
           ",'model':{'name':?,'file_bytes':?,'layers':?,'experts_per_layer':?,'experts_used':?,'draft_layer'"
           ":?}",
           server->setup.model_name, info->file_bytes, info->layers, info->experts_per_layer,
           info->experts_used, (bool)info->draft_path);
    put_machine(&server->setup, &snapshot, out);
    MR_PUT(out, ",'rates':{'prompt_per_second':?,'predicted_per_second':?,'hit_rate':?}",
           snapshot.rates.prompt, snapshot.rates.predicted, snapshot.rates.hit_rate);
    MR_PUT(
        out,
        ",'totals':{'requests':?,'prompt_n':?,'cache_n':?,'predicted_n':?,'draft_n':?,'draft_n_accepted':?}",
        snapshot.requests, snapshot.totals.prefilled, snapshot.totals.reused, snapshot.totals.generated,
        snapshot.totals.drafts, snapshot.totals.drafts_accepted);
    put_active(server->engine_thread, out);
    put_recent(&snapshot, out);
    mr_put(out, "}");
}

void mr_handle_experts(mr_http_request *request) {
    mr_server_status snapshot;
    if (!mr_require_loaded(request, &snapshot))
        return;
    size_t width = moraine_model_describe(request->server->setup.model)->experts_per_layer;
    mr_buffer tiers = {0};
    mr_monitor_tiers(&request->server->monitor, &tiers);
    for (size_t i = 0; i < tiers.length; i++)
        tiers.data[i] = "VRD"[(uint8_t)tiers.data[i]];
    mr_put(&request->out, "{'layers':[");
    for (size_t at = 0; at < tiers.length; at += width)
        MR_PUT(&request->out, ",?", ((mr_text){tiers.data + at, width}));
    mr_put(&request->out, "]}");
    request->out.failed |= tiers.failed;
    mr_buffer_free(&tiers);
}
