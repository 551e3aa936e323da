/* What each file format offers picture.c. */
#ifndef MR_PICTURE_FORMAT_H
#define MR_PICTURE_FORMAT_H

#include "base/work.h"
#include "picture/picture.h"

typedef struct mr_picture_format {
    const char *name;
    bool (*recognises)(const uint8_t *bytes, size_t size);
    /* Walks the whole file. Sets its size, what its decoder needs, and its orientation if it has one. */
    moraine_status (*inspect)(mr_picture_file *file, moraine_error *error);
    /* To RGBA, as stored, into zeros. */
    moraine_status (*decode)(const mr_picture_file *file, uint8_t *rgba, size_t stride, moraine_error *error);
    bool by_rows; /* it takes a stride of 0, and so can decode into one row */
} mr_picture_format;

extern const mr_picture_format mr_jpeg_format, mr_png_format, mr_webp_format, mr_gif_format;

#define MR_CUT_SHORT "it is cut short"

#define mr_fail_damaged(error, file, cause)                                                                  \
    mr_fail(error, MORAINE_ERROR_FORMAT, "the %s image is damaged (%s): save it again",                      \
            (file)->format->name, cause)

static inline uint32_t mr_read_number(const uint8_t *bytes, size_t count, bool big_endian) {
    uint32_t value = 0;
    for (size_t i = 0; i < count; i++)
        value = value << 8 | bytes[big_endian ? i : count - 1 - i];
    return value;
}

/* Takes the orientation from a block of Exif data. Anything else leaves the file as it is. */
void mr_read_exif(mr_picture_file *file, const uint8_t *bytes, size_t size);

#endif
