/* WebP files, decoded by libwebp. */
#include "base/numbers.h"
#include "picture/format.h"

#include <string.h>
#include <webp/decode.h>

enum { HEADER_BYTES = 12, FRAME_BYTES = 8 /* a chunk's type and length */ };
enum { LOSSY = 1, PIECES = 256, LEAST_PIECE = 4096 };

static bool recognises(const uint8_t *bytes, size_t size) {
    return size >= HEADER_BYTES && !memcmp(bytes, "RIFF", 4) && !memcmp(bytes + 8, "WEBP", 4);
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
    if (features.has_animation)
        return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                       "the WebP picture is animated: save one frame of it");
    file->width = (uint32_t)features.width;
    file->height = (uint32_t)features.height;
    file->decoder_bytes = features.format != LOSSY ? 4 : features.has_alpha ? 5 : 0;
    return MORAINE_OK;
}

/* The library has no callback, so it gets the file in pieces. */
static moraine_status decode(const mr_picture_file *file, uint8_t *rgba, size_t stride,
                             moraine_error *error) {
    WebPIDecoder *decoder = WebPINewRGB(MODE_RGBA, rgba, stride * file->height, (int)stride);
    if (!decoder)
        return mr_fail_memory(error, "a picture");
    const size_t piece = MR_MAX(file->size / PIECES, (size_t)LEAST_PIECE);
    const size_t steps = (size_t)file->width * file->height / mr_divide_up(file->size, piece);
    VP8StatusCode status = VP8_STATUS_SUSPENDED;
    for (size_t given = 0; status == VP8_STATUS_SUSPENDED && given < file->size && mr_work_step(steps);) {
        given = MR_MIN(given + piece, file->size);
        status = WebPIUpdate(decoder, file->bytes, given);
    }
    WebPIDelete(decoder);
    return status == VP8_STATUS_OK ? MORAINE_OK
                                   : mr_fail_damaged(error, file, "its compressed data is wrong");
}

const mr_picture_format mr_webp_format = {"WebP", recognises, inspect, decode, .by_rows = false};
