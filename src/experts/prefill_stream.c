/* The cache misses of a prefill pass, which picks nearly every expert. They stream over PCIe through a ring
 * of buffers in the VRAM pool, while the GPU computes. The likeliest are prefetched during the layer before,
 * and the rest follow once the routing is known. The CPU takes those with the fewest rows. */
#include "experts/internal.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

/* The ring must keep PCIe busy from one layer's experts to the next one's, which takes longer the more rows
 * there are. But the experts that it evicts have to be uploaded again afterwards. */
#define BUFFER_BYTES_PER_ROW 14000
#define MIN_BUFFER_BYTES (16 * MR_MIB)
#define MAX_BUFFER_BYTES (96 * MR_MIB)
/* The rows that must be expected to pick an expert for it to be prefetched: if it is not pinned, and so far
 * slower to fetch on demand; and as a guess (policy/prefetch.h). */
#define UNPINNED_ROWS 1.f
#define GUESS_ROWS 0.125f

enum { FIRST_UPLOADS = 4 }; /* keep PCIe busy while the CPU's share is started */
enum { RANKS = 1 << 20 };   /* among the experts to prefetch */
#define SORT_LAST                                                                                            \
    (UINT32_MAX / MR_MAX_EXPERTS * MR_MAX_EXPERTS - MR_MAX_EXPERTS) /* sorts after every count of rows */

/* Experts of one layer, by their indices in it. */
typedef struct list {
    uint32_t count, sent;
    uint32_t indices[MR_MAX_EXPERTS];
} list;

static uint64_t buffer_bytes(const mr_weights *weights, uint32_t rows) {
    uint64_t largest = mr_largest_expert(weights);
    uint64_t bytes =
        MR_MIN(MR_MAX((uint64_t)rows * BUFFER_BYTES_PER_ROW, MIN_BUFFER_BYTES), MAX_BUFFER_BYTES);
    return largest * MR_MAX(1, MR_MIN(bytes / MR_MAX(largest, 1), weights->dims.experts / 8));
}

uint64_t mr_prefill_stream_measure(const mr_weights *weights, uint32_t rows) {
    return MR_STREAM_BUFFERS * buffer_bytes(weights, rows);
}

static mr_stream_buffer *buffer_at(mr_prefill_stream *prefill, uint32_t place) {
    return &prefill->ring[(prefill->head + place) % MR_STREAM_BUFFERS];
}

static void take_timing(mr_experts *e, mr_stream_buffer *buffer) {
    if (!buffer->bytes || !mr_event_done(buffer->filled))
        return;
    const double seconds = mr_event_seconds(buffer->started, buffer->filled);
    if (seconds > 0) /* or else the driver's timings are not to be trusted */
        mr_split_observe_copy(e->split, buffer->bytes, seconds);
    buffer->bytes = 0;
}

/* Starts to upload the list's unsent experts before place `end`, as far as the ring has room. */
static moraine_status upload(mr_experts *e, uint32_t layer, list *experts, uint32_t end,
                             moraine_error *error) {
    mr_prefill_stream *prefill = &e->prefill;
    const uint64_t bytes = mr_bytes_in_layer(e->weights, layer);
    while (experts->sent < end && prefill->pending < MR_STREAM_BUFFERS) {
        mr_stream_buffer *buffer = buffer_at(prefill, prefill->pending++);
        buffer->count = MR_MIN(end - experts->sent, (uint32_t)(prefill->buffer_bytes / bytes));
        bool pinned = true;
        for (uint32_t i = 0; i < buffer->count; i++) {
            const uint32_t index = experts->indices[experts->sent++];
            const uint32_t expert = layer * e->weights->dims.experts + index;
            const mr_vram_slot *slot = prefill->keep_in[index];
            buffer->uploads[i] = (mr_upload){expert, slot ? slot->address : buffer->address + i * bytes};
            pinned = pinned && mr_store_host_copy(e->store, expert)->mapped;
        }
        buffer->bytes = pinned ? buffer->count * bytes : 0; /* or else it would time the disk */
        prefill->waited |= !pinned;
        mr_stream_wait(e->copies, buffer->consumed);
        mr_event_record(buffer->started, e->copies);
        MR_TRY(mr_uploader_send(e->uploader, e->copies, buffer->uploads, buffer->count, error));
        mr_event_record(buffer->filled, e->copies);
        for (uint32_t i = 0; i < buffer->count; i++)
            mr_keep_streamed(e, buffer->uploads[i].expert);
    }
    return MORAINE_OK;
}

static int ascending(const void *left, const void *right) {
    uint32_t x = *(const uint32_t *)left, y = *(const uint32_t *)right;
    return (x > y) - (x < y);
}

