/* Picture files, written here with the same libraries: their variants, their damage, and their sizes. */
#include "base/numbers.h"
#include "base/os.h"
#include "base/text.h"
#include "base/work.h"
#include "picture/picture.h"
#include "support/random.h"
#include "support/testing.h"

#include <gif_lib.h>
#include <png.h>
#include <stdio.h>
#include <webp/decode.h>
#include <webp/encode.h>

#include <jpeglib.h>

enum { WIDTH = 96, HEIGHT = 64, LOSSY = 4 /* levels */ };

/* The corners of a picture: top left, top right, bottom left, bottom right. */
typedef uint8_t corners[4][3];
static const corners COLOURS = {{255, 0, 0}, {0, 204, 0}, {0, 0, 255}, {102, 102, 51}};
static const corners GREYS = {{0, 0, 0}, {85, 85, 85}, {170, 170, 170}, {255, 255, 255}};

/* Four patches of `size` bytes a pixel, in memory to free. */
static uint8_t *quarters(const void *pixels, size_t size) {
    uint8_t *all = allocate((size_t)WIDTH * HEIGHT, size);
    for (size_t i = 0; i < (size_t)WIDTH * HEIGHT; i++)
        memcpy(all + i * size,
               (const uint8_t *)pixels + (i / WIDTH / (HEIGHT / 2) * 2 + i % WIDTH / (WIDTH / 2)) * size,
               size);
    return all;
}

static void add(mr_buffer *file, const void *bytes, size_t count) {
    mr_buffer_append(file, (mr_text){bytes, count});
}

static void add_png_bytes(png_structp png, uint8_t *bytes, size_t count) {
    add(png_get_io_ptr(png), bytes, count);
}

enum { EXIF_BYTES = 26 };

typedef struct png_form {
    int type, depth;
    size_t size; /* bytes of a pixel in `pixels`, which has one for each sample below 8 bits */
    const void *pixels;
    bool interlaced, keyed; /* the first colour of the palette, or red, is transparent */
    uint8_t *exif;
} png_form;

static mr_buffer write_png(png_form form) {
    mr_buffer file = {0};
    png_structp png = png_create_write_struct(PNG_LIBPNG_VER_STRING, NULL, NULL, NULL);
    png_infop info = png_create_info_struct(png);
    png_set_write_fn(png, &file, add_png_bytes, NULL);
    png_set_IHDR(png, info, WIDTH, HEIGHT, form.depth, form.type, form.interlaced, 0, 0);
    if (form.type == PNG_COLOR_TYPE_PALETTE)
        png_set_PLTE(png, info, (const png_color *)COLOURS, 4);
    if (form.keyed)
        png_set_tRNS(png, info, (uint8_t[]){0}, 1, &(png_color_16){.red = 255});
    if (form.exif)
        png_set_eXIf_1(png, info, EXIF_BYTES, form.exif);
    uint8_t *pixels = quarters(form.pixels, form.size), *rows[HEIGHT];
    for (size_t y = 0; y < HEIGHT; y++)
        rows[y] = pixels + y * WIDTH * form.size;
    png_set_rows(png, info, rows);
    png_write_png(png, info, PNG_TRANSFORM_PACKING, NULL);
    png_destroy_write_struct(&png, &info);
    free(pixels);
    return file;
}

static mr_buffer plain_png(void) {
    return write_png((png_form){PNG_COLOR_TYPE_RGB, 8, 3, .pixels = COLOURS});
}

typedef struct jpeg_form {
    J_COLOR_SPACE given, stored;
    int size;
    const void *pixels;
    bool progressive, without_adobe;
    const uint8_t *exif;
} jpeg_form;

