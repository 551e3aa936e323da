/* The scheduler: continuous batching, chunked prefill and preemption.
 *
 * Each moraine_engine_step admits waiting jobs to sequence slots, first come first served, and runs one of:
 *   - a decode pass, which batches the next token and the drafts of every job that is decoding;
 *   - one chunk of one job's prompt, sized by chunk_budget.h;
 *   - a part of the vision encoder.
 *
 * Jobs join and leave the batch between steps. When a job's KV cache cannot grow, it preempts the youngest
 * running job: that job's state goes to the prefix cache, and it waits, to resume from there or recompute. No
 * job preempts an older one, so the oldest always makes progress. */
#include "base/os_process.h"
#include "engine/speculate.h"
#include "plan/pictures.h"

#include <math.h>

#define IDLE_SLEEP_SECONDS 1e-3 /* of a step in which all jobs wait for other threads */
#define COPY_SECONDS 0.04       /* of a step, for a copy to or from the prefix cache while jobs run */
#define TRIM_SECONDS                                                                                         \
    0.05 /* in which a client's next request may still come, before idle slots are evicted                   \
          */

/* ---- Admission and preemption ---- */

static uint32_t count_running(const moraine_engine *engine) {
    uint32_t running = 0;
    for (const moraine_job *job = engine->jobs; job; job = job->next)
        running += job->slot != NULL;
    return running;
}

/* Resumes from the longest cached prefix, and plans the checkpoints of the rest. If that takes long after
 * `start` while others run, it leaves the slot invalid, and the next step goes on. */
static moraine_status resume(moraine_job *job, double start, moraine_error *error) {
    moraine_engine *engine = job->engine;
    mr_seq_slot *slot = job->slot;
    const mr_prefix_query prompt = mr_job_query(job);
    const uint32_t before = job->snapshots_seen && !slot->invalid ? slot->seq.count : 0;
    uint32_t known = 0;
    const double deadline = count_running(engine) > 1 ? start + COPY_SECONDS : INFINITY;
    MR_TRY(mr_slots_resume(&engine->slots, slot, &prompt, deadline, &known, error));
    if (slot->invalid)
        return MORAINE_OK;
    job->snapshots_seen = engine->slots.snapshots.taken + 1;
    if (job->result.generated_tokens == 0 && (before == 0 || slot->seq.count != before))
        mr_job_plan_checkpoints(job, known);
    slot->seq.prompt_tail = job->checkpoints.tail;
    return MORAINE_OK;
}

static void preempt(moraine_job *job) {
    mr_slots_evict(&job->engine->slots, job->slot);
    job->slot = NULL;
    job->snapshots_seen = 0;
    mr_job_pictures_drop(&job->pictures, UINT32_MAX);
}

/* After a failure to acquire or resume a slot: the job waits if others may yet make room, and otherwise
 * fails. */
static void wait_or_fail(moraine_job *job, const moraine_error *error) {
    if (job->slot)
        preempt(job);
    if (error->status != MORAINE_ERROR_MEMORY || count_running(job->engine) == 0)
        mr_job_fail(job, error);
}

/* In the order of arrival: none passes a job that waits for memory, which could otherwise starve. */
static void admit(moraine_engine *engine) {
    const double start = mr_seconds();
    bool blocked = false;
    for (moraine_job *job = engine->jobs; job; job = job->next) {
        if (job->slot ? !job->slot->invalid : blocked || count_running(engine) == engine->plan.batch)
            continue;
        moraine_error error;
        mr_seq_slot *slot = job->slot;
        const mr_prefix_query prompt = mr_job_query(job);
        moraine_status status = slot ? MORAINE_OK : mr_slots_acquire(&engine->slots, &prompt, &slot, &error);
        job->slot = slot;
        if (status == MORAINE_OK && !job->begun)
            mr_job_begin(job);
        if (status != MORAINE_OK || resume(job, start, &error) != MORAINE_OK) {
            wait_or_fail(job, &error);
            blocked = true;
        } else if (!job->reported && !slot->invalid) {
            mr_job_report(job);
        }
    }
}

