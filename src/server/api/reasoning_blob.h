/* Reasoning in the opaque fields that clients hand back: `encrypted_content` and `signature`. It is encoded,
 * not encrypted: "moraine1." and then base64. */
#ifndef MR_SERVER_API_REASONING_BLOB_H
#define MR_SERVER_API_REASONING_BLOB_H

#include "base/text.h"

/* Appends a JSON string. */
void mr_reasoning_blob_put(mr_buffer *out, mr_text reasoning);
/* Appends the reasoning. False, with nothing appended, for a blob that another server made. */
bool mr_reasoning_blob_decode(mr_text blob, mr_buffer *reasoning);

#endif