static mr_buffer write_jpeg(jpeg_form form) {
    struct jpeg_error_mgr errors;
    struct jpeg_compress_struct jpeg = {.err = jpeg_std_error(&errors)};
    uint8_t *bytes = NULL, *pixels = quarters(form.pixels, (size_t)form.size), exif[6 + EXIF_BYTES] = "Exif";
    unsigned long size = 0;
    jpeg_create_compress(&jpeg);
    jpeg_mem_dest(&jpeg, &bytes, &size);
    jpeg.image_width = WIDTH;
    jpeg.image_height = HEIGHT;
    jpeg.input_components = form.size;
    jpeg.in_color_space = form.given;
    jpeg_set_defaults(&jpeg);
    jpeg_set_colorspace(&jpeg, form.stored);
    jpeg_set_quality(&jpeg, 95, TRUE);
    jpeg.write_Adobe_marker &= !form.without_adobe;
    jpeg.restart_in_rows = 1;
    if (form.progressive)
        jpeg_simple_progression(&jpeg);
    jpeg_start_compress(&jpeg, TRUE);
    if (form.exif) {
        memcpy(exif + 6, form.exif, EXIF_BYTES);
        jpeg_write_marker(&jpeg, JPEG_APP0 + 1, exif, sizeof exif);
    }
    for (size_t y = 0; y < HEIGHT; y++)
        jpeg_write_scanlines(&jpeg, (uint8_t *[]){pixels + y * WIDTH * (size_t)form.size}, 1);
    jpeg_finish_compress(&jpeg);
    jpeg_destroy_compress(&jpeg);
    mr_buffer file = {0};
    add(&file, bytes, size);
    free(bytes);
    free(pixels);
    return file;
}

static mr_buffer plain_jpeg(void) {
    return write_jpeg((jpeg_form){JCS_RGB, JCS_YCbCr, 3, .pixels = COLOURS});
}

static mr_buffer write_webp(const void *pixels, size_t size, bool lossless) {
    uint8_t *bytes = NULL, *all = quarters(pixels, size);
    size_t count = size == 4  ? WebPEncodeLosslessRGBA(all, WIDTH, HEIGHT, 4 * WIDTH, &bytes)
                   : lossless ? WebPEncodeLosslessRGB(all, WIDTH, HEIGHT, 3 * WIDTH, &bytes)
                              : WebPEncodeRGB(all, WIDTH, HEIGHT, 3 * WIDTH, 95, &bytes);
    mr_buffer file = {0};
    add(&file, bytes, count);
    WebPFree(bytes);
    free(all);
    return file;
}

/* The extended format, with these flags. */
static mr_buffer extended_webp(uint8_t flags, const uint8_t *exif) {
    mr_buffer plain = write_webp(COLOURS, 3, true), file = {0};
    add(&file, "RIFF....WEBPVP8X\12\0\0\0", 20);
    add(&file, (uint8_t[]){flags, 0, 0, 0, WIDTH - 1, 0, 0, HEIGHT - 1, 0, 0}, 10);
    add(&file, plain.data + 12, plain.length - 12);
    add(&file, "EXIF\32\0\0\0", 8);
    add(&file, exif, EXIF_BYTES);
    memcpy(file.data + 4, &(uint32_t){(uint32_t)file.length - 8}, 4);
    mr_buffer_free(&plain);
    return file;
}

/* Its first frame is 4 pixels from the left, on a canvas that much wider if `wide`. */
static mr_buffer animated_webp(bool lossless, bool wide) {
    mr_buffer plain = write_webp(COLOURS, 3, lossless), file = {0};
    add(&file, "RIFF....WEBPVP8X\12\0\0\0", 20);
    add(&file, (uint8_t[]){2, 0, 0, 0, WIDTH - 1 + 4 * wide, 0, 0, HEIGHT - 1, 0, 0}, 10);
    add(&file, "ANIM\6\0\0\0\0\0\0\0\0\0ANMF", 18);
    add(&file, &(uint32_t){(uint32_t)plain.length - 12 + 16}, 4);
    add(&file, (uint8_t[16]){2, 0, 0, 0, 0, 0, WIDTH - 1, 0, 0, HEIGHT - 1}, 16);
    add(&file, plain.data + 12, plain.length - 12);
    memcpy(file.data + 4, &(uint32_t){(uint32_t)file.length - 8}, 4);
    mr_buffer_free(&plain);
    return file;
}

static int add_gif_bytes(GifFileType *gif, const GifByteType *bytes, int count) {
    add(gif->UserData, bytes, (size_t)count);
    return count;
}

