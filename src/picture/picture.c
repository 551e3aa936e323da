/* Picks a picture file's format, and orients, composites and sizes its pixels. */
#include "base/numbers.h"
#include "picture/format.h"
#include "picture/resize.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

moraine_status mr_picture_inspect(const uint8_t *bytes, size_t size, mr_picture_file *file,
                                  moraine_error *error) {
    static const mr_picture_format *const formats[] = {&mr_jpeg_format, &mr_png_format, &mr_webp_format,
                                                       &mr_gif_format};
    *file = (mr_picture_file){.bytes = bytes, .size = size, .orientation = 1};
    for (size_t i = 0; i < MR_COUNT(formats); i++)
        if (formats[i]->recognises(bytes, size))
            file->format = formats[i];
    if (!file->format)
        return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                       "the image is not JPEG, PNG, WebP or GIF: convert it to one of these");
    MR_TRY(file->format->inspect(file, error));
    const uint64_t longer = MR_MAX(file->width, file->height), shorter = MR_MIN(file->width, file->height);
    if (shorter == 0)
        return mr_fail_damaged(error, file, "it has no size");
    const uint64_t max_pixels = (uint64_t)MR_MAX_PIXELS * (file->halved ? 4 : 1);
    if (longer * shorter > max_pixels)
        return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                       "the image has %u x %u pixels, which is over %d megapixels: scale it down",
                       file->width, file->height, (int)(max_pixels / 1000000));
    if (longer > shorter * MR_MAX_ASPECT)
        return mr_fail(
            error, MORAINE_ERROR_UNSUPPORTED,
            "the image has %u x %u pixels, so one side is over %d times the other: cut it into parts",
            file->width, file->height, MR_MAX_ASPECT);
    return MORAINE_OK;
}

static mr_extent decoded_extent(const mr_picture_file *file) {
    return (mr_extent){(file->width + file->halved) >> file->halved,
                       (file->height + file->halved) >> file->halved};
}

/* Free `*rgba` after a failure too. With a `stride` of 0 it is one row. */
static moraine_status decode(const mr_picture_file *file, size_t stride, uint8_t **rgba,
                             moraine_error *error) {
    const mr_extent decoded = decoded_extent(file);
    *rgba = calloc((size_t)decoded.width * (stride ? decoded.height : 1), 4);
    if (!*rgba)
        return mr_fail_memory(error, "an image");
    errno = 0; /* not every library tells a lack of RAM from damage */
    const moraine_status status = file->format->decode(file, *rgba, stride, error);
    if (status != MORAINE_OK && errno == ENOMEM)
        return mr_fail_memory(error, "an image");
    return mr_work_step(0) ? status : mr_fail_cancelled(error);
}

moraine_status mr_picture_try(const mr_picture_file *file, moraine_error *error) {
    const size_t stride = file->format->by_rows ? 0 : (size_t)4 * file->width;
    const size_t bytes = (stride + (size_t)file->decoder_bytes * file->width) * file->height;
    if (!mr_work_reserve(bytes))
        return mr_fail_cancelled(error);
    uint8_t *rgba;
    moraine_status status = decode(file, stride, &rgba, error);
    free(rgba);
    mr_work_release(bytes);
    return status;
}

/* Orientations 5 to 8 store the picture's columns as rows. */
static mr_extent transposed(const mr_picture_file *file, mr_extent extent) {
    return file->orientation > 4 ? (mr_extent){extent.height, extent.width} : extent;
}

mr_extent mr_picture_extent(const mr_picture_file *file) {
    return transposed(file, (mr_extent){file->width, file->height});
}

static void lay_on_white(uint8_t *rgba, size_t pixels) {
    for (uint8_t *pixel = rgba; pixel < rgba + 4 * pixels; pixel += 4)
        for (int i = 0; i < 3 && pixel[3] < 255; i++)
            pixel[i] = (uint8_t)(255 - ((255 - pixel[i]) * pixel[3] + 127) / 255);
}

static void set_upright(const uint8_t *rgba, mr_extent stored, uint32_t orientation, uint8_t *rgb) {
    const bool from_right = orientation == 2 || orientation == 3 || orientation >= 7;
    const bool from_below = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
    for (size_t row = 0; row < stored.height; row++) {
        for (size_t column = 0; column < stored.width; column++, rgba += 4) {
            const size_t x = from_right ? stored.width - 1 - column : column,
                         y = from_below ? stored.height - 1 - row : row;
            memcpy(rgb + 3 * (orientation > 4 ? x * stored.height + y : y * stored.width + x), rgba, 3);
        }
    }
}

moraine_status mr_picture_render(const mr_picture_file *file, mr_extent extent, uint8_t *rgb,
                                 moraine_error *error) {
    const mr_extent stored = transposed(file, extent), decoded = decoded_extent(file);
    uint8_t *rgba, *resized = NULL;
    moraine_status status = decode(file, (size_t)4 * decoded.width, &rgba, error);
    if (status == MORAINE_OK) {
        lay_on_white(rgba, (size_t)decoded.width * decoded.height);
        resized = mr_resize(rgba, decoded, stored);
        if (resized)
            set_upright(resized, stored, file->orientation, rgb);
        else
            status = mr_work_step(0) ? mr_fail_memory(error, "an image") : mr_fail_cancelled(error);
    }
    free(rgba);
    free(resized);
    return status;
}

mr_extent mr_picture_grid(mr_extent picture, uint32_t side, uint32_t min, uint32_t max) {
    const double width = picture.width, height = picture.height, square = (double)side * side;
    double columns = nearbyint(width / side), rows = nearbyint(height / side);
    if (columns * rows > max) {
        const double shrink = sqrt(width * height / (max * square));
        columns = fmax(floor(width / shrink / side), 1);
        rows = fmax(floor(height / shrink / side), 1);
    } else if (columns * rows < min) {
        const double grow = sqrt(min * square / (width * height));
        columns = ceil(width * grow / side);
        rows = ceil(height * grow / side);
    }
    while (columns * rows > max) /* a thin picture, or limits that are close together */
        --*(columns > rows ? &columns : &rows);
    return (mr_extent){(uint32_t)columns, (uint32_t)rows};
}
