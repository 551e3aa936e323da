/* A job's life: from the request, through the sampling of each token, to the result. */
#include "engine/job.h"

#include "base/abi.h"
#include "base/sha256.h"
#include "sampling/params.h"

#include <stdlib.h>
#include <string.h>

/* A client can dictate a reply's tokens through a mask. After this many without one, it no longer chooses
 * where the state ends. */
enum { MIN_UNMASKED_RUN = 8 };

static moraine_status check_request(const moraine_engine *engine, moraine_request *own,
                                    moraine_sampling *sampling, const moraine_request *request,
                                    moraine_error *error) {
    MR_TRY(mr_sized_read(own, request, "moraine_request", error));
    MR_TRY(mr_sized_read(sampling, own->sampling, "moraine_sampling", error));
    MR_TRY(mr_sampling_check(sampling, error));
    if (own->prompt_count == 0)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "the prompt is empty: give at least one token");
    return mr_tokens_check(engine, 0, own->prompt, own->prompt_count, error);
}

static moraine_status make_salt(moraine_engine *engine, const moraine_request *request, mr_salt *salt,
                                moraine_error *error) {
    *salt = (mr_salt){.low = request->no_cache ? ++engine->slots.transient_salts : 0};
    if (request->no_cache || !request->cache_salt_bytes)
        return MORAINE_OK;
    uint8_t digest[MR_SHA256_BYTES];
    if (!request->cache_salt)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "`cache_salt` is NULL, but has a size: give its bytes");
    if (!mr_sha256_of(request->cache_salt, request->cache_salt_bytes, digest))
        return mr_fail_memory(error, "a request");
    memcpy(salt, digest, sizeof *salt);
    salt->high |= 1;
    return MORAINE_OK;
}

/* Whether the prompt's last turn is only the template's assistant header, with no text of the client's. */
static bool has_generation_prompt(const moraine_engine *engine, const moraine_token *prompt, size_t count) {
    static const char opening[] = "assistant\n<think>\n\n</think>\n\n";
    size_t first = count, spelt = 0;
    while (first > 0 && count - first < sizeof opening && prompt[first - 1] != engine->boundaries.turn)
        first--;
    if (first == 0 || prompt[first - 1] != engine->boundaries.turn)
        return false;
    for (size_t length; first < count; first++, spelt += length) {
        const char *text = moraine_token_text(engine->model, prompt[first], &length);
        if (!length || length >= sizeof opening - spelt || memcmp(text, opening + spelt, length) != 0)
            return false;
    }
    return spelt >= strlen("assistant\n");
}

moraine_status moraine_job_start(moraine_engine *engine, const moraine_request *request, moraine_job **job,
                                 moraine_error *error) {
    *job = NULL;
    MR_TRY(mr_engine_require_loaded(engine, error));
    moraine_request own = MORAINE_REQUEST_INIT;
    moraine_sampling sampling = MORAINE_SAMPLING_INIT;
    MR_TRY(check_request(engine, &own, &sampling, request, error));
    mr_salt salt;
    MR_TRY(make_salt(engine, &own, &salt, error));
    size_t capacity = (size_t)engine->plan.max_context + MR_DECODE_ROWS;
    moraine_job *created = malloc(sizeof *created + capacity * sizeof(moraine_token));
    if (!created)
        return mr_fail_memory(error, "a request");
    *created =
        (moraine_job){.engine = engine,
                      .request = own,
                      .sampling = sampling,
                      .salt = salt,
                      .has_generation_prompt = has_generation_prompt(engine, own.prompt, own.prompt_count),
                      .queued_at = mr_seconds(),
                      .result = {.prompt_tokens = own.prompt_count},
                      .count = (uint32_t)own.prompt_count};
    created->request.prompt = memcpy(created->tokens, own.prompt, own.prompt_count * sizeof *own.prompt);
    created->request.sampling = &created->sampling;
    created->request.cache_salt = NULL;
    moraine_status status =
        mr_job_pictures_open(&created->pictures, engine->model, &own, created->tokens, error);
    if (status != MORAINE_OK) {
        mr_job_pictures_free(&created->pictures);
        free(created);
        return status;
    }

    moraine_job **link = &engine->jobs;
    while (*link)
        link = &(*link)->next;
    *job = *link = created;
    return MORAINE_OK;
}

/* A raw prompt may start a turn in the middle of a message. */
static uint32_t if_aligned(const moraine_job *job, uint32_t position) {
    const bool aligned =
        position % MR_PAGE_TOKENS == 0 ||
        (position >= 2 && mr_tokenizer_is_stop(job->engine->model->tokenizer, job->tokens[position - 2]));
    return aligned ? position : 0;
}

static bool ends_inside_message(const moraine_job *job) {
    return job->request.untrusted && !job->has_generation_prompt;
}

void mr_job_plan_checkpoints(moraine_job *job, uint32_t known) {
    const mr_boundary_tokens boundaries = job->engine->boundaries;
    mr_seq_state *seq = &job->slot->seq;
    uint32_t last_turn = job->count - 1;
    while (job->has_generation_prompt && job->tokens[last_turn] != boundaries.turn)
        last_turn--;
    const bool all_messages = job->has_generation_prompt && known > last_turn;
    const uint32_t whole = all_messages ? job->count : mr_boundary_before(boundaries, job->tokens, known);
    job->result.reused_tokens = seq->count;
    job->result.known_tokens = MR_MAX(whole, seq->count);
    seq->unaligned_from = 0;
    if (!job->engine->slots.snapshots.budget || job->request.no_cache)
        return;
    job->checkpoints = mr_checkpoints_plan(boundaries, job->tokens, job->count, seq->count, known);
    if (!job->request.untrusted)
        return;
    job->checkpoints.system = if_aligned(job, job->checkpoints.system);
    job->checkpoints.fork = if_aligned(job, job->checkpoints.fork);
    if (ends_inside_message(job)) {
        mr_checkpoints_add_page(&job->checkpoints, seq->count, mr_engine_has_gpu(job->engine));
        seq->unaligned_from = MR_MAX(job->checkpoints.tail, 1);
    }
}