/* An animation, whose second frame is of one colour. If `keyed`, red is transparent. */
static mr_buffer write_gif(bool interlaced, bool keyed) {
    mr_buffer file = {0};
    GifFileType *gif = EGifOpen(&file, add_gif_bytes, NULL);
    ColorMapObject *palette = GifMakeMapObject(4, (const GifColorType *)COLOURS);
    EGifSetGifVersion(gif, true);
    EGifPutScreenDesc(gif, WIDTH, HEIGHT, 8, 0, palette);
    EGifPutComment(gif, "A comment");
    EGifPutExtension(gif, GRAPHICS_EXT_FUNC_CODE, 4, (uint8_t[4]){keyed});
    uint8_t *pixels = quarters((uint8_t[]){0, 1, 2, 3}, 1);
    EGifPutImageDesc(gif, 0, 0, WIDTH, HEIGHT, interlaced, NULL);
    for (size_t pass = 0; pass < (interlaced ? 4 : 1); pass++)
        for (size_t y = (size_t[]){0, 4, 2, 1}[pass]; y < HEIGHT;
             y += interlaced ? (size_t[]){8, 8, 4, 2}[pass] : 1)
            EGifPutLine(gif, pixels + y * WIDTH, WIDTH);
    EGifPutImageDesc(gif, 0, 0, WIDTH, HEIGHT, false, NULL);
    EGifPutLine(gif, memset(pixels, 1, (size_t)WIDTH * HEIGHT), WIDTH * HEIGHT);
    EGifCloseFile(gif, NULL);
    GifFreeMapObject(palette);
    free(pixels);
    return file;
}

/* Takes a copy of exactly its size, so that a sanitizer sees any read past it. */
static moraine_status try_file(const char *bytes, size_t size, bool decode, moraine_error *error) {
    uint8_t *copy = memcpy(allocate(size + !size, 1), bytes, size);
    mr_picture_file file;
    moraine_status status = mr_picture_inspect(copy, size, &file, error);
    if (status == MORAINE_OK && decode && (uint64_t)file.width * file.height < MR_MIB)
        status = mr_picture_try(&file, error);
    free(copy);
    return status;
}

/* These two free the file. */

static void assert_shows(mr_buffer bytes, bool tall, const corners expected, int tolerance) {
    mr_picture_file file;
    assert_ok(mr_picture_inspect((const uint8_t *)bytes.data, bytes.length, &file, &error));
    const mr_extent extent = mr_picture_extent(&file), half = {extent.width / 2, extent.height / 2};
    assert_int_equal(extent.width, tall ? HEIGHT : WIDTH);
    assert_int_equal(extent.height, tall ? WIDTH : HEIGHT);
    uint8_t *rgb = allocate((size_t)half.width * half.height, 3);
    assert_ok(mr_picture_render(&file, half, rgb, &error));
    for (size_t corner = 0; corner < 4; corner++) {
        const size_t x = half.width / 4 * (1 + corner % 2 * 2), y = half.height / 4 * (1 + corner / 2 * 2);
        for (size_t i = 0; i < 3; i++)
            assert_at_most(abs(rgb[3 * (y * half.width + x) + i] - expected[corner][i]), tolerance,
                           "corner %zu", corner);
    }
    free(rgb);
    mr_buffer_free(&bytes);
}

static void assert_refused(mr_buffer bytes, bool decode, const char *words) {
    moraine_error error = {0};
    assert_int_not_equal(try_file(bytes.data, bytes.length, decode, &error), MORAINE_OK);
    if (!strstr(error.message, words))
        fail_with("\"%s\" lacks \"%s\"", error.message, words);
    mr_buffer_free(&bytes);
}

