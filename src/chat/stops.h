/* Finding stop strings in text that comes a byte at a time, by Knuth, Morris and Pratt's method. What could
 * be the start of one is held back. */
#ifndef MR_CHAT_STOPS_H
#define MR_CHAT_STOPS_H

#include "chat/text_events.h"
#include "grammar/arena.h"

typedef struct mr_stops {
    struct mr_stop *list;
    size_t count;
    mr_text held;
} mr_stops;

/* Empty strings never match. */
moraine_status mr_stops_make(mr_arena *arena, const mr_text *texts, size_t count, mr_stops *stops,
                             moraine_error *error);
/* Adds to `out` what cannot be part of a match. True if the byte ends one: `*which` is then the longest. */
bool mr_stops_take(mr_stops *stops, char byte, mr_text_events *out, size_t *which);
/* Adds what is held, and starts afresh. */
void mr_stops_release(mr_stops *stops, mr_text_events *out);

#endif
