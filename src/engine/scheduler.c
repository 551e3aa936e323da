/* moraine_engine_step: who gets a lane, and whose rows the next pass takes.
 *
 * Age decides who gets memory. A job that grows parks younger ones if it must, and never an older one, so the
 * oldest always gets on. */
#include "base/os_process.h"
#include "engine/speculate.h"
#include "plan/pictures.h"

#define NAP_SECONDS 1e-3 /* of a step in which all jobs wait for other threads */

/* ---- Lanes ---- */

/* Goes on from the best that is remembered, and plans the checkpoints of what is left. */
static moraine_status resume(moraine_job *job, moraine_error *error) {
    moraine_engine *engine = job->engine;
    mr_seq_slot *lane = job->slot;
    const mr_prefix_query prompt = mr_job_query(job);
    const uint32_t before = job->snapshots_seen && !lane->invalid ? lane->seq.count : 0;
    uint32_t known = 0;
    MR_TRY(mr_slots_resume(&engine->slots, lane, &prompt, &known, error));
    job->snapshots_seen = engine->slots.snapshots.taken + 1;
    if (job->result.generated_tokens == 0 && (before == 0 || lane->seq.count != before))
        mr_job_plan_checkpoints(job, known);
    lane->seq.prompt_tail = job->checkpoints.tail;
    return MORAINE_OK;
}

static void park(moraine_job *job) {
    mr_slots_evict(&job->engine->slots, job->slot);
    job->slot = NULL;
    job->snapshots_seen = 0;
    mr_job_pictures_drop(&job->pictures, UINT32_MAX);
}

static uint32_t count_running(const moraine_engine *engine) {
    uint32_t running = 0;
    for (const moraine_job *job = engine->jobs; job; job = job->next)
        running += job->slot != NULL;
    return running;
}

/* After a failure to get or fill a lane: the job waits if others may yet make room, and otherwise fails. */
static void wait_or_fail(moraine_job *job, const moraine_error *error) {
    if (job->slot)
        park(job);
    if (error->status != MORAINE_ERROR_MEMORY || count_running(job->engine) == 0)
        mr_job_fail(job, error);
}

/* In the order of arrival: none passes a job that waits for memory, which could then wait for ever. */
static void admit(moraine_engine *engine) {
    bool blocked = false;
    for (moraine_job *job = engine->jobs; job; job = job->next) {
        if (job->slot ? !job->slot->invalid : blocked || count_running(engine) == engine->plan.batch)
            continue;
        moraine_error error;
        mr_seq_slot *lane = job->slot;
        const mr_prefix_query prompt = mr_job_query(job);
        moraine_status status = lane ? MORAINE_OK : mr_slots_acquire(&engine->slots, &prompt, &lane, &error);
        job->slot = lane;
        const bool begins = status == MORAINE_OK && !job->begun;
        if (begins)
            mr_job_begin(job);
        if (status != MORAINE_OK || resume(job, &error) != MORAINE_OK) {
            wait_or_fail(job, &error);
            blocked = true;
        } else if (begins) {
            mr_job_report(job);
        }
    }
}

/* Whether the job's lane can take `tokens` in all. If not, it sits this pass out, or has failed. */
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
        park(youngest);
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

/* An answer, or the last few tokens of a prompt. */
static bool fits_decode_pass(const moraine_job *job) {
    return mr_job_left(job) <= mr_decode_rows(&job->engine->plan) && !has_pictures_left(job);
}

/* Tokens from `position` to the next checkpoint that the job wants, or to its end. */
static uint32_t stretch(const moraine_job *job, uint32_t position) {
    return mr_checkpoints_next(job->checkpoints, position, job->count) - position;
}

/* ---- Prompts ---- */

static void encode(moraine_job *job, uint32_t end, bool answers_wait, bool overtakes) {
    moraine_error error;
    const double start = mr_seconds();
    if (mr_job_pictures_prepare(&job->pictures, job->engine, job->slot->seq.count, end, answers_wait,
                                &error) != MORAINE_OK) {
        mr_job_fail(job, &error);
        return;
    }
    mr_budget_encoder_ran(&job->engine->chunk_budget, mr_seconds() - start, overtakes);
    mr_job_report(job);
}