static void every_kind_of_pixel_is_read(void **state) {
    (void)state;
    const uint8_t levels[] = {0, 85, 170, 255}, indices[] = {0, 1, 2, 3};
    const uint8_t deep[4][6] = {
        {255, 255}, {0, 0, 204, 204}, {0, 0, 0, 0, 255, 255}, {102, 9, 102, 200, 51, 51}};
    const uint8_t inks[4][4] = {{0, 255, 255, 0}, {255, 0, 255, 51}, {255, 255, 0, 0}, {0, 0, 128, 153}};
    const uint8_t paper[4][4] = {{255, 0, 0, 255}, {0, 255, 0, 204}, {0, 0, 255, 255}, {255, 255, 127, 102}};
    assert_shows(plain_png(), false, COLOURS, 0);
    assert_shows(write_png((png_form){PNG_COLOR_TYPE_RGB, 8, 3, COLOURS, .interlaced = true}), false, COLOURS,
                 0);
    assert_shows(write_png((png_form){PNG_COLOR_TYPE_RGB, 16, 6, .pixels = deep}), false, COLOURS, 0);
    assert_shows(write_png((png_form){PNG_COLOR_TYPE_PALETTE, 2, 1, .pixels = indices}), false, COLOURS, 0);
    assert_shows(write_png((png_form){PNG_COLOR_TYPE_GRAY, 8, 1, .pixels = levels}), false, GREYS, 0);
    assert_shows(write_png((png_form){PNG_COLOR_TYPE_GRAY, 2, 1, .pixels = indices}), false, GREYS, 0);
    assert_shows(plain_jpeg(), false, COLOURS, LOSSY);
    assert_shows(write_jpeg((jpeg_form){JCS_RGB, JCS_YCbCr, 3, COLOURS, .progressive = true}), false, COLOURS,
                 LOSSY);
    assert_shows(write_jpeg((jpeg_form){JCS_GRAYSCALE, JCS_GRAYSCALE, 1, .pixels = levels}), false, GREYS,
                 LOSSY);
    assert_shows(write_jpeg((jpeg_form){JCS_CMYK, JCS_CMYK, 4, .pixels = paper}), false, COLOURS, LOSSY);
    assert_shows(write_jpeg((jpeg_form){JCS_CMYK, JCS_YCCK, 4, .pixels = paper}), false, COLOURS, LOSSY);
    assert_shows(write_jpeg((jpeg_form){JCS_CMYK, JCS_CMYK, 4, inks, .without_adobe = true}), false, COLOURS,
                 LOSSY);
    assert_shows(write_webp(COLOURS, 3, true), false, COLOURS, 0);
    assert_shows(write_webp(COLOURS, 3, false), false, COLOURS, LOSSY);
}

static void transparency_shows_white(void **state) {
    (void)state;
    const uint8_t veils[4][4] = {{0, 0, 0, 255}, {0, 0, 0, 170}, {0, 0, 0, 85}, {9, 99, 9, 0}};
    const uint8_t grey_veils[4][2] = {{0, 255}, {0, 170}, {0, 85}, {0, 0}}, indices[] = {0, 1, 2, 3};
    const corners keyed = {{255, 255, 255}, {0, 204, 0}, {0, 0, 255}, {102, 102, 51}};
    assert_shows(write_png((png_form){PNG_COLOR_TYPE_RGBA, 8, 4, .pixels = veils}), false, GREYS, 0);
    assert_shows(write_png((png_form){PNG_COLOR_TYPE_GA, 8, 2, .pixels = grey_veils}), false, GREYS, 0);
    assert_shows(write_png((png_form){PNG_COLOR_TYPE_PALETTE, 8, 1, indices, .keyed = true}), false, keyed,
                 0);
    assert_shows(write_png((png_form){PNG_COLOR_TYPE_RGB, 8, 3, COLOURS, .keyed = true}), false, keyed, 0);
    assert_shows(write_webp(veils, 4, true), false, GREYS, 0);
}

static void pictures_are_set_upright(void **state) {
    (void)state;
    /* Which stored corner each shows, by the table in the Exif standard. 0 and 9 mean nothing. */
    static const char *const orders[] = {"0123", "0123", "1032", "3210", "2301",
                                         "0213", "2031", "3120", "1302", "0123"};
    for (uint8_t turn = 0; turn <= 9; turn++) {
        uint8_t little[EXIF_BYTES] = {'I', 'I', 42, 0, 8, 0, 0, 0, 1, 0, 0x12, 1, 3, 0, 1, 0, 0, 0, turn};
        uint8_t big[EXIF_BYTES] = {'M', 'M', 0, 42, 0, 0, 0, 8, 0, 1, 1, 0x12, 0, 3, 0, 0, 0, 1, 0, turn};
        corners expected;
        for (size_t i = 0; i < 4; i++)
            memcpy(expected[i], COLOURS[orders[turn][i] - '0'], 3);
        const bool tall = turn >= 5 && turn <= 8;
        assert_shows(write_jpeg((jpeg_form){JCS_RGB, JCS_YCbCr, 3, COLOURS, .exif = turn % 2 ? big : little}),
                     tall, expected, LOSSY);
        assert_shows(write_png((png_form){PNG_COLOR_TYPE_RGB, 8, 3, COLOURS, .exif = big}), tall, expected,
                     0);
        assert_shows(extended_webp(8, little), tall, expected, 0);
    }
}

