/* JPEG files, decoded by libjpeg. */
#include "base/numbers.h"
#include "picture/format.h"

#include <setjmp.h>
#include <stdio.h>
#include <string.h>

#include <jpeglib.h>

#include <jerror.h>

enum {
    FIRST_FRAME = 0xc0,
    HUFFMAN_TABLES = 0xc4,
    RESERVED = 0xc8,
    ARITHMETIC_TABLES = 0xcc,
    LAST_FRAME = 0xcf,
    FIRST_RESTART = 0xd0,
    START = 0xd8,
    END = 0xd9,
    SCAN = 0xda,
    EXIF = 0xe1,
    MAX_SCANS = 100, /* encoders write about ten, and each costs a pass over the picture */
};

static bool recognises(const uint8_t *bytes, size_t size) {
    return size >= 3 && !memcmp(bytes, "\xff\xd8\xff", 3);
}

static bool is_frame(uint8_t marker) {
    return marker >= FIRST_FRAME && marker <= LAST_FRAME && marker != HUFFMAN_TABLES && marker != RESERVED &&
           marker != ARITHMETIC_TABLES;
}

/* The next marker that has a segment or ends the file, or NULL. Compressed data holds none. */
static const uint8_t *next_marker(const uint8_t *at, const uint8_t *end) {
    while (at < end && (at = memchr(at, 0xff, (size_t)(end - at))) && ++at < end)
        if (*at >= FIRST_FRAME && *at != 0xff && (*at < FIRST_RESTART || *at > START))
            return at;
    return NULL;
}

static moraine_status inspect(mr_picture_file *file, moraine_error *error) {
    const uint8_t *at = file->bytes, *end = at + file->size;
    uint32_t scans = 0, components = 0;
    bool progressive = false;
    while ((at = next_marker(at, end)) && *at != END) {
        const uint8_t marker = *at++;
        const size_t length = end - at < 2 ? 0 : mr_read_number(at, 2, true);
        if (length < 2 || length > (size_t)(end - at))
            return mr_fail_damaged(error, file, MR_CUT_SHORT);
        if (is_frame(marker) && length >= 8 && !file->width) {
            file->height = mr_read_number(at + 3, 2, true);
            file->width = mr_read_number(at + 5, 2, true);
            components = MR_MIN(at[7], 4);
            progressive = marker % 4 == 2;
        }
        if (marker == EXIF)
            mr_read_exif(file, at + 2, length - 2);
        scans += marker == SCAN;
        at += length;
    }
    if (!at || !scans)
        return mr_fail_damaged(error, file, MR_CUT_SHORT);
    if (scans > MAX_SCANS)
        return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                       "the JPEG image has %u scans, and at most %d are read: save it again", scans,
                       MAX_SCANS);
    file->decoder_bytes = progressive || scans > 1 ? components * sizeof(JCOEF) : 0;
    /* Phones write up to 200 megapixels, in one scan, which the library scales down as it goes. */
    file->halved = !file->decoder_bytes && (uint64_t)file->width * file->height > MR_MAX_PIXELS;
    return MORAINE_OK;
}

typedef struct decoder {
    struct jpeg_decompress_struct jpeg;
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    jmp_buf failure;
} decoder;

static void give_up(j_common_ptr jpeg) {
    longjmp(((decoder *)jpeg)->failure, 1);
}

/* Called for each row, and in each scan of a progressive file for each row of blocks. */
static void on_progress(j_common_ptr jpeg) {
    if (!mr_work_step(((decoder *)jpeg)->jpeg.image_width / 2 + 1))
        give_up(jpeg);
}

/* The library only warns of lost pixels, and fills them with grey. */
static void on_message(j_common_ptr jpeg, int level) {
    const int code = jpeg->err->msg_code;
    const bool harmless = code == JWRN_EXTRANEOUS_DATA || code == JWRN_JFIF_MAJOR ||
                          code == JWRN_ADOBE_XFORM || code == JWRN_NOT_SEQUENTIAL;
    if (level < 0 && !harmless)
        give_up(jpeg);
}

/* Adobe's programs store CMYK inverted, and others do not. */
static void cmyk_to_rgb(uint8_t *row, size_t width, bool inverted) {
    const unsigned flip = inverted ? 0 : 255;
    for (uint8_t *pixel = row; pixel < row + 4 * width; pixel += 4) {
        for (int i = 0; i < 3; i++)
            pixel[i] = (uint8_t)(((pixel[i] ^ flip) * (pixel[3] ^ flip) + 127) / 255);
        pixel[3] = 255;
    }
}

static void read_pixels(decoder *d, const mr_picture_file *file, uint8_t *rgba, size_t stride) {
    struct jpeg_decompress_struct *jpeg = &d->jpeg;
    jpeg_create_decompress(jpeg);
    jpeg->progress = &d->progress;
    jpeg_mem_src(jpeg, file->bytes, (unsigned long)file->size);
    jpeg_read_header(jpeg, TRUE);
    if (jpeg->image_width != file->width || jpeg->image_height != file->height)
        ERREXIT(jpeg, JERR_SOF_DUPLICATE);
    const bool inks = jpeg->out_color_space == JCS_CMYK;
    jpeg->out_color_space = inks ? JCS_CMYK : JCS_EXT_RGBA;
    jpeg->scale_denom = file->halved ? 2 : 1;
    jpeg_start_decompress(jpeg);
    while (jpeg->output_scanline < jpeg->output_height) {
        uint8_t *row = rgba + stride * jpeg->output_scanline;
        jpeg_read_scanlines(jpeg, &row, 1);
        if (inks)
            cmyk_to_rgb(row, jpeg->output_width, jpeg->saw_Adobe_marker);
    }
}

static bool run(decoder *d, const mr_picture_file *file, uint8_t *rgba, size_t stride) {
    if (setjmp(d->failure))
        return false;
    read_pixels(d, file, rgba, stride);
    return true;
}

static moraine_status decode(const mr_picture_file *file, uint8_t *rgba, size_t stride,
                             moraine_error *error) {
    decoder d = {.progress.progress_monitor = on_progress};
    d.jpeg.err = jpeg_std_error(&d.errors);
    d.errors.error_exit = give_up;
    d.errors.emit_message = on_message;
    moraine_status status = MORAINE_OK;
    if (!run(&d, file, rgba, stride)) {
        char cause[JMSG_LENGTH_MAX];
        d.errors.format_message((j_common_ptr)&d.jpeg, cause);
        status = d.errors.msg_code == JERR_OUT_OF_MEMORY ? mr_fail_memory(error, "an image")
                                                         : mr_fail_damaged(error, file, cause);
    }
    jpeg_destroy_decompress(&d.jpeg);
    return status;
}

const mr_picture_format mr_jpeg_format = {"JPEG", recognises, inspect, decode, .by_rows = true};