/* Whether the job's slot can take `tokens` in all, after preempting younger jobs. If not, it sits this pass
 * out, or has failed. */
static bool make_room(moraine_job *job, uint32_t tokens) {
    moraine_engine *engine = job->engine;
    moraine_error error;
    while (mr_slots_reserve(&engine->slots, job->slot, tokens, &error) != MORAINE_OK) {
        moraine_job *youngest = NULL;
        for (moraine_job *other = job->next; other; other = other->next)
            youngest = other->slot ? other : youngest;
        if (error.status != MORAINE_ERROR_MEMORY || count_running(engine) == 1)
            mr_job_fail(job, &error);
        if (job->ending || !youngest)
            return false;
        preempt(youngest);
    }
    return true;
}

void moraine_job_suspend(moraine_job *job, bool suspended) {
    job->suspended = suspended;
}

static bool is_ready(const moraine_job *job) {
    return job->slot && !job->slot->invalid && !job->ending && !job->suspended;
}

static bool has_pictures_left(const moraine_job *job) {
    return mr_job_pictures_remain(&job->pictures, job->slot->seq.count);
}

/* The job is decoding, or has only the last few tokens of its prompt left. */
static bool fits_decode_pass(const moraine_job *job) {
    return mr_job_left(job) <= mr_decode_rows(&job->engine->plan) && !has_pictures_left(job);
}

/* Tokens from `position` to the next checkpoint that the job wants, or to its end. */
static uint32_t until_checkpoint(const moraine_job *job, uint32_t position) {
    return mr_checkpoints_next(job->checkpoints, position, job->count) - position;
}

/* Whether the job's first token can come before its last checkpoint is copied: see mr_batch_item.held. */
static bool can_hold_tail(const moraine_job *job) {
    return job->result.generated_tokens == 0 && job->checkpoints.tail &&
           job->count - job->checkpoints.tail < mr_decode_rows(&job->engine->plan) &&
           !mr_job_pictures_remain(&job->pictures, job->checkpoints.tail - 1);
}

/* Tokens from `position` to the end of a run of chunks.
 *
 * If some experts are outside VRAM, the held rows go into the last chunk, which saves a pass and its misses.
 * Otherwise they get a decode pass, with one row before them, so that a retry from the checkpoint gives the
 * same bits. */
static uint32_t until_cut(const moraine_job *job, uint32_t position) {
    const moraine_plan *plan = &job->engine->plan;
    const uint32_t rows = until_checkpoint(job, position);
    if (position + rows != job->checkpoints.tail || !can_hold_tail(job))
        return rows;
    return plan->experts_in_vram < plan->experts ? job->count - position : rows - (rows > 1);
}

/* The rows of the job's chunk at `position`. It passes the last checkpoint only to end the prompt. */
static mr_batch_item cut_chunk(moraine_job *job, uint32_t position, uint32_t max_rows) {
    const uint32_t rows = mr_even_chunk(until_cut(job, position), max_rows);
    const uint32_t committed = MR_MIN(rows, until_checkpoint(job, position));
    return (mr_batch_item){
        .job = job, .committed = committed, .held = position + rows == job->count ? rows - committed : 0};
}

/* ---- Prefill ---- */

static void encode_pictures(moraine_job *job, uint32_t end, bool others_decode, bool overtakes) {
    moraine_error error;
    const double start = mr_seconds();
    if (mr_job_pictures_prepare(&job->pictures, job->engine, job->slot->seq.count, end, others_decode,
                                &error) != MORAINE_OK) {
        mr_job_fail(job, &error);
        return;
    }
    mr_budget_encoder_ran(&job->engine->chunk_budget, mr_seconds() - start, overtakes);
    mr_job_report(job);
}