static uint8_t *render_golden(const char *path, mr_extent extent) {
    mr_file mapped;
    mr_picture_file file;
    uint8_t *rgb = allocate((size_t)extent.width * extent.height, 3);
    assert_ok(mr_file_open(&mapped, path, &error));
    assert_ok(mr_picture_inspect(mapped.data, mapped.size, &file, &error));
    assert_ok(mr_picture_render(&file, extent, rgb, &error));
    mr_file_close(&mapped);
    return rgb;
}

static void resizing_gives_the_reference_pixels(void **state) {
    (void)state;
    const mr_extent extent = {7 * 32, 10 * 32};
    uint8_t *own = render_golden("tests/golden/blue_triangle.png", extent);
    uint8_t *expected = render_golden("tests/golden/blue_triangle_resized.png", extent);
    assert_memory_equal(own, expected, (size_t)3 * extent.width * extent.height);
    free(own);
    free(expected);
}

static void grids_keep_within_their_limits(void **state) {
    (void)state;
    static const uint32_t cases[][6] = {{640, 480, 64, 1024, 20, 15},   {1280, 720, 64, 16384, 40, 22},
                                        {1920, 1080, 64, 1024, 42, 24}, {1, 1, 64, 1024, 8, 8},
                                        {100, 50, 64, 1024, 12, 6},     {20000, 100, 4, 16, 16, 1}};
    for (size_t i = 0; i < MR_COUNT(cases); i++) {
        const mr_extent grid =
            mr_picture_grid((mr_extent){cases[i][0], cases[i][1]}, 32, cases[i][2], cases[i][3]);
        assert_int_equal(grid.width, cases[i][4]);
        assert_int_equal(grid.height, cases[i][5]);
    }
    for (uint64_t seed = 1, i = 0; i < 10000; i++) {
        const uint32_t side = 1 + random_bits(&seed) % 560,
                       other = 1 + random_bits(&seed) % (side * MR_MAX_ASPECT);
        const uint32_t most = 1 + random_bits(&seed) % 2000, least = 1 + random_bits(&seed) % most;
        const mr_extent grid =
            mr_picture_grid(i % 2 ? (mr_extent){side, other} : (mr_extent){other, side}, 32, least, most);
        assert_in_range(grid.width * grid.height, 1, most);
    }
}

static void animations_show_their_first_frame(void **state) {
    (void)state;
    const corners keyed = {{255, 255, 255}, {0, 204, 0}, {0, 0, 255}, {102, 102, 51}};
    assert_shows(write_gif(false, false), false, COLOURS, 0);
    assert_shows(write_gif(true, false), false, COLOURS, 0);
    assert_shows(write_gif(false, true), false, keyed, 0);
    mr_buffer cut = write_gif(false, false);
    cut.length = 80;
    assert_refused(cut, false, "cut short");
    for (int lossless = 0; lossless < 2; lossless++) {
        mr_buffer bytes = animated_webp(lossless, true);
        mr_picture_file file;
        uint8_t rgb[HEIGHT][WIDTH + 4][3];
        assert_ok(mr_picture_inspect((const uint8_t *)bytes.data, bytes.length, &file, &error));
        assert_ok(mr_picture_render(&file, (mr_extent){WIDTH + 4, HEIGHT}, &rgb[0][0][0], &error));
        for (int i = 0; i < 3; i++) {
            assert_int_equal(rgb[0][3][i], 255);
            assert_at_most(abs(rgb[HEIGHT - 1][WIDTH + 3][i] - COLOURS[3][i]), LOSSY, "channel %d", i);
        }
        mr_buffer_free(&bytes);
        assert_refused(animated_webp(lossless, false), false, "no frame that fits");
    }
}

