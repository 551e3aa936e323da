/* One Knuth-Morris-Pratt matcher for each stop string. */
#include "chat/stops.h"

#include "base/numbers.h"

enum { MAX_STOPS = 256, MAX_BYTES = 1 << 16 };

struct mr_stop {
    mr_text text;
    uint32_t *fallback; /* for each count of matched bytes, the next smaller one that holds too */
    uint32_t matched;
};

static uint32_t extend(const struct mr_stop *stop, uint32_t matched, char byte) {
    while (matched && stop->text.data[matched] != byte)
        matched = stop->fallback[matched];
    return matched + (stop->text.data[matched] == byte);
}

moraine_status mr_stops_make(mr_arena *arena, const mr_text *texts, size_t count, mr_stops *stops,
                             moraine_error *error) {
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += texts[i].length;
    if (count > MAX_STOPS || bytes > MAX_BYTES)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "there are %zu stop strings of %zu bytes in all; the limits are %d and %d", count,
                       bytes, MAX_STOPS, MAX_BYTES);
    *stops = (mr_stops){.list = mr_arena_take(arena, count, sizeof *stops->list), .count = count};
    if (!stops->list)
        return mr_fail_memory(error, "the stop strings");
    for (size_t i = 0; i < count; i++) {
        struct mr_stop *stop = &stops->list[i];
        stop->text = mr_arena_copy(arena, texts[i]);
        stop->fallback = mr_arena_take(arena, texts[i].length + 1, sizeof *stop->fallback);
        if (!stop->text.data || !stop->fallback)
            return mr_fail_memory(error, "the stop strings");
        for (size_t at = 1; at < stop->text.length; at++)
            stop->fallback[at + 1] = extend(stop, stop->fallback[at], stop->text.data[at]);
    }
    return MORAINE_OK;
}

/* What is held always starts one of the strings, so it needs no copy. */
bool mr_stops_take(mr_stops *stops, char byte, mr_text_events *out, size_t *which) {
    mr_text longest = {0}, match = {0};
    for (size_t i = 0; i < stops->count; i++) {
        struct mr_stop *stop = &stops->list[i];
        if (!stop->text.length)
            continue;
        stop->matched = extend(stop, stop->matched, byte);
        if (stop->matched > longest.length)
            longest = (mr_text){stop->text.data, stop->matched};
        if (stop->matched == stop->text.length && stop->matched > match.length) {
            match = stop->text;
            *which = i;
        }
    }
    size_t kept = match.length ? match.length : longest.length;
    mr_text_events_add(out, (mr_text){stops->held.data, stops->held.length + 1 - MR_MAX(kept, (size_t)1)});
    if (!kept)
        mr_text_events_add(out, (mr_text){&byte, 1});
    stops->held = match.length ? (mr_text){0} : longest;
    return match.length;
}

void mr_stops_release(mr_stops *stops, mr_text_events *out) {
    mr_text_events_add(out, stops->held);
    stops->held = (mr_text){0};
    for (size_t i = 0; i < stops->count; i++)
        stops->list[i].matched = 0;
}