static bool prefill_chunk(moraine_job *job, bool others_decode, bool overtakes) {
    moraine_engine *engine = job->engine;
    moraine_error error;
    /* Another job may have prefilled the same system prompt meanwhile. */
    if (job->snapshots_seen != engine->slots.snapshots.taken + 1 &&
        resume(job, mr_seconds(), &error) != MORAINE_OK) {
        wait_or_fail(job, &error);
        return true;
    }
    if (job->slot->invalid)
        return true;
    mr_job_pictures_drop(&job->pictures, job->slot->seq.count);
    if (fits_decode_pass(job))
        return false;
    const uint32_t prefill = engine->plan.prefill, position = job->slot->seq.count;
    const uint32_t budget = others_decode ? mr_budget_chunk_rows(&engine->chunk_budget, prefill) : prefill;
    const uint32_t max_rows = has_pictures_left(job) ? MR_MIN(budget, MR_PICTURE_PASS_ROWS) : budget;
    mr_batch_item item = cut_chunk(job, position, max_rows);
    const uint32_t rows = item.committed + item.held, rest = mr_job_left(job) - rows;
    item.upcoming = rest <= MR_DECODE_ROWS ? rest : mr_even_chunk(until_cut(job, position + rows), max_rows);
    if (!make_room(job, position + rows))
        return false;
    if (!mr_job_pictures_are_ready(&job->pictures, position, position + item.committed)) {
        encode_pictures(job, position + item.committed, others_decode, overtakes);
        return true;
    }
    const double start = mr_seconds();
    if (mr_batch_run(engine, &item, 1))
        mr_budget_chunk_ran(&engine->chunk_budget, rows, prefill, mr_seconds() - start, overtakes);
    mr_job_pictures_drop(&job->pictures, job->slot->seq.count);
    job->snapshots_seen = engine->slots.snapshots.taken + 1;
    return true;
}

/* Of the jobs with pictures left only one is prefilled, which bounds their memory. NULL if there are none. */
static moraine_job *choose_picture_job(moraine_engine *engine) {
    moraine_job *oldest = NULL, *overtaker = NULL;
    for (moraine_job *job = engine->jobs; job; job = job->next) {
        if (!is_ready(job) || !has_pictures_left(job))
            continue;
        if (!oldest)
            oldest = job;
        else if (!overtaker && mr_job_pictures_overtake(&job->pictures, job->slot->seq.count,
                                                        &oldest->pictures, oldest->slot->seq.count))
            overtaker = job;
        else
            mr_job_pictures_drop(&job->pictures, UINT32_MAX);
    }
    return overtaker ? overtaker : oldest;
}

/* Returns whether prefill took this step. */
static bool prefill_step(moraine_engine *engine) {
    moraine_job *oldest = NULL, *shortest = NULL;
    const moraine_job *picture_job = choose_picture_job(engine);
    bool others_decode = false;
    for (moraine_job *job = engine->jobs; job; job = job->next) {
        if (!is_ready(job))
            continue;
        if (fits_decode_pass(job)) {
            others_decode = true;
            continue;
        }
        if (has_pictures_left(job) && (job != picture_job || mr_job_pictures_is_decoding(&job->pictures)))
            continue;
        oldest = oldest ? oldest : job;
        shortest = shortest && mr_job_left(shortest) <= mr_job_left(job) ? shortest : job;
    }
    if (!oldest || (others_decode && engine->chunk_budget.owed > 0))
        return false;
    if (mr_budget_overtakes(&engine->chunk_budget, mr_job_left(shortest), mr_job_left(oldest)) &&
        prefill_chunk(shortest, others_decode, true))
        return true;
    return prefill_chunk(oldest, others_decode, false);
}

/* ---- Decode ---- */

