/* Keeping an engine's reservation up to date, and yielding RAM and VRAM to other programs. */
#include "engine/memory_watch.h"

#include "base/callbacks.h"
#include "base/quota.h"
#include "engine/engine.h"

#include <string.h>

#define RAM_LOW MR_GIB
#define VRAM_LOW (256 * MR_MIB)
#define POLL_SECONDS 1.0
#define LOADING_POLL_SECONDS 0.25

/* ---- Loading ---- */

void mr_watch_deduct(const mr_reservations *reservations, const moraine_options *options, mr_hardware *host,
                     mr_gpu_list *list) {
    host->ram_available = mr_quota_find().ram_available;
    if (mr_reservations_deduct(reservations, host, list))
        mr_notice(options, "another Moraine is running, and the memory that it has planned is left to it");
}

/* Only the GPU that is being loaded can be asked, so several keep their whole reservations until the end. */
static void post_loading(moraine_engine *engine) {
    const mr_gpu_list *list = &engine->gpus.list;
    uint64_t vram[MORAINE_MOST_GPUS] = {0};
    for (uint32_t i = 0; i < list->count; i++)
        vram[i] = mr_plan_of_stage(&engine->plan, i)->vram_bytes;
    if (list->count == 1)
        vram[0] = mr_sub_or_zero(vram[0], mr_device_vram_used(engine->gpus.stages[0].device));
    uint64_t ram = engine->plan.ram_bytes;
    for (uint32_t i = 0; i < list->count; i++)
        ram += list->gpus[i].vram_in_ram ? mr_plan_of_stage(&engine->plan, i)->vram_bytes : 0;
    mr_reservations_post(&engine->watch.reservations, mr_sub_or_zero(ram, engine->watch.ram_read), list,
                         vram);
}

static bool on_progress(void *user, const char *stage, uint64_t done, uint64_t total) {
    moraine_engine *engine = user;
    mr_memory_watch *watch = &engine->watch;
    if (strcmp(stage, MR_STAGE_EXPERTS_TO_RAM) == 0) {
        watch->ram_read += mr_sub_or_zero(done, watch->stage_done);
        watch->stage_done = done < total ? done : 0; /* the next GPU's experts count from 0 again */
    }
    if (mr_seconds() - watch->polled_at >= LOADING_POLL_SECONDS) {
        watch->polled_at = mr_seconds();
        if (watch->reservations.joined)
            post_loading(engine);
        if (mr_ram_guard_trips(&engine->gpus.guard))
            return false;
    }
    return !watch->callbacks.progress || watch->callbacks.progress(watch->callbacks.user, stage, done, total);
}

static void on_notice(void *user, const char *message) {
    mr_notice(&((moraine_engine *)user)->watch.callbacks, "%s", message);
}

moraine_options mr_watch_reserve(moraine_engine *engine, const moraine_options *options,
                                 const mr_hardware *host) {
    mr_memory_watch *watch = &engine->watch;
    watch->ram = mr_pressure_start(mr_sub_or_zero(host->ram_available, engine->plan.ram_limit), RAM_LOW);
    /* A milder shortage is met by shrinking the caches, once there are any. */
    engine->gpus.guard.floor = (uint64_t)watch->ram.low / 2;
    for (uint32_t i = 0; i < engine->gpus.list.count; i++) {
        const mr_gpu_list *list = &engine->gpus.list;
        uint64_t reserve = list->gpus[i].vram_free;
        for (uint32_t other = 0; other < list->count; other++)
            if (list->indices[other] == list->indices[i])
                reserve = mr_sub_or_zero(reserve, mr_plan_of_stage(&engine->plan, other)->vram_limit);
        watch->vram[i] = mr_pressure_start(reserve, VRAM_LOW);
    }
    post_loading(engine);

    watch->callbacks = *options;
    watch->reserved = UINT64_MAX;
    moraine_options own = *options;
    own.user = engine;
    own.progress = on_progress;
    own.notice = on_notice;
    return own;
}

/* ---- Running ---- */