/* Grey, and black in its lower half. */
static void a_phones_largest_jpeg_is_decoded_at_half_its_size(void **state) {
    (void)state;
    enum { SIDE = 8201 };
    struct jpeg_error_mgr errors;
    struct jpeg_compress_struct jpeg = {.err = jpeg_std_error(&errors)};
    uint8_t *bytes = NULL, row[SIDE], rgb[8][3];
    unsigned long size = 0;
    jpeg_create_compress(&jpeg);
    jpeg_mem_dest(&jpeg, &bytes, &size);
    jpeg.image_width = jpeg.image_height = SIDE;
    jpeg.input_components = 1;
    jpeg.in_color_space = JCS_GRAYSCALE;
    jpeg_set_defaults(&jpeg);
    jpeg_start_compress(&jpeg, TRUE);
    for (int y = 0; y < SIDE; y++)
        jpeg_write_scanlines(&jpeg, (uint8_t *[]){memset(row, y < SIDE / 2 ? 128 : 0, SIDE)}, 1);
    jpeg_finish_compress(&jpeg);
    jpeg_destroy_compress(&jpeg);
    mr_picture_file file;
    assert_ok(mr_picture_inspect(bytes, size, &file, &error));
    assert_true(file.halved);
    assert_ok(mr_picture_try(&file, &error));
    assert_ok(mr_picture_render(&file, (mr_extent){1, 8}, rgb[0], &error));
    assert_int_equal(rgb[0][0], 128);
    assert_int_equal(rgb[7][0], 0);
    free(bytes);
}

static mr_buffer png_claiming(uint32_t width, uint32_t height) {
    mr_buffer file = plain_png();
    png_save_uint_32((uint8_t *)file.data + 16, width);
    png_save_uint_32((uint8_t *)file.data + 20, height);
    return file;
}

static void headers_suffice_to_refuse(void **state) {
    (void)state;
    mr_buffer largest = png_claiming(9248, 6936), svg = {0}, jpeg = plain_jpeg(),
              webp = write_webp(COLOURS, 3, true);
    assert_ok(try_file(largest.data, largest.length, false, &error));
    mr_buffer_free(&largest);
    assert_refused(png_claiming(8193, 8192), false, "8193 x 8192 pixels, which is over 67 megapixels");
    assert_refused(png_claiming(65536, 65536), false, "over 67 megapixels");
    assert_refused(png_claiming(201, 1), false, "over 200 times");
    assert_refused(png_claiming(0, 5), false, "no size");
    memset((char *)mr_text_find(mr_buffer_text(&jpeg), "\xff\xc0") + 5, 0x41, 4);
    assert_refused(jpeg, false, "16705 x 16705 pixels, which is over 268");
    memset(webp.data + 21, 0xff, 3);
    webp.data[24] |= 0x0f;
    assert_refused(webp, false, "16384 x 16384");
    assert_refused(extended_webp(2, (uint8_t[EXIF_BYTES]){0}), false, "animated");
    mr_buffer_add(&svg, "<svg>, and then some more");
    assert_refused(svg, false, "not JPEG, PNG, WebP or GIF");

    mr_buffer scans = plain_jpeg();
    scans.length -= 2;
    for (int i = 0; i < 100; i++)
        add(&scans, "\xff\xda\0\2", 4);
    add(&scans, "\xff\xd9", 2);
    assert_refused(scans, false, "101 scans");
}

