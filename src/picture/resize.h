/* Bicubic resizing with antialiasing, with the rounding of Pillow, which the model's own preprocessor uses.
 */
#ifndef MR_PICTURE_RESIZE_H
#define MR_PICTURE_RESIZE_H

#include "picture/picture.h"

/* Pixels of four bytes, which the caller frees. NULL if RAM runs out. */
uint8_t *mr_resize(const uint8_t *pixels, mr_extent from, mr_extent to);

#endif