/* Sorts keys of the form rank * MR_MAX_EXPERTS + index, and leaves their indices. */
static void sort_by_rank(list *experts) {
    qsort(experts->indices, experts->count, sizeof *experts->indices, ascending);
    for (uint32_t i = 0; i < experts->count; i++)
        experts->indices[i] %= MR_MAX_EXPERTS;
}

static float expected_rows(const mr_experts *e, uint32_t expert) {
    return mr_ranking_probability(e->ranking, expert) * (float)e->prefill.rows;
}

static moraine_status prefetch(mr_experts *e, uint32_t layer, moraine_error *error) {
    mr_prefill_stream *prefill = &e->prefill;
    const mr_dims *dims = &e->weights->dims;
    if (layer == dims->layers || !prefill->workspace || e->cpu_only)
        return MORAINE_OK;
    mr_prefetch *policy = &prefill->prefetch;
    list likely = {0};
    uint32_t sure = 0;
    for (uint32_t index = 0, expert = layer * dims->experts; index < dims->experts; index++, expert++) {
        if (mr_gpu_resident(e, expert))
            continue;
        const float expected = expected_rows(e, expert);
        const bool pinned = mr_store_host_copy(e->store, expert)->mapped;
        if (expected < (pinned ? GUESS_ROWS : UNPINNED_ROWS))
            continue;
        sure += !pinned || expected >= policy->sure_rows;
        const float rank =
            RANKS * GUESS_ROWS / (pinned ? expected : expected * policy->sure_rows / UNPINNED_ROWS);
        likely.indices[likely.count++] = (uint32_t)rank * MR_MAX_EXPERTS + index;
    }
    sort_by_rank(&likely);
    const uint64_t room = MR_STREAM_BUFFERS * (prefill->buffer_bytes / mr_bytes_in_layer(e->weights, layer));
    likely.count = (uint32_t)MR_MIN(MR_MIN(likely.count, sure + policy->guesses), room);
    policy->guesses = likely.count - MR_MIN(sure, likely.count);
    qsort(likely.indices, likely.count, sizeof *likely.indices, ascending);
    return upload(e, layer, &likely, likely.count, error);
}

/* Shows the policy what came of the layer's prefetch. Returns whether that is late. Experts that are
 * not pinned delay it by themselves, so with those the sure ones are not judged. */
static bool judge_prefetch(mr_experts *e, const uint32_t *counts) {
    mr_prefill_stream *prefill = &e->prefill;
    uint32_t sure = 0, unpicked = 0;
    for (uint32_t place = 0; place < prefill->pending && !prefill->waited; place++) {
        const mr_stream_buffer *buffer = buffer_at(prefill, place);
        for (const mr_upload *copy = buffer->uploads; copy < buffer->uploads + buffer->count; copy++) {
            const bool is_sure = expected_rows(e, copy->expert) >= prefill->prefetch.sure_rows;
            sure += is_sure;
            unpicked += is_sure && !counts[copy->expert % e->weights->dims.experts];
        }
    }
    const bool late = prefill->pending && !mr_event_done(buffer_at(prefill, prefill->pending - 1)->filled);
    mr_prefetch_observe(&prefill->prefetch, sure, unpicked, late);
    return late;
}

moraine_status mr_prefill_stream_begin(void *experts, uint32_t rows, moraine_error *error) {
    mr_experts *e = experts;
    mr_prefill_stream *prefill = &e->prefill;
    mr_vram_cache_collect(e, true);
    mr_ram_cache_collect(e, false);
    assert(!prefill->workspace && prefill->pending == 0);
    prefill->rows = rows;
    prefill->layers_run = 0;
    prefill->prefetch = mr_prefetch_start();
    if (mr_all_gpu_resident(e))
        return MORAINE_OK;
    prefill->buffer_bytes = buffer_bytes(e->weights, rows);
    MR_TRY(mr_gpu_pool_alloc(e->gpu, MR_STREAM_BUFFERS * prefill->buffer_bytes, "a prompt's experts",
                             &prefill->workspace, error));
    for (uint32_t i = 0; i < MR_STREAM_BUFFERS; i++)
        prefill->ring[i].address = prefill->workspace + i * prefill->buffer_bytes;
    mr_keep_streamed_begin(e);
    mr_thread_pool_limit(e->threads, mr_thread_pool_threads(e->threads));
    moraine_status status = prefetch(e, 0, error);
    if (status != MORAINE_OK)
        mr_prefill_stream_end(e);
    return status;
}

/* The CPU reads an expert from its RAM slot or from the page cache. One that would be read with direct I/O is
 * in neither. */
static bool suits_cpu(const mr_experts *e, uint32_t expert) {
    return e->cpu_only || !mr_is_on_disk(e, expert) || !mr_size_class_of(e, expert)->count;
}

/* Lists the layer's experts that are picked, but neither in VRAM nor being uploaded: first those that suit
 * the CPU, by their number of rows. */
