/* Picture files: JPEG, PNG, WebP and GIF, from their bytes to the pixels that the encoder takes. */
#ifndef MR_PICTURE_PICTURE_H
#define MR_PICTURE_PICTURE_H

#include "base/error.h"

enum {
    MR_MAX_PIXELS =
        1 << 26,         /* that are decoded; a phone's "64 megapixels" are a little more than that many */
    MR_MAX_ASPECT = 200, /* the longer side over the shorter */
};

/* A file whose structure has been checked. It borrows the bytes. */
typedef struct mr_picture_file {
    const uint8_t *bytes;
    size_t size;
    const struct mr_picture_format *format;
    uint32_t width, height; /* as stored */
    bool halved;            /* it is decoded at half that size, rounded up */
    uint32_t orientation;   /* Exif's, from 1 to 8 */
    uint32_t decoder_bytes; /* that the library takes for each pixel */
} mr_picture_file;

typedef struct mr_extent {
    uint32_t width, height;
} mr_extent;

/* Decodes and allocates nothing. Refuses other formats, a file that is cut short, and the sizes above. */
moraine_status mr_picture_inspect(const uint8_t *bytes, size_t size, mr_picture_file *file,
                                  moraine_error *error);
/* Finds damage within the compressed data, by decoding it. This and mr_picture_render report to base/work.h.
 */
moraine_status mr_picture_try(const mr_picture_file *file, moraine_error *error);
/* The size of the picture when it is upright. */
mr_extent mr_picture_extent(const mr_picture_file *file);
/* Writes the picture as RGB, row by row: upright, on white where it is transparent, and stretched to
 * `extent`. */
moraine_status mr_picture_render(const mr_picture_file *file, mr_extent extent, uint8_t *rgb,
                                 moraine_error *error);

/* How many squares of `side` pixels a picture is cut into, across and down: as near its own size as `min`
 * to `max` of them allow. */
mr_extent mr_picture_grid(mr_extent picture, uint32_t side, uint32_t min, uint32_t max);

#endif
