/* Recording finished requests and the engine's statistics. */
#include "server/monitor.h"

#include "base/numbers.h"
#include "base/os.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define READER_SECONDS 10.0 /* for which a reader of the tiers is expected back */

const double mr_bucket_seconds[MR_BUCKETS] = {0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600};

const char *mr_request_finish_name(mr_request_finish finish) {
    static const char *const names[] = {"stop", "length", "cancelled", "error"};
    return names[finish];
}

moraine_status mr_monitor_init(mr_monitor *monitor, const moraine_model *model, moraine_error *error) {
    const moraine_model_info *info = moraine_model_describe(model);
    *monitor = (mr_monitor){.snapshot = {.started = mr_seconds(), .stage = "starting", .rates.hit_rate = NAN},
                            .experts = (size_t)info->layers * info->experts_per_layer};
    pthread_mutex_init(&monitor->lock, NULL);
    monitor->tiers = calloc(monitor->experts, 1);
    monitor->next_tiers = calloc(monitor->experts, 1);
    return monitor->tiers && monitor->next_tiers ? MORAINE_OK : mr_fail_memory(error, "the monitor");
}

void mr_monitor_free(mr_monitor *monitor) {
    pthread_mutex_destroy(&monitor->lock);
    free(monitor->tiers);
    free(monitor->next_tiers);
}

void mr_monitor_status(mr_monitor *monitor, mr_server_status *snapshot) {
    pthread_mutex_lock(&monitor->lock);
    *snapshot = monitor->snapshot;
    pthread_mutex_unlock(&monitor->lock);
}

void mr_monitor_tiers(mr_monitor *monitor, mr_buffer *tiers) {
    pthread_mutex_lock(&monitor->lock);
    mr_buffer_append(tiers, (mr_text){(const char *)monitor->tiers, monitor->experts});
    monitor->tiers_read_at = mr_seconds();
    pthread_mutex_unlock(&monitor->lock);
}

static void observe(mr_histogram *histogram, double seconds) {
    for (size_t i = 0; i < MR_BUCKETS; i++)
        histogram->within[i] += seconds <= mr_bucket_seconds[i];
    histogram->count++;
    histogram->sum += seconds;
}

void mr_monitor_record(mr_monitor *monitor, const mr_request_record *record) {
    pthread_mutex_lock(&monitor->lock);
    mr_server_status *snapshot = &monitor->snapshot;
    snapshot->recent[snapshot->requests++ % MR_RECENT] = *record;
    snapshot->finishes[record->finish]++;
    snapshot->totals.reused += record->reused;
    snapshot->totals.prefilled += record->prefilled;
    snapshot->totals.generated += record->generated;
    snapshot->totals.drafts += record->drafts;
    snapshot->totals.drafts_accepted += record->drafts_accepted;
    snapshot->totals.prompt_seconds += record->prompt_seconds;
    snapshot->totals.generate_seconds += record->generate_seconds;
    if (record->generated)
        observe(&snapshot->first_token, record->wait_seconds + record->prompt_seconds);
    observe(&snapshot->whole_request, record->ended - record->arrived);
    pthread_mutex_unlock(&monitor->lock);
}

void mr_monitor_refusal(mr_monitor *monitor) {
    pthread_mutex_lock(&monitor->lock);
    monitor->snapshot.refusals++;
    pthread_mutex_unlock(&monitor->lock);
}

void mr_monitor_loading(mr_monitor *monitor, const char *stage, uint64_t done, uint64_t total) {
    pthread_mutex_lock(&monitor->lock);
    snprintf(monitor->snapshot.stage, sizeof monitor->snapshot.stage, "%s", stage);
    monitor->snapshot.stage_done = done;
    monitor->snapshot.stage_total = total;
    pthread_mutex_unlock(&monitor->lock);
}

/* Readers of earlier snapshots still point to the place, so it is written only if it differs. */
static const char *keep(char *place, size_t size, const char *string) {
    if (string && strncmp(place, string, size - 1) != 0)
        snprintf(place, size, "%s", string);
    return string ? place : NULL;
}

