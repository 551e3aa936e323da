/* The hash table of frames, and the search among a shape's sorted words. */
#include "grammar/stacks.h"

#include "base/hash.h"

#include <stdlib.h>

_Static_assert(sizeof(mr_frame) == 48 && sizeof(mr_number_parser) == 24, "frames are compared as bytes");

/* The slot of the frame's number, or the empty one where that belongs. */
static uint32_t *slot_of(const mr_stacks *s, const mr_frame *frame) {
    uint64_t words[sizeof *frame / sizeof(uint64_t)], hash = 0;
    memcpy(words, frame, sizeof words);
    for (size_t i = 0; i < sizeof words / sizeof *words; i++)
        hash = (hash ^ hash >> 32 ^ words[i]) * MR_RANDOM_STEP;
    uint32_t mask = 2 * s->capacity - 1, slot = (uint32_t)(hash >> 32) & mask;
    while (s->table[slot] && memcmp(&s->frames[s->table[slot]], words, sizeof words) != 0)
        slot = (slot + 1) & mask;
    return &s->table[slot];
}

static bool grow(mr_stacks *s) {
    uint32_t capacity = s->capacity ? 2 * s->capacity : 256;
    mr_frame *frames = realloc(s->frames, capacity * sizeof *frames);
    uint32_t *table = calloc(2 * (size_t)capacity, sizeof *table);
    s->frames = frames ? frames : s->frames;
    if (!frames || !table) {
        free(table);
        return false;
    }
    free(s->table);
    s->table = table;
    s->capacity = capacity;
    s->frames[MR_FRAME_DONE] = (mr_frame){0};
    s->count += s->count == 0;
    for (uint32_t number = 1; number < s->count; number++)
        *slot_of(s, &s->frames[number]) = number;
    return true;
}

uint32_t mr_stacks_intern(mr_stacks *stacks, const mr_frame *frame) {
    stacks->failed = stacks->failed || (stacks->count == stacks->capacity && !grow(stacks));
    if (stacks->failed)
        return MR_FRAME_DONE;
    uint32_t *slot = slot_of(stacks, frame);
    if (!*slot) {
        stacks->frames[stacks->count] = *frame;
        *slot = stacks->count++;
    }
    return *slot;
}

void mr_stacks_add(mr_stacks *stacks, uint32_t number) {
    for (uint32_t i = 0; i < stacks->found_count; i++)
        if (stacks->found[i] == number)
            return;
    if (stacks->found_count < MR_MAX_STACKS && !stacks->failed)
        stacks->found[stacks->found_count++] = number;
}

void mr_stacks_free(mr_stacks *stacks) {
    free(stacks->frames);
    free(stacks->table);
    *stacks = (mr_stacks){0};
}

/* The first entry of the range whose next byte is at least `byte`. One that has ended comes before all. */
static uint32_t first_from(const mr_frame *frame, unsigned byte) {
    uint32_t low = frame->low, high = frame->high;
    while (low < high) {
        uint32_t middle = low + (high - low) / 2;
        mr_text text = frame->shape->entries[middle].text;
        if (text.length <= frame->offset || (uint8_t)text.data[frame->offset] < byte)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

bool mr_frame_narrow(mr_frame *frame, uint8_t byte) {
    frame->low = first_from(frame, byte);
    frame->high = first_from(frame, byte + 1U);
    frame->offset++;
    if (frame->low == frame->high)
        frame->low = frame->high = frame->offset = 0;
    return frame->high;
}