static void find_missing(mr_experts *e, uint32_t layer, const uint32_t *counts, list *missing) {
    mr_prefill_stream *prefill = &e->prefill;
    const uint32_t experts = e->weights->dims.experts;
    bool coming[MR_MAX_EXPERTS] = {0};
    for (uint32_t place = 0; place < prefill->pending; place++) {
        const mr_stream_buffer *buffer = buffer_at(prefill, place);
        for (uint32_t i = 0; i < buffer->count && buffer->uploads[0].expert / experts == layer; i++)
            coming[buffer->uploads[i].expert % experts] = true;
    }
    for (uint32_t index = 0; index < experts; index++)
        if (counts[index] && !coming[index] && !mr_gpu_resident(e, layer * experts + index))
            missing->indices[missing->count++] =
                (suits_cpu(e, layer * experts + index) ? counts[index] * MR_MAX_EXPERTS : SORT_LAST) + index;
    sort_by_rank(missing);
}

/* Of the prefetch. */
static uint64_t bytes_under_way(mr_prefill_stream *prefill) {
    uint64_t queued = 0;
    for (uint32_t place = 0; place < prefill->pending; place++) {
        const mr_stream_buffer *buffer = buffer_at(prefill, place);
        if (queued || !mr_event_done(buffer->filled))
            queued += queued ? buffer->bytes : buffer->bytes / 2; /* the first has begun */
    }
    return queued;
}

/* Makes tasks of the first of the missing experts, which then count as sent. Returns their picks. */
static uint32_t give_to_cpu(mr_experts *e, uint32_t layer, const uint32_t *counts, list *missing,
                            uint64_t queued) {
    uint32_t rows[MR_MAX_EXPERTS], picks = 0, count = 0;
    for (; count < missing->count && suits_cpu(e, layer * e->weights->dims.experts + missing->indices[count]);
         count++)
        rows[count] = counts[missing->indices[count]];
    if (!count)
        return 0;
    const uint32_t share =
        mr_split_prefill(e->split, mr_bytes_in_layer(e->weights, layer), rows, count, queued);
    for (; missing->sent < share && picks + rows[missing->sent] <= MR_GPU_CPU_PICKS; missing->sent++) {
        mr_expert_task *task = &e->tasks[missing->sent];
        *task = (mr_expert_task){
            .first = picks, .count = rows[missing->sent], .index = missing->indices[missing->sent]};
        mr_store_parts(e->store, layer * e->weights->dims.experts + missing->indices[missing->sent],
                       task->parts);
        picks += task->count;
    }
    return picks;
}

static void run_resident(mr_experts *e, uint32_t layer, const uint32_t *counts, const uint32_t *first_slots) {
    const uint32_t experts = e->weights->dims.experts;
    mr_gpu_expert batch[MR_MAX_EXPERTS];
    uint32_t count = 0;
    for (uint32_t index = 0; index < experts; index++) {
        mr_address address = mr_gpu_resident(e, layer * experts + index);
        if (address)
            batch[count++] = (mr_gpu_expert){address, first_slots[index], counts[index], index};
    }
    mr_gpu_run_experts(e->gpu, batch, count);
}

/* Runs the oldest buffer, together with the next ones that are filled too. A buffer of another layer is left
 * over from a caller that runs single operations. */
static void run_buffers(mr_experts *e, uint32_t layer, const uint32_t *counts, const uint32_t *first_slots) {
    mr_prefill_stream *prefill = &e->prefill;
    mr_stream *compute = mr_gpu_stream(e->gpu);
    const uint32_t experts = e->weights->dims.experts;
    mr_gpu_expert batch[MR_MAX_EXPERTS];
    uint32_t count = 0, taken = 0;
    do {
        const mr_stream_buffer *buffer = buffer_at(prefill, taken++);
        mr_stream_wait(compute, buffer->filled);
        for (const mr_upload *copy = buffer->uploads; copy < buffer->uploads + buffer->count; copy++)
            if (copy->expert / experts == layer)
                batch[count++] = (mr_gpu_expert){copy->to, first_slots[copy->expert % experts],
                                                 counts[copy->expert % experts], copy->expert % experts};
    } while (taken < MR_MIN(prefill->pending, MR_STREAM_BUFFERS / 2) &&
             mr_event_done(buffer_at(prefill, taken)->filled));
    mr_gpu_mark(e->gpu, "waiting for PCIe");
    mr_gpu_run_experts(e->gpu, batch, count);
    for (uint32_t place = 0; place < taken; place++)
        mr_event_record(buffer_at(prefill, place)->consumed, compute);
    assert(taken <= prefill->pending);
    prefill->head = (prefill->head + taken) % MR_STREAM_BUFFERS;
    prefill->pending -= taken;
}