void mr_job_commit_held(moraine_job *job) {
    const uint32_t rows = job->held;
    job->held = 0;
    if (!rows || job->slot->invalid)
        return;
    mr_seq_state *seq = &job->slot->seq;
    const uint32_t after_sampling = seq->unaligned_from;
    seq->unaligned_from = ends_inside_message(job) ? seq->count : 0;
    const bool shared = seq->count == job->checkpoints.system || seq->count == job->checkpoints.fork;
    mr_slots_checkpoint(&job->engine->slots, job->slot, shared ? MR_FOR_SHARING : MR_FOR_NEXT_TURN);
    seq->unaligned_from = after_sampling;
    job->engine->backend->ops->state_accept(job->engine->backend, seq->state, rows);
    memcpy(seq->tokens + seq->count, job->tokens + seq->count, rows * sizeof *job->tokens);
    seq->count += rows;
}

void mr_job_begin(moraine_job *job) {
    job->begun = true;
    job->begun_at = mr_seconds();
    job->before = *moraine_engine_stats(job->engine);
}

void mr_job_report(moraine_job *job) {
    const moraine_request *request = &job->request;
    job->reported = true;
    if (request->progress &&
        !request->progress(request->user, job->slot->seq.count + job->held, request->prompt_count))
        mr_job_end(job, MORAINE_FINISH_CANCELLED);
}

void mr_job_end(moraine_job *job, moraine_finish finish) {
    if (!job->ending)
        job->result.finish = finish;
    job->ending = true;
}

void mr_job_fail(moraine_job *job, const moraine_error *error) {
    if (!job->ending)
        job->result.error = *error;
    mr_job_end(job, MORAINE_FINISH_ERROR);
}

mr_sampler_context mr_job_sampler_context(const moraine_job *job) {
    const moraine_request *request = &job->request;
    return (mr_sampler_context){.tokens = job->tokens,
                                .count = job->count,
                                .prompt_count = request->prompt_count,
                                .allowed = request->allowed ? request->allowed(request->user) : NULL};
}

void mr_job_append(moraine_job *job, moraine_token token, bool masked, const float *logits) {
    const moraine_request *request = &job->request;
    const moraine_engine *engine = job->engine;
    if (request->revise)
        token = request->revise(request->user, token);
    /* The state that the pass leaves has not processed this token. */
    const bool unaligned = request->untrusted && job->unmasked_run < MIN_UNMASKED_RUN;
    job->slot->seq.unaligned_from = unaligned ? (uint32_t)request->prompt_count : 0;
    job->unmasked_run = masked ? 0 : job->unmasked_run + 1;
    job->tokens[job->count++] = token;
    if (job->result.generated_tokens++ == 0)
        job->first_token_at = mr_seconds();
    if (request->on_logits)
        request->on_logits(request->user, logits);
    bool wants_more = !request->on_token || request->on_token(request->user, token);
    if (!request->ignore_stop && mr_tokenizer_is_stop(engine->model->tokenizer, token))
        mr_job_end(job, MORAINE_FINISH_STOP);
    else if (!wants_more)
        mr_job_end(job, MORAINE_FINISH_CANCELLED);
    else if (job->result.generated_tokens == request->max_new)
        mr_job_end(job, MORAINE_FINISH_LENGTH);
    else if (job->count > engine->plan.max_context)
        mr_job_end(job, MORAINE_FINISH_CONTEXT);
}

static void complete_result(moraine_job *job) {
    moraine_result *result = &job->result;
    if (!job->begun)
        mr_job_begin(job);
    const double now = mr_seconds(), first_token_at = result->generated_tokens ? job->first_token_at : now;
    result->wait_seconds = job->begun_at - job->queued_at;
    result->prompt_seconds = first_token_at - job->begun_at;
    result->generate_seconds = now - first_token_at;
    result->pictures_encoded = job->pictures.encoded;
    const moraine_stats *after = moraine_engine_stats(job->engine);
    result->expert_hits = after->expert_hits - job->before.expert_hits;
    result->expert_misses = after->expert_misses - job->before.expert_misses;
    result->expert_file_reads = after->expert_file_reads - job->before.expert_file_reads;
}

void mr_job_finish(moraine_job *job) {
    moraine_engine *engine = job->engine;
    mr_job_commit_held(job);
    complete_result(job);
    moraine_job **link = &engine->jobs;
    while (*link != job)
        link = &(*link)->next;
    *link = job->next;
    const mr_prefix_query own = mr_job_query(job);
    if (job->request.no_cache)
        mr_snapshots_drop_prefixes(&engine->slots.snapshots, &own);
    if (job->slot)
        mr_slots_release(&engine->slots, job->slot);
    job->slot = NULL;
    mr_job_pictures_free(&job->pictures);
    job->finished = true;
}

const moraine_result *moraine_job_result(const moraine_job *job) {
    return job->finished ? &job->result : NULL;
}

void moraine_job_cancel(moraine_job *job) {
    if (job->finished)
        return;
    mr_engine_backend(job->engine);
    mr_job_end(job, MORAINE_FINISH_CANCELLED);
    mr_job_finish(job);
}

void moraine_job_free(moraine_job *job) {
    if (job)
        moraine_job_cancel(job);
    free(job);
}
