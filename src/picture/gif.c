/* GIF files, decoded by giflib. Of an animation, the first frame is read. */
#include "base/numbers.h"
#include "picture/format.h"

#include <gif_lib.h>
#include <stdlib.h>
#include <string.h>

enum { HEADER_BYTES = 13, DESCRIPTOR_BYTES = 10, EXTENSION = 0x21, FRAME = 0x2c, HAS_PALETTE = 0x80 };

static bool recognises(const uint8_t *bytes, size_t size) {
    return size >= 6 && (!memcmp(bytes, "GIF87a", 6) || !memcmp(bytes, "GIF89a", 6));
}

static size_t palette_bytes(uint8_t flags) {
    return flags & HAS_PALETTE ? (size_t)6 << flags % 8 : 0;
}

/* Data is a chain of blocks, each led by its length, up to an empty one. Beyond the file if it is cut short.
 */
static size_t skip_blocks(const mr_picture_file *file, size_t at) {
    while (at < file->size && file->bytes[at])
        at += 1 + (size_t)file->bytes[at];
    return at + 1;
}

static uint32_t number_at(const mr_picture_file *file, size_t at) {
    return mr_read_number(file->bytes + at, 2, false);
}

/* As in browsers, a frame that is larger than the screen enlarges it. */
static moraine_status inspect(mr_picture_file *file, moraine_error *error) {
    size_t at = HEADER_BYTES + (file->size >= HEADER_BYTES ? palette_bytes(file->bytes[10]) : 0);
    while (at < file->size && file->bytes[at] == EXTENSION)
        at = skip_blocks(file, at + 2);
    if (at < file->size && file->bytes[at] != FRAME)
        return mr_fail_damaged(error, file, "it has no frame");
    if (at + DESCRIPTOR_BYTES > file->size ||
        skip_blocks(file, at + DESCRIPTOR_BYTES + palette_bytes(file->bytes[at + 9]) + 1) > file->size)
        return mr_fail_damaged(error, file, MR_CUT_SHORT);
    file->width = MR_MAX(number_at(file, 6), number_at(file, at + 1) + number_at(file, at + 5));
    file->height = MR_MAX(number_at(file, 8), number_at(file, at + 3) + number_at(file, at + 7));
    return MORAINE_OK;
}

typedef struct source {
    const uint8_t *at, *end;
} source;

static int read_bytes(GifFileType *gif, GifByteType *bytes, int wanted) {
    source *from = gif->UserData;
    const size_t count = MR_MIN((size_t)wanted, (size_t)(from->end - from->at));
    if (!mr_work_step(1 + count))
        return 0;
    memcpy(bytes, from->at, count);
    from->at += count;
    return (int)count;
}

/* Reads up to the first frame's pixels. */
static bool find_frame(GifFileType *gif, GraphicsControlBlock *control) {
    GifRecordType type = UNDEFINED_RECORD_TYPE;
    while (DGifGetRecordType(gif, &type) && type == EXTENSION_RECORD_TYPE) {
        int code;
        GifByteType *block;
        if (!DGifGetExtension(gif, &code, &block))
            return false;
        if (code == GRAPHICS_EXT_FUNC_CODE && block)
            DGifExtensionToGCB(block[0], block + 1, control);
        while (block)
            if (!DGifGetExtensionNext(gif, &block))
                return false;
    }
    return type == IMAGE_DESC_RECORD_TYPE && DGifGetImageHeader(gif);
}

static void paint_row(const GifPixelType *indices, int width, const ColorMapObject *palette, int transparent,
                      uint8_t *rgba) {
    for (int x = 0; x < width; x++, rgba += 4) {
        const GifColorType colour =
            indices[x] < palette->ColorCount ? palette->Colors[indices[x]] : (GifColorType){0};
        memcpy(rgba, (uint8_t[]){colour.Red, colour.Green, colour.Blue, indices[x] == transparent ? 0 : 255},
               4);
    }
}

/* What the frame does not cover stays transparent. */
static bool read_frame(GifFileType *gif, const mr_picture_file *file, GifPixelType *indices, uint8_t *rgba,
                       size_t stride) {
    static const struct { int first, step; } passes[] = {{0, 8}, {4, 8}, {2, 4}, {1, 2}};
    GraphicsControlBlock control = {.TransparentColor = NO_TRANSPARENT_COLOR};
    if (!find_frame(gif, &control))
        return false;
    const GifImageDesc *frame = &gif->Image;
    const ColorMapObject *palette = frame->ColorMap ? frame->ColorMap : gif->SColorMap;
    if (!palette || !frame->Width || frame->Left + frame->Width > (int)file->width ||
        frame->Top + frame->Height > (int)file->height)
        return false;
    for (size_t pass = 0; pass < (frame->Interlace ? MR_COUNT(passes) : 1); pass++) {
        for (int y = passes[pass].first; y < frame->Height; y += frame->Interlace ? passes[pass].step : 1) {
            if (!mr_work_step((size_t)frame->Width) || !DGifGetLine(gif, indices, frame->Width))
                return false;
            paint_row(indices, frame->Width, palette, control.TransparentColor,
                      rgba + stride * (size_t)(frame->Top + y) + 4 * (size_t)frame->Left);
        }
    }
    return true;
}

static moraine_status decode(const mr_picture_file *file, uint8_t *rgba, size_t stride,
                             moraine_error *error) {
    GifPixelType *indices = calloc(file->width, sizeof *indices);
    if (!indices)
        return mr_fail_memory(error, "an image");
    source from = {file->bytes, file->bytes + file->size};
    GifFileType *gif = DGifOpen(&from, read_bytes, NULL);
    const bool read = gif && read_frame(gif, file, indices, rgba, stride);
    if (gif)
        DGifCloseFile(gif, NULL);
    free(indices);
    return read ? MORAINE_OK : mr_fail_damaged(error, file, "its compressed data is wrong");
}

const mr_picture_format mr_gif_format = {"GIF", recognises, inspect, decode, .by_rows = true};
