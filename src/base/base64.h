/* Base64 in the standard alphabet. */
#ifndef MR_BASE_BASE64_H
#define MR_BASE_BASE64_H

#include "base/text.h"

/* With padding. */
void mr_base64_encode(mr_text bytes, mr_buffer *out);
/* Padding is optional, and white space is skipped. Anything else that is not base64 gives false, and leaves
 * `out` as long as it was. */
bool mr_base64_decode(mr_text coded, mr_buffer *out);

#endif
