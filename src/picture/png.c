/* PNG files, decoded by libpng. */
#include "picture/format.h"

#include <png.h>
#include <stdio.h>
#include <string.h>

enum { SIGNATURE_BYTES = 8, FRAME_BYTES = 12 /* a chunk's length, type and checksum */, CAUSE_BYTES = 128 };

static bool recognises(const uint8_t *bytes, size_t size) {
    return size >= SIGNATURE_BYTES && !png_sig_cmp(bytes, 0, SIGNATURE_BYTES);
}

static moraine_status inspect(mr_picture_file *file, moraine_error *error) {
    for (size_t at = SIGNATURE_BYTES; file->size - at >= FRAME_BYTES;) {
        const uint8_t *type = file->bytes + at + 4, *data = type + 4;
        const size_t length = mr_read_number(file->bytes + at, 4, true);
        if (length > file->size - at - FRAME_BYTES)
            break;
        if (at == SIGNATURE_BYTES && !memcmp(type, "IHDR", 4) && length >= 8) {
            file->width = mr_read_number(data, 4, true);
            file->height = mr_read_number(data + 4, 4, true);
        }
        if (!memcmp(type, "eXIf", 4))
            mr_read_exif(file, data, length);
        if (!memcmp(type, "IEND", 4))
            return MORAINE_OK;
        at += FRAME_BYTES + length;
    }
    return mr_fail_damaged(error, file, MR_CUT_SHORT);
}

typedef struct decoder {
    const mr_picture_file *file;
    size_t stride, read;
    char cause[CAUSE_BYTES];
} decoder;

static void give_up(png_structp png, const char *cause) {
    snprintf(((decoder *)png_get_error_ptr(png))->cause, CAUSE_BYTES, "%s", cause);
    png_longjmp(png, 1);
}

static void ignore(png_structp png, const char *warning) {
    (void)png;
    (void)warning;
}

static void count_steps(png_structp png, size_t steps) {
    if (!mr_work_step(steps))
        png_error(png, "cancelled");
}

static void read_bytes(png_structp png, uint8_t *to, size_t count) {
    decoder *d = png_get_io_ptr(png);
    if (count > d->file->size - d->read)
        png_error(png, MR_CUT_SHORT);
    count_steps(png, 4 * count); /* they may inflate to a thousand times as many, and to no row */
    memcpy(to, d->file->bytes + d->read, count);
    d->read += count;
}

static void read_pixels(png_structp png, png_infop info, decoder *d, uint8_t *rgba) {
    const size_t row_bytes = (size_t)4 * d->file->width;
    png_set_read_fn(png, d, read_bytes);
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, NULL,
                                -1); /* texts and profiles stay compressed */
    png_read_info(png, info);
    png_set_expand(png);
    png_set_scale_16(png);
    png_set_gray_to_rgb(png);
    png_set_add_alpha(png, 0xff, PNG_FILLER_AFTER);
    const int passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    if (png_get_rowbytes(png, info) != row_bytes)
        png_error(png, "its rows have the wrong length");
    for (int pass = 0; pass < passes; pass++) {
        for (size_t row = 0; row < d->file->height; row++) {
            count_steps(png, d->file->width);
            png_read_row(png, rgba + row * d->stride, NULL);
        }
    }
    png_read_end(png, NULL);
}

static bool run(png_structp png, png_infop info, decoder *d, uint8_t *rgba) {
    if (setjmp(png_jmpbuf(png)))
        return false;
    read_pixels(png, info, d, rgba);
    return true;
}

static moraine_status decode(const mr_picture_file *file, uint8_t *rgba, size_t stride,
                             moraine_error *error) {
    decoder d = {.file = file, .stride = stride};
    png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, &d, give_up, ignore);
    png_infop info = png_create_info_struct(png);
    moraine_status status = !info                      ? mr_fail_memory(error, "an image")
                            : run(png, info, &d, rgba) ? MORAINE_OK
                                                       : mr_fail_damaged(error, file, d.cause);
    png_destroy_read_struct(&png, &info, NULL);
    return status;
}

const mr_picture_format mr_png_format = {"PNG", recognises, inspect, decode, .by_rows = true};
