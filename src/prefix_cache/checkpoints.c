/* Where the prefix cache takes checkpoints, how it thins them out, and its eviction score. */
#include "prefix_cache/checkpoints.h"

#include "backend/backend.h"
#include "base/hash.h"
#include "base/numbers.h"

#include <stdlib.h>
#include <string.h>

enum {
    TAIL_REACH = 8,      /* a tail fits a decode pass */
    CLOSING = 2,         /* tokens between a message and the next turn */
    MIN_GAIN = 256,      /* tokens that a checkpoint must save the next prompt */
    MIN_GPU_GAIN = 1024, /* the same on a GPU, for one that no prompt has asked for yet */
    TURN_REACH = 32,     /* a fork moves this far back to the start of its turn, which more prompts share */
    STRIDE = 2048,       /* between periodic checkpoints */
    SLACK = 256,         /* tokens that an edit may cost beyond its distance */
    KEPT_LAST = 3,       /* a reply, the prompt before it, and the turn before that */
    COMPARED = 256,      /* tokens in one memcmp */
};

/* The last `token` among the `reach` before `end`, or else `otherwise`. */
static uint32_t find_back(const moraine_token *prompt, uint32_t end, uint32_t reach, moraine_token token,
                          uint32_t otherwise) {
    for (uint32_t at = end; at > end - MR_MIN(reach, end); at--)
        if (prompt[at - 1] == token)
            return at - 1;
    return otherwise;
}

static uint32_t find_tail(mr_boundary_tokens boundaries, const moraine_token *prompt, uint32_t count) {
    return find_back(prompt, count, TAIL_REACH, boundaries.think, count - 1);
}

/* A message is whole only if the start of the next is known too: a prompt may put one anywhere. */
uint32_t mr_boundary_before(mr_boundary_tokens boundaries, const moraine_token *prompt, uint32_t known) {
    const uint32_t over = known % MR_PAGE_TOKENS;
    return find_back(prompt, known, over, boundaries.turn, known - over);
}

bool mr_is_boundary(mr_boundary_tokens boundaries, const moraine_token *prompt, uint32_t count,
                    uint32_t position) {
    for (uint32_t at = position + CLOSING; at <= position + CLOSING + 1 && at < count; at++)
        if (prompt[at] == boundaries.turn)
            return true;
    return position % MR_PAGE_TOKENS == 0 || position >= find_tail(boundaries, prompt, count);
}

uint64_t mr_lookahead_hash(mr_boundary_tokens boundaries, const moraine_token *prompt, uint32_t count,
                           uint32_t position) {
    uint32_t end = position;
    while (end < count && end % MR_PAGE_TOKENS && prompt[end++] != boundaries.turn)
        continue;
    return end > position ? mr_hash_bytes(prompt + position, (end - position) * sizeof *prompt) | 1 : 0;
}

static bool pays(mr_checkpoint_positions positions, uint32_t start, uint32_t fork) {
    return fork >= start + MIN_GAIN && (fork < positions.system || fork >= positions.system + MIN_GAIN);
}

mr_checkpoint_positions mr_checkpoints_plan(mr_boundary_tokens boundaries, const moraine_token *prompt,
                                            uint32_t count, uint32_t start, uint32_t known) {
    mr_checkpoint_positions positions = {.tail = find_tail(boundaries, prompt, count)};
    uint32_t last_turn = find_back(prompt, count, count, boundaries.turn, 0), second_turn = 1;
    while (second_turn < last_turn && prompt[second_turn] != boundaries.turn)
        second_turn++;
    if (second_turn < last_turn && second_turn >= start + MIN_GAIN)
        positions.system = second_turn;

    const uint32_t whole = mr_boundary_before(boundaries, prompt, known);
    const uint32_t fork =
        whole % MR_PAGE_TOKENS ? whole : find_back(prompt, whole, TURN_REACH, boundaries.turn, whole);
    const bool is_repeat =
        whole >= positions.tail || (whole >= last_turn && positions.tail - last_turn <= TURN_REACH);
    if (!is_repeat && pays(positions, start, fork))
        positions.fork = fork;
    return positions;
}

void mr_checkpoints_add_page(mr_checkpoint_positions *positions, uint32_t start, bool on_gpu) {
    const uint32_t page = positions->tail - positions->tail % MR_PAGE_TOKENS;
    if (on_gpu && page < start + MIN_GPU_GAIN)
        return;
    if (!positions->fork && page < positions->tail && pays(*positions, start, page))
        positions->fork = page;
}

uint32_t mr_checkpoints_next(mr_checkpoint_positions positions, uint32_t position, uint32_t end) {
    const uint32_t all[] = {positions.system, positions.fork, positions.tail};
    for (size_t i = 0; i < MR_COUNT(all); i++)
        if (all[i] > position)
            end = MR_MIN(end, all[i]);
    return end;
}

/* Whether an edit between two checkpoints would cost too much with none between them. */
static bool too_far_apart(uint32_t before, uint32_t after, uint32_t end) {
    return after - before > end - after + SLACK;
}

bool mr_checkpoints_due(uint32_t last, uint32_t position, uint32_t next, uint32_t end) {
    return position - last >= STRIDE && too_far_apart(last, next, end);
}

static int compare_positions(const void *a, const void *b) {
    uint32_t x = ((const mr_checkpoint_ref *)a)->position, y = ((const mr_checkpoint_ref *)b)->position;
    return (x > y) - (x < y);
}

void mr_checkpoints_thin(mr_checkpoint_ref *refs, size_t count) {
    qsort(refs, count, sizeof *refs, compare_positions);
    uint32_t before = 0;
    for (size_t i = 0; i < count; i++) {
        refs[i].gain = refs[i].position - before;
        refs[i].redundant = i + KEPT_LAST < count && refs[i].purpose != MR_FOR_SHARING &&
                            !too_far_apart(before, refs[i + 1].position, refs[count - 1].position);
        if (!refs[i].redundant)
            before = refs[i].position;
    }
}

double mr_checkpoints_score(mr_purpose purpose, uint32_t gain, uint64_t bytes, uint64_t age) {
    static const double weights[] = {[MR_FOR_EDITS] = 1, [MR_FOR_NEXT_TURN] = 8, [MR_FOR_SHARING] = 16};
    return weights[purpose] * gain / (double)bytes / (double)(age + 1);
}

uint32_t mr_common_prefix(const moraine_token *a, uint32_t a_count, const moraine_token *b,
                          uint32_t b_count) {
    uint32_t limit = MR_MIN(a_count, b_count), same = 0;
    while (limit - same >= COMPARED && memcmp(a + same, b + same, COMPARED * sizeof *a) == 0)
        same += COMPARED;
    while (same < limit && a[same] == b[same])
        same++;
    return same;
}
