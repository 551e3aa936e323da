/* WebP files, decoded by libwebp. Of an animation, the first frame is read. */
#include "base/numbers.h"
#include "picture/format.h"

#include <string.h>
#include <webp/decode.h>

enum { HEADER_BYTES = 12, FRAME_BYTES = 8 /* a chunk's type and length */ };
enum { ANIMATION_FRAME_HEADER = 16 };
enum { LOSSY = 1, PIECES = 256, LEAST_PIECE = 4096 };

static bool recognises(const uint8_t *bytes, size_t size) {
    return size >= HEADER_BYTES && !memcmp(bytes, "RIFF", 4) && !memcmp(bytes + 8, "WEBP", 4);
}

/* What the library decodes, and its place in the picture. */
typedef struct frame {
    const uint8_t *bytes;
    size_t size, left, top;
} frame;

/* The whole file, unless it has frames. Its chunks have been checked. */
static frame first_frame(const mr_picture_file *file) {
    const uint64_t end = FRAME_BYTES + (uint64_t)mr_read_number(file->bytes + 4, 4, false);
    for (uint64_t at = HEADER_BYTES; at + FRAME_BYTES <= end;) {
        const uint8_t *chunk = file->bytes + at, *header = chunk + FRAME_BYTES;
        const size_t length = mr_read_number(chunk + 4, 4, false);
        if (!memcmp(chunk, "ANMF", 4) && length > ANIMATION_FRAME_HEADER)
            return (frame){header + ANIMATION_FRAME_HEADER, length - ANIMATION_FRAME_HEADER,
                           2 * (size_t)mr_read_number(header, 3, false),
                           2 * (size_t)mr_read_number(header + 3, 3, false)};
        at += FRAME_BYTES + length + length % 2;
    }
    return (frame){.bytes = file->bytes, .size = file->size};
}

static moraine_status inspect(mr_picture_file *file, moraine_error *error) {
    const uint64_t end = FRAME_BYTES + (uint64_t)mr_read_number(file->bytes + 4, 4, false);
    if (end > file->size)
        return mr_fail_damaged(error, file, MR_CUT_SHORT);
    for (uint64_t at = HEADER_BYTES; at + FRAME_BYTES <= end;) {
        const uint8_t *chunk = file->bytes + at;
        const uint64_t length = mr_read_number(chunk + 4, 4, false);
        if (at + FRAME_BYTES + length > end)
            return mr_fail_damaged(error, file, MR_CUT_SHORT);
        if (!memcmp(chunk, "EXIF", 4))
            mr_read_exif(file, chunk + FRAME_BYTES, length);
        at += FRAME_BYTES + length + length % 2;
    }
    WebPBitstreamFeatures features;
    if (WebPGetFeatures(file->bytes, file->size, &features) != VP8_STATUS_OK)
        return mr_fail_damaged(error, file, "its header is wrong");
    file->width = (uint32_t)features.width;
    file->height = (uint32_t)features.height;
    const frame first = first_frame(file);
    if (WebPGetFeatures(first.bytes, first.size, &features) != VP8_STATUS_OK || features.has_animation ||
        first.left + (size_t)features.width > file->width ||
        first.top + (size_t)features.height > file->height)
        return mr_fail_damaged(error, file, "it is animated, but has no frame that fits");
    file->decoder_bytes = features.format != LOSSY ? 4 : features.has_alpha ? 5 : 0;
    return MORAINE_OK;
}

/* The library has no callback, so it gets the file in pieces. */
static moraine_status decode(const mr_picture_file *file, uint8_t *rgba, size_t stride,
                             moraine_error *error) {
    const frame first = first_frame(file);
    const size_t offset = stride * first.top + 4 * first.left;
    WebPIDecoder *decoder =
        WebPINewRGB(MODE_RGBA, rgba + offset, stride * file->height - offset, (int)stride);
    if (!decoder)
        return mr_fail_memory(error, "an image");
    const size_t piece = MR_MAX(first.size / PIECES, (size_t)LEAST_PIECE);
    const size_t steps = (size_t)file->width * file->height / mr_divide_up(first.size, piece);
    VP8StatusCode status = VP8_STATUS_SUSPENDED;
    for (size_t given = 0; status == VP8_STATUS_SUSPENDED && given < first.size && mr_work_step(steps);) {
        given = MR_MIN(given + piece, first.size);
        status = WebPIUpdate(decoder, first.bytes, given);
    }
    WebPIDelete(decoder);
    return status == VP8_STATUS_OK ? MORAINE_OK
                                   : mr_fail_damaged(error, file, "its compressed data is wrong");
}

const mr_picture_format mr_webp_format = {"WebP", recognises, inspect, decode, .by_rows = false};