static void damage_is_found(void **state) {
    (void)state;
    mr_buffer files[] = {plain_png(), plain_jpeg(), write_webp(COLOURS, 3, true),
                         write_webp(COLOURS, 3, false)};
    for (mr_buffer *file = files; file < files + MR_COUNT(files); file++) {
        for (size_t size = 0; size < file->length; size++)
            assert_int_not_equal(try_file(file->data, size, false, NULL), MORAINE_OK);
        add(file, "what cameras append", 19);
        assert_ok(try_file(file->data, file->length, true, &error));
        file->length -= 19;
    }
    files[0].data[files[0].length - 30] ^= 1;
    assert_refused(files[0], true, "the PNG image is damaged");
    memcpy(files[1].data + files[1].length - 40, "\xff\xd9",
           2); /* the library would fill the rest with grey */
    assert_refused(files[1], true, "the JPEG image is damaged");
    memset(files[2].data + 25, 0xff, files[2].length - 25);
    assert_refused(files[2], true, "the WebP image is damaged");
    mr_buffer_free(&files[3]);
}

static void any_change_gives_a_picture_or_a_message(void **state) {
    (void)state;
    uint8_t exif[EXIF_BYTES] = {'I', 'I', 42, 0, 8, 0, 0, 0, 1, 0, 0x12, 1, 3, 0, 1, 0, 0, 0, 6};
    mr_buffer files[] = {
        write_png((png_form){PNG_COLOR_TYPE_RGB, 8, 3, COLOURS, .exif = exif}), extended_webp(8, exif),
        write_gif(true, true), animated_webp(true, true),
        write_jpeg((jpeg_form){JCS_RGB, JCS_YCbCr, 3, COLOURS, .progressive = true, .exif = exif})};
    uint64_t seed = 1;
    for (mr_buffer *file = files; file < files + MR_COUNT(files); mr_buffer_free(file++)) {
        for (size_t i = 0; i < 3 * file->length; i++) {
            char *byte = file->data + i / 3, kept = *byte;
            *byte = (char)(i % 3 == 0 ? 0 : i % 3 == 1 ? 0xff : random_bits(&seed));
            moraine_error error = {0};
            assert_true((try_file(file->data, file->length, true, &error) == MORAINE_OK) ==
                        !error.message[0]);
            *byte = kept;
        }
    }
}

static bool cancel(void *user) {
    (void)user;
    return false;
}

static void a_webp_file_in_pieces_gives_the_same_pixels_and_can_be_cancelled(void **state) {
    (void)state;
    enum { SIDE = 400, BYTES = 3 * SIDE * SIDE };
    uint8_t *noise = allocate(BYTES, 1), *rgb = allocate(BYTES, 1);
    uint64_t seed = 1;
    for (size_t i = 0; i < BYTES; i++)
        noise[i] = (uint8_t)random_bits(&seed);
    for (int lossless = 0; lossless < 2; lossless++) {
        uint8_t *bytes = NULL;
        const size_t size = lossless ? WebPEncodeLosslessRGB(noise, SIDE, SIDE, 3 * SIDE, &bytes)
                                     : WebPEncodeRGB(noise, SIDE, SIDE, 3 * SIDE, 90, &bytes);
        uint8_t *at_once = WebPDecodeRGB(bytes, size, NULL, NULL);
        mr_picture_file file;
        assert_ok(mr_picture_inspect(bytes, size, &file, &error));
        assert_ok(mr_picture_render(&file, (mr_extent){SIDE, SIDE}, rgb, &error));
        assert_memory_equal(rgb, at_once, BYTES);
        mr_work_begin((mr_supervisor){.proceed = cancel});
        const moraine_status status = mr_picture_try(&file, NULL);
        assert_false(mr_work_end());
        assert_int_equal(status, MORAINE_CANCELLED);
        WebPFree(at_once);
        WebPFree(bytes);
    }
    free(noise);
    free(rgb);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_kind_of_pixel_is_read),
        cmocka_unit_test(transparency_shows_white),
        cmocka_unit_test(pictures_are_set_upright),
        cmocka_unit_test(resizing_gives_the_reference_pixels),
        cmocka_unit_test(grids_keep_within_their_limits),
        cmocka_unit_test(animations_show_their_first_frame),
        cmocka_unit_test(a_phones_largest_jpeg_is_decoded_at_half_its_size),
        cmocka_unit_test(headers_suffice_to_refuse),
        cmocka_unit_test(damage_is_found),
        cmocka_unit_test(any_change_gives_a_picture_or_a_message),
        cmocka_unit_test(a_webp_file_in_pieces_gives_the_same_pixels_and_can_be_cancelled),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
