/* The settings that Hugging Face's own tools take from the environment. */
#include "hub/download.h"

#include "base/text.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

enum { CONNECTIONS = 8, RETRIES = 10 };

/* Drops the white space that pasting adds. The value is not quoted in a message, since it may be a secret. */
static moraine_status read_word(const char *variable, char *word, size_t capacity, moraine_error *error) {
    mr_text text = mr_text_of(getenv(variable));
    while (text.length && isspace((unsigned char)text.data[0]))
        text = mr_text_skip(text, 1);
    while (text.length && isspace((unsigned char)text.data[text.length - 1]))
        text.length--;
    for (size_t i = 0; i < text.length; i++) {
        if (i + 1 == capacity || !isgraph((unsigned char)text.data[i]))
            return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                           "%s must be one word of fewer than %zu ASCII characters", variable, capacity);
        word[i] = text.data[i];
    }
    return MORAINE_OK;
}

moraine_status mr_hub_source_from_environment(mr_hub_source *source, moraine_error *error) {
    const char *certificates = getenv("SSL_CERT_FILE");
    *source = (mr_hub_source){.certificates = certificates && *certificates ? certificates : NULL,
                              .connections = CONNECTIONS,
                              .retries = RETRIES};
    char *endpoint = source->endpoint;
    MR_TRY(read_word("HF_TOKEN", source->token, sizeof source->token, error));
    MR_TRY(read_word("HF_ENDPOINT", endpoint, sizeof source->endpoint, error));
    if (!*endpoint)
        snprintf(endpoint, sizeof source->endpoint, "https://huggingface.co");
    for (size_t length = strlen(endpoint); length && endpoint[length - 1] == '/';)
        endpoint[--length] = '\0';
    if (strncmp(endpoint, "https://", 8) != 0 && strncmp(endpoint, "http://", 7) != 0)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "HF_ENDPOINT must start with https:// or http://");
    return MORAINE_OK;
}
