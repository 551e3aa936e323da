/* Unicode normalisation form C, in linear time. */
#ifndef MR_FORMAT_NFC_H
#define MR_FORMAT_NFC_H

#include "base/text.h"

/* Appends the normal form of `text`, which is valid UTF-8. */
moraine_status mr_nfc_append(mr_buffer *out, mr_text text, moraine_error *error);

#endif
