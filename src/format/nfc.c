/* utf8proc decomposes and composes, but the combining marks are put in order here: its own sort takes time
 * quadratic in the length of a run of marks. */
#include "format/nfc.h"

#include "base/work.h"

#include <stdlib.h>
#include <utf8proc.h>

enum { MAX_DECOMPOSITION = 4, SHORT_RUN = 16, SMALL_BYTES = 1 << 16 };

static int combining_class(int32_t code) {
    return code < 0x300 ? 0 : utf8proc_get_property(code)->combining_class;
}

/* A stable sort by combining class. `spare` has room for `count`. */
static void sort_marks(int32_t *marks, size_t count, int32_t *spare) {
    if (count <= SHORT_RUN) {
        for (size_t i = 1; i < count; i++) {
            int32_t mark = marks[i];
            size_t at = i;
            for (; at > 0 && combining_class(marks[at - 1]) > combining_class(mark); at--)
                marks[at] = marks[at - 1];
            marks[at] = mark;
        }
        return;
    }
    size_t starts[257] = {0};
    for (size_t i = 0; i < count; i++)
        starts[combining_class(marks[i]) + 1]++;
    for (size_t i = 1; i < 257; i++)
        starts[i] += starts[i - 1];
    for (size_t i = 0; i < count; i++)
        spare[starts[combining_class(marks[i])]++] = marks[i];
    memcpy(marks, spare, count * sizeof *marks);
}

/* With `codes` NULL it only counts. */
static size_t decompose(mr_text text, int32_t *codes) {
    size_t count = 0;
    while (text.length && mr_work_step(2)) {
        int32_t code, parts[MAX_DECOMPOSITION];
        text = mr_text_skip(text, mr_utf8_next(text, &code));
        count += (size_t)utf8proc_decompose_char(code, codes ? codes + count : parts, MAX_DECOMPOSITION,
                                                 UTF8PROC_DECOMPOSE, NULL);
    }
    return count;
}

static bool append_normalised(mr_buffer *out, mr_text text) {
    size_t count = decompose(text, NULL);
    const size_t room = (count + MAX_DECOMPOSITION) * 2 * sizeof(int32_t);
    int32_t *codes = room <= SMALL_BYTES || mr_work_reserve(room) ? calloc(room, 1) : NULL;
    if (!codes || decompose(text, codes) != count || !mr_work_step(count)) {
        free(codes);
        return false;
    }
    for (size_t start = 0, end = 0; start < count; start = ++end) {
        while (end < count && combining_class(codes[end]))
            end++;
        sort_marks(codes + start, end - start, codes + count);
    }
    utf8proc_ssize_t bytes =
        utf8proc_reencode(codes, (utf8proc_ssize_t)count, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    if (bytes >= 0)
        mr_buffer_append(out, (mr_text){(const char *)codes, (size_t)bytes});
    free(codes);
    if (room > SMALL_BYTES)
        mr_work_release(room);
    return bytes >= 0;
}

/* No character before U+0300 changes, or joins the one before it. Nor does U+11A7, and a segment must end
 * there, since utf8proc 2.8 drops it after a Hangul syllable. */
static bool starts_segment(int32_t code) {
    return code < 0x300 || code == 0x11a7;
}

static bool starts_with_ascii_word(mr_text text) {
    uint64_t word = UINT64_MAX;
    if (text.length >= sizeof word)
        memcpy(&word, text.data, sizeof word);
    return !(word & 0x8080808080808080U);
}

moraine_status mr_nfc_append(mr_buffer *out, mr_text text, moraine_error *error) {
    size_t written = 0, segment = 0;
    bool may_change = false; /* the segment that is open */
    for (size_t at = 0, size = 1; at <= text.length; at += size) {
        if (at % 1024 < size && !mr_work_step(512))
            return mr_fail_cancelled(error);
        int32_t code = 0;
        size = at < text.length ? mr_utf8_next(mr_text_skip(text, at), &code) : 1;
        if (!starts_segment(code)) {
            may_change = true;
            continue;
        }
        if (may_change) {
            mr_buffer_append(out, (mr_text){text.data + written, segment - written});
            out->failed |= !append_normalised(out, (mr_text){text.data + segment, at - segment});
            written = at;
        }
        segment = at;
        may_change = false;
        if (starts_with_ascii_word(mr_text_skip(text, at)))
            size = sizeof(uint64_t);
    }
    mr_buffer_append(out, mr_text_skip(text, written));
    return out->failed ? mr_fail_memory(error, "normalising text") : MORAINE_OK;
}
