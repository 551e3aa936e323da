/* Encoding and decoding the opaque form of reasoning. */
#include "server/api/reasoning_blob.h"

#include "base/base64.h"

#define VERSION "moraine1."

void mr_reasoning_blob_put(mr_buffer *out, mr_text reasoning) {
    mr_buffer_add(out, "\"" VERSION);
    mr_base64_encode(reasoning, out);
    mr_buffer_add(out, "\"");
}

bool mr_reasoning_blob_decode(mr_text blob, mr_buffer *reasoning) {
    if (!mr_text_starts(blob, mr_text_of(VERSION)))
        return false;
    blob = mr_text_skip(blob, strlen(VERSION));
    return blob.length % 4 == 0 && mr_base64_decode(blob, reasoning);
}