static int64_t yield_experts(moraine_engine *engine, int64_t bytes) {
    int64_t shrunk = 0;
    for (uint32_t i = 0; i < engine->gpus.list.count && (bytes < 0 || shrunk < bytes); i++)
        shrunk += mr_experts_yield_ram(mr_gpus_experts(&engine->gpus, i), bytes - shrunk);
    return shrunk;
}

/* The prefix cache shrinks first and regrows last: a miss there costs one prefill, and missing experts cost
 * every token. A budget of 0 would turn it off. Returns the bytes that were freed. */
static int64_t yield_ram(moraine_engine *engine, int64_t bytes) {
    mr_snapshots *snapshots = &engine->slots.snapshots;
    const uint64_t budget = snapshots->budget, held = snapshots->bytes;
    int64_t experts = 0;
    if (bytes > 0) {
        if (budget)
            mr_snapshots_limit(snapshots, MR_MAX(mr_sub_or_zero(MR_MIN(held, budget), (uint64_t)bytes), 1));
        const int64_t left = bytes - (int64_t)(held - snapshots->bytes);
        experts = left > 0 ? yield_experts(engine, left) : 0;
    } else {
        experts = yield_experts(engine, bytes);
        snapshots->budget = MR_MIN(budget + (uint64_t)(experts - bytes), engine->plan.ram_cache);
    }
    engine->watch.ram.yielded += experts + (int64_t)budget - (int64_t)snapshots->budget;
    return experts + (int64_t)(held - snapshots->bytes);
}

static void report_yield(const moraine_engine *engine, const char *memory, int64_t freed) {
    if (freed > 0)
        mr_notice(
            &engine->callbacks,
            "%s is running short, so %.0f MiB of caches are given back, and decode may be slower for now",
            memory, (double)freed / MR_MIB);
}

/* What is loaded is no longer free, so only what grows later is still reserved. */
static void post_running(moraine_engine *engine) {
    const moraine_plan *plan = &engine->plan;
    const mr_snapshots *snapshots = &engine->slots.snapshots;
    const uint64_t ram = mr_sub_or_zero(snapshots->budget, snapshots->bytes) + plan->ram_sequences +
                         (plan->device ? 0 : plan->sequence_room);
    if (ram != engine->watch.reserved && engine->watch.reservations.joined)
        mr_reservations_post(&engine->watch.reservations, ram, &engine->gpus.list,
                             (uint64_t[MORAINE_MOST_GPUS]){0});
    engine->watch.reserved = ram;
}

void mr_watch_react(moraine_engine *engine, uint64_t ram_available, double now) {
    mr_memory_watch *watch = &engine->watch;
    engine->stats.vram_yielded = 0;
    for (uint32_t i = 0; i < engine->gpus.list.count; i++) {
        if (!mr_plan_of_stage(&engine->plan, i)->vram_spare)
            continue;
        mr_experts *experts = mr_gpus_experts(&engine->gpus, i);
        mr_pressure *pressure = &watch->vram[i];
        const int64_t bytes =
            mr_pressure_decide(pressure, mr_device_vram_available(engine->gpus.stages[i].device), now);
        const int64_t shrunk = bytes ? mr_experts_yield_vram(experts, bytes) : 0;
        pressure->yielded += shrunk;
        engine->stats.vram_yielded += (uint64_t)pressure->yielded;
        report_yield(engine, "VRAM", shrunk);
    }
    const int64_t bytes = mr_pressure_decide(&watch->ram, (int64_t)ram_available, now);
    if (bytes)
        report_yield(engine, "RAM", yield_ram(engine, bytes));
    engine->stats.ram_yielded = (uint64_t)watch->ram.yielded;
    post_running(engine);
}

void mr_watch_poll(moraine_engine *engine) {
    if (!engine->backend) {
        mr_unloaded_watch(engine);
        return;
    }
    const double now = mr_seconds();
    if (now - engine->watch.polled_at < POLL_SECONDS && engine->watch.reserved != UINT64_MAX)
        return;
    engine->watch.polled_at = now;
    mr_watch_react(engine, mr_quota_find().ram_available, now);
    mr_engine_backend(engine);
}
