#include "picture/format.h"

#include <string.h>
#include <webp/decode.h>

enum { HEADER_BYTES = 12, FRAME_BYTES = 8 /* a chunk's type and length */ };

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
    return MORAINE_OK;
}

static moraine_status decode(const mr_picture_file *file, uint8_t *rgba, moraine_error *error) {
    const size_t row_bytes = (size_t)4 * file->width;
    if (!WebPDecodeRGBAInto(file->bytes, file->size, rgba, row_bytes * file->height, (int)row_bytes))
        return mr_fail_damaged(error, file, "its compressed data is wrong");
    return MORAINE_OK;
}

const mr_picture_format mr_webp_format = {"WebP", recognises, inspect, decode};