static bool read_chunk(moraine_job *job, bool answers_wait, bool overtakes) {
    moraine_engine *engine = job->engine;
    moraine_error error;
    /* Another job may have read the same system prompt meanwhile. */
    if (job->snapshots_seen != engine->slots.snapshots.taken + 1 && resume(job, &error) != MORAINE_OK) {
        wait_or_fail(job, &error);
        return true;
    }
    mr_job_pictures_drop(&job->pictures, job->slot->seq.count);
    if (fits_decode_pass(job))
        return false;
    const uint32_t prefill = engine->plan.prefill, position = job->slot->seq.count;
    const uint32_t paced = answers_wait ? mr_budget_chunk_rows(&engine->chunk_budget, prefill) : prefill;
    const uint32_t most = has_pictures_left(job) ? MR_MIN(paced, MR_PICTURE_PASS_ROWS) : paced;
    mr_batch_item part = {.job = job, .committed = mr_even_chunk(stretch(job, position), most)};
    part.upcoming = mr_even_chunk(stretch(job, position + part.committed), most);
    if (!make_room(job, position + part.committed))
        return false;
    if (!mr_job_pictures_are_ready(&job->pictures, position, position + part.committed)) {
        encode(job, position + part.committed, answers_wait, overtakes);
        return true;
    }
    const double start = mr_seconds();
    if (mr_batch_run(engine, &part, 1))
        mr_budget_chunk_ran(&engine->chunk_budget, part.committed, prefill, mr_seconds() - start, overtakes);
    mr_job_pictures_drop(&job->pictures, job->slot->seq.count);
    job->snapshots_seen = engine->slots.snapshots.taken + 1;
    return true;
}

/* Of the jobs with pictures left only one is read, which bounds their memory. NULL if there are none. */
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

/* Returns whether a prompt took this step. */
static bool read_prompt(moraine_engine *engine) {
    moraine_job *oldest = NULL, *shortest = NULL;
    const moraine_job *picture_job = choose_picture_job(engine);
    bool answers_wait = false;
    for (moraine_job *job = engine->jobs; job; job = job->next) {
        if (!is_ready(job))
            continue;
        if (fits_decode_pass(job)) {
            answers_wait = true;
            continue;
        }
        if (has_pictures_left(job) && (job != picture_job || mr_job_pictures_is_decoding(&job->pictures)))
            continue;
        oldest = oldest ? oldest : job;
        shortest = shortest && mr_job_left(shortest) <= mr_job_left(job) ? shortest : job;
    }
    if (!oldest || (answers_wait && engine->chunk_budget.owed > 0))
        return false;
    if (mr_budget_overtakes(&engine->chunk_budget, mr_job_left(shortest), mr_job_left(oldest)) &&
        read_chunk(shortest, answers_wait, true))
        return true;
    return read_chunk(oldest, answers_wait, false);
}

/* ---- Answers ---- */

/* Returns whether there was a pass to run. */
static bool decode(moraine_engine *engine) {
    const moraine_plan *plan = &engine->plan;
    mr_batch_item parts[MR_DECODE_ROWS];
    uint32_t count = 0;
    for (moraine_job *job = engine->jobs; job; job = job->next)
        if (is_ready(job) && fits_decode_pass(job) &&
            make_room(job, MR_MIN(job->count + plan->spec - 1, plan->max_context)))
            parts[count++] = (mr_batch_item){.job = job};
    if (count == 0) {
        engine->chunk_budget.owed = 0;
        return false;
    }
    uint32_t rows = count;
    bool only_answers = true;
    for (mr_batch_item *part = parts; part < parts + count; part++) {
        only_answers &= mr_job_left(part->job) == 1;
        part->committed =
            MR_MIN(stretch(part->job, part->job->slot->seq.count), 1 + mr_decode_rows(plan) - rows);
        rows += part->committed - 1;
    }

    const double start = mr_seconds();
    mr_speculate_propose(engine, parts, count);
    const double drafted = mr_seconds();
    if (!mr_batch_run(engine, parts, count))
        return true;
    const double end = mr_seconds();
    for (const mr_batch_item *part = parts; part < parts + count; part++) {
        mr_speculate_learn(engine, part);
        rows += part->drafts;
    }
    if (only_answers)
        mr_tuner_pass_ran(&engine->tuner, rows, end - drafted);
    mr_budget_decode_ran(&engine->chunk_budget, end - start);
    return true;
}

static bool waits_for_a_thread(const moraine_engine *engine) {
    for (const moraine_job *job = engine->jobs; job; job = job->next)
        if (job->suspended || mr_job_pictures_is_decoding(&job->pictures))
            return true;
    return false;
}

bool moraine_engine_step(moraine_engine *engine) {
    mr_engine_backend(engine);
    mr_watch_poll(engine);
    mr_slots_flush_idle(&engine->slots);
    if (!engine->jobs)
        return false;
    admit(engine);
    if (!read_prompt(engine) && !decode(engine) && waits_for_a_thread(engine))
        mr_sleep(NAP_SECONDS);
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
    if (result)
        *result = &engine->result;
    const moraine_error *failure = &engine->result.error;
    return failure->status == MORAINE_OK ? MORAINE_OK
                                         : mr_fail(error, failure->status, "%s", failure->message);
}