/* The GPU's share of a layer. */
typedef struct gpu_share {
    mr_experts *e;
    uint32_t layer;
    const uint32_t *counts, *first_slots;
    list *missing;
    moraine_error *error;
    moraine_status status;
} gpu_share;

/* Queues its copies and kernels, and the next layer's prefetch. */
static void queue_gpu_share(void *context) {
    gpu_share *s = context;
    mr_experts *e = s->e;
    run_resident(e, s->layer, s->counts, s->first_slots);
    for (uint32_t i = 0; i < MR_STREAM_BUFFERS; i++) /* only now, when the CPU's share need not wait for it */
        take_timing(e, &e->prefill.ring[i]);
    mr_keep_streamed_choose(e, s->layer, s->counts, s->missing->indices + s->missing->sent,
                            s->missing->count - s->missing->sent);
    while ((s->status = upload(e, s->layer, s->missing, s->missing->count, s->error)) == MORAINE_OK &&
           e->prefill.pending)
        run_buffers(e, s->layer, s->counts, s->first_slots);
    if (s->status == MORAINE_OK)
        s->status = prefetch(e, s->layer + 1, s->error);
}

/* Queuing a copy takes a tenth of its own time, so this thread does that while the others compute. */
static moraine_status run_with_cpu(gpu_share *s, uint32_t tasks, uint32_t picks) {
    mr_experts *e = s->e;
    e->prefill.waited = false;
    MR_TRY(upload(e, s->layer, s->missing, MR_MIN(s->missing->sent + FIRST_UPLOADS, s->missing->count),
                  s->error));
    for (uint32_t pick = 0; pick < picks; pick++)
        e->cpu_rows[pick] = pick;
    const mr_cpu_rows rows = mr_gpu_wait_cpu_inputs(e->gpu);
    const double start = mr_seconds();
    mr_cpu_experts_run_beside(e->cpu, &e->weights->layers[s->layer].moe, e->tasks, tasks, e->cpu_rows,
                              rows.in, rows.stride, rows.out, (mr_side_task){queue_gpu_share, s});
    if (!e->prefill.waited)
        mr_split_observe_cpu(e->split, mr_bytes_in_layer(e->weights, s->layer), tasks, picks,
                             mr_seconds() - start);
    mr_gpu_upload_cpu_outputs(e->gpu);
    return s->status;
}

moraine_status mr_prefill_stream_run(void *experts, uint32_t layer, const uint32_t *counts,
                                     moraine_error *error) {
    mr_experts *e = experts;
    const uint32_t total = e->weights->dims.experts;
    memcpy(e->prefill.counts + (size_t)layer * total, counts, total * sizeof *counts);
    e->prefill.layers_run++;
    const bool late = judge_prefetch(e, counts);
    if (e->prefill.waited) /* for the store's readers, which need the processors that the cores leave */
        mr_thread_pool_limit(e->threads, e->cores);

    list missing = {0};
    find_missing(e, layer, counts, &missing);
    const uint64_t queued = late ? bytes_under_way(&e->prefill) : 0;
    const uint32_t cpu_picks = give_to_cpu(e, layer, counts, &missing, queued), tasks = missing.sent;
    if (tasks)
        mr_thread_pool_wake(e->threads);
    /* In the order of their ids, adjacent experts in RAM take one copy. */
    qsort(missing.indices + tasks, missing.count - tasks, sizeof *missing.indices, ascending);

    uint32_t first_slots[MR_MAX_EXPERTS], next = cpu_picks;
    memset(first_slots, 0xff, sizeof first_slots);
    for (uint32_t task = 0; task < tasks; task++)
        first_slots[missing.indices[task]] = e->tasks[task].first;
    for (uint32_t index = 0; index < total; index++) {
        if (first_slots[index] == UINT32_MAX) {
            first_slots[index] = next;
            next += counts[index];
        }
    }
    mr_gpu_place_picks(e->gpu, first_slots, cpu_picks);

    gpu_share share = {e, layer, counts, first_slots, &missing, error, MORAINE_OK};
    if (tasks)
        return run_with_cpu(&share, tasks, cpu_picks);
    queue_gpu_share(&share);
    return share.status;
}

void mr_prefill_stream_end(void *experts) {
    mr_experts *e = experts;
    mr_prefill_stream *prefill = &e->prefill;
    if (prefill->layers_run == e->weights->dims.layers)
        mr_ranking_observe_counts(e->ranking, prefill->counts, prefill->rows);
    e->vram.wait = 2; /* the next pass may give the first token, which swaps must not delay */
    if (!prefill->workspace)
        return;
    mr_stream_sync(e->copies);
    prefill->pending = 0;
    mr_gpu_pool_free(e->gpu);
    prefill->workspace = 0;
}
