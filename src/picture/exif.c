/* Exif data is a TIFF file, whose first directory may have the orientation. */
#include "picture/format.h"

#include <string.h>

enum { HEADER_BYTES = 8, ENTRY_BYTES = 12, ORIENTATION_TAG = 0x112, SHORT_TYPE = 3 };

void mr_read_exif(mr_picture_file *file, const uint8_t *bytes, size_t size) {
    static const char prefix[6] = "Exif";
    if (size >= sizeof prefix && !memcmp(bytes, prefix, sizeof prefix)) {
        bytes += sizeof prefix;
        size -= sizeof prefix;
    }
    if (size < HEADER_BYTES)
        return;
    const bool big = !memcmp(bytes, "MM\0*", 4);
    size_t at = mr_read_number(bytes + 4, 4, big);
    if ((!big && memcmp(bytes, "II*\0", 4) != 0) || at > size - 2)
        return;
    uint32_t entries = mr_read_number(bytes + at, 2, big);
    for (at += 2; entries > 0 && size - at >= ENTRY_BYTES; entries--, at += ENTRY_BYTES) {
        const uint32_t value = mr_read_number(bytes + at + 8, 2, big);
        if (mr_read_number(bytes + at, 2, big) == ORIENTATION_TAG &&
            mr_read_number(bytes + at + 2, 2, big) == SHORT_TYPE && value >= 1 && value <= 8)
            file->orientation = value;
    }
}