void mr_monitor_ready(mr_monitor *monitor, const moraine_plan *plan) {
    pthread_mutex_lock(&monitor->lock);
    mr_server_status *snapshot = &monitor->snapshot;
    snapshot->plan = *plan;
    snapshot->plan.card_count = 0; /* their plans go with the engine */
    snapshot->plan.cards = NULL;
    snapshot->plan.device = keep(monitor->device, sizeof monitor->device, plan->device);
    snapshot->plan.cpu_kernels = keep(monitor->cpu_kernels, sizeof monitor->cpu_kernels, plan->cpu_kernels);
    snapshot->plan.driver = keep(monitor->driver, sizeof monitor->driver, plan->driver);
    snapshot->loaded = true;
    snapshot->unloaded = snapshot->waking = false;
    if (snapshot->state != MR_STATE_DRAINING)
        snapshot->state = MR_STATE_READY;
    pthread_mutex_unlock(&monitor->lock);
}

/* With the lock held. */
static void publish_tiers(mr_monitor *monitor) {
    uint8_t *tiers = monitor->next_tiers;
    monitor->next_tiers = monitor->tiers;
    monitor->tiers = tiers;
}

/* The limits and the counts stay; the rest of the plan and the statistics become what is still held. */
void mr_monitor_unloaded(mr_monitor *monitor, moraine_engine *engine) {
    const moraine_stats held = *moraine_engine_stats(engine);
    moraine_engine_tiers(engine, monitor->next_tiers);
    uint32_t in_ram = 0;
    for (size_t i = 0; i < monitor->experts; i++)
        in_ram += monitor->next_tiers[i] == MORAINE_TIER_RAM;
    pthread_mutex_lock(&monitor->lock);
    mr_server_status *snapshot = &monitor->snapshot;
    moraine_plan *plan = &snapshot->plan;
    plan->vram_dense = plan->vram_work = plan->ram_dense = plan->ram_work = 0;
    plan->vram_driver = held.vram_retained;
    plan->ram_experts = held.ram_retained;
    plan->experts_in_ram = in_ram;
    plan->experts_on_disk = plan->experts - MR_MIN(in_ram, plan->experts);
    moraine_stats *stats = &snapshot->stats;
    stats->vram_experts = stats->vram_sequences = stats->ram_sequences = stats->experts_in_vram = 0;
    stats->cache_ram = held.cache_ram;
    stats->conversations = held.conversations;
    snapshot->rates = (mr_rates){.hit_rate = NAN};
    snapshot->unloaded = true;
    snapshot->waking = false;
    if (snapshot->state != MR_STATE_DRAINING)
        snapshot->state = MR_STATE_UNLOADED;
    publish_tiers(monitor);
    pthread_mutex_unlock(&monitor->lock);
}

void mr_monitor_waking(mr_monitor *monitor) {
    mr_monitor_loading(monitor, "waking", 0, 0);
    pthread_mutex_lock(&monitor->lock);
    monitor->snapshot.waking = true;
    pthread_mutex_unlock(&monitor->lock);
}

void mr_monitor_draining(mr_monitor *monitor) {
    pthread_mutex_lock(&monitor->lock);
    monitor->snapshot.state = MR_STATE_DRAINING;
    pthread_mutex_unlock(&monitor->lock);
}

void mr_monitor_sample(mr_monitor *monitor, moraine_engine *engine, const moraine_stats *stats,
                       mr_rates rates, bool worked) {
    pthread_mutex_lock(&monitor->lock);
    const bool surveys =
        worked || (monitor->tiers_read_at && mr_seconds() < monitor->tiers_read_at + READER_SECONDS);
    pthread_mutex_unlock(&monitor->lock);
    if (surveys)
        moraine_engine_tiers(engine, monitor->next_tiers);
    pthread_mutex_lock(&monitor->lock);
    monitor->snapshot.stats = *stats;
    monitor->snapshot.rates = rates;
    if (surveys)
        publish_tiers(monitor);
    pthread_mutex_unlock(&monitor->lock);
}