/* Returns whether there was a pass to run. */
static bool decode_step(moraine_engine *engine) {
    const moraine_plan *plan = &engine->plan;
    mr_batch_item items[MR_DECODE_ROWS];
    uint32_t count = 0;
    for (moraine_job *job = engine->jobs; job; job = job->next)
        if (is_ready(job) && fits_decode_pass(job) &&
            make_room(job, MR_MIN(job->count + plan->spec - 1, plan->max_context)))
            items[count++] = (mr_batch_item){.job = job};
    if (count == 0) {
        engine->chunk_budget.owed = 0;
        return false;
    }
    uint32_t rows = count;
    bool only_decode = true;
    for (mr_batch_item *item = items; item < items + count; item++) {
        only_decode &= mr_job_left(item->job) == 1;
        item->committed =
            MR_MIN(until_checkpoint(item->job, item->job->slot->seq.count), 1 + mr_decode_rows(plan) - rows);
        rows += item->committed - 1;
        const moraine_job *job = item->job;
        const uint32_t rest = mr_job_left(job) - item->committed;
        if (job->count - rest == job->checkpoints.tail && can_hold_tail(job) &&
            rows + rest <= mr_decode_rows(plan))
            item->held = rest;
        rows += item->held;
    }

    const double start = mr_seconds();
    mr_speculate_propose(engine, items, count);
    const double drafted = mr_seconds();
    if (!mr_batch_run(engine, items, count))
        return true;
    const double end = mr_seconds();
    uint32_t tokens = 0;
    for (const mr_batch_item *item = items; item < items + count; item++) {
        mr_speculate_learn(engine, item);
        rows += item->drafts;
        tokens += item->sampled;
    }
    if (only_decode)
        mr_tuner_pass_ran(&engine->tuner, count, rows, tokens, end - drafted);
    mr_budget_decode_ran(&engine->chunk_budget, end - start);
    return true;
}

static bool waits_for_a_thread(const moraine_engine *engine) {
    for (const moraine_job *job = engine->jobs; job; job = job->next)
        if (job->suspended || mr_job_pictures_is_decoding(&job->pictures))
            return true;
    return false;
}

/* Evicting a slot must not stand between a request and its first token, also if that request follows the last
 * at once. */
static bool is_time_to_trim(const moraine_engine *engine) {
    for (const moraine_job *job = engine->jobs; job; job = job->next)
        if (job->result.generated_tokens == 0)
            return false;
    return engine->jobs || mr_seconds() - engine->slots.untrimmed_since >= TRIM_SECONDS;
}

bool moraine_engine_step(moraine_engine *engine) {
    mr_engine_backend(engine);
    for (moraine_job *job = engine->jobs; job; job = job->next)
        mr_job_commit_held(job);
    mr_watch_poll(engine);
    mr_slots_flush_idle(&engine->slots);
    if (is_time_to_trim(engine))
        mr_slots_trim_idle(&engine->slots, engine->jobs ? mr_seconds() + COPY_SECONDS : INFINITY);
    if (!engine->jobs)
        return false;
    admit(engine);
    if (!prefill_step(engine) && !decode_step(engine) && waits_for_a_thread(engine))
        mr_sleep(IDLE_SLEEP_SECONDS);
    for (moraine_job *job = engine->jobs, *next; job; job = next) {
        next = job->next;
        if (job->ending)
            mr_job_finish(job);
    }
    return engine->jobs != NULL;
}

moraine_status moraine_generate(moraine_engine *engine, const moraine_request *request,
                                const moraine_result **result, moraine_error *error) {
    moraine_job *job = NULL;
    MR_TRY(moraine_job_start(engine, request, &job, error));
    while (!job->finished)
        moraine_engine_step(engine);
    engine->result = job->result;
    moraine_job_free(job);
    mr_slots_flush_idle(&engine->slots);
    mr_slots_trim_idle(&engine->slots, INFINITY);
    if (result)
        *result = &engine->result;
    const moraine_error *failure = &engine->result.error;
    return failure->status == MORAINE_OK ? MORAINE_OK
                                         : mr_fail(error, failure->status, "%s", failure->message);
}
