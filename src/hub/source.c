/* The settings that Hugging Face's own tools take from the environment. */
#include "hub/source.h"

#include "base/numbers.h"
#include "base/path.h"
#include "base/text.h"
#include "hub/certificates.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

enum { CONNECTIONS = 8, RETRIES = 10 };

/* Drops the white space that pasting adds. The value is not quoted in a message, since it may be a secret. */
static moraine_status read_word(const char *name, mr_text text, char *word, size_t capacity,
                                moraine_error *error) {
    while (text.length && isspace((unsigned char)text.data[0]))
        text = mr_text_skip(text, 1);
    while (text.length && isspace((unsigned char)text.data[text.length - 1]))
        text.length--;
    for (size_t i = 0; i < text.length; i++) {
        if (i + 1 == capacity || !isgraph((unsigned char)text.data[i]))
            return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                           "%s must be one word of fewer than %zu ASCII characters", name, capacity);
        word[i] = text.data[i];
    }
    return MORAINE_OK;
}

static moraine_status read_variable(const char *name, char *word, size_t capacity, moraine_error *error) {
    return *word ? MORAINE_OK : read_word(name, mr_text_of(getenv(name)), word, capacity, error);
}

static bool is_set(const char *name) {
    static const char *const words[] = {"1", "on", "yes", "true"};
    const char *value = getenv(name);
    for (size_t i = 0; value && i < MR_COUNT(words); i++)
        if (!strcasecmp(value, words[i]))
            return true;
    return false;
}

/* The token that `hf auth login` has stored, if any. */
static moraine_status read_stored_token(mr_hub_source *source, moraine_error *error) {
    static const mr_path_rule rules[] = {
        {"HF_TOKEN_PATH", ""}, {"HF_HOME", "/token"}, {"XDG_CACHE_HOME", "/huggingface/token"}};
    mr_path path = mr_path_from_environment(rules, MR_COUNT(rules));
    if (!path.text[0])
        path = mr_path_of("~/.cache/huggingface/token");
    if (!strncmp(path.text, "~/", 2))
        path = mr_path_of("%s%s", mr_path_usual(MR_FOLDER_HOME).text, path.text + 1);
    FILE *file = fopen(path.text, "rb");
    if (!file)
        return MORAINE_OK;
    char bytes[2 * sizeof source->token];
    const mr_text text = {bytes, fread(bytes, 1, sizeof bytes, file)};
    fclose(file);
    return read_word(path.text, text, source->token, sizeof source->token, error);
}

moraine_status mr_hub_source_from_environment(mr_hub_source *source, const char *token,
                                              moraine_error *error) {
    const char *certificates = getenv("SSL_CERT_FILE");
    *source = (mr_hub_source){.certificates =
                                  certificates && *certificates ? certificates : mr_system_certificates(),
                              .connections = CONNECTIONS,
                              .retries = RETRIES};
    char *endpoint = source->endpoint;
    if (is_set("HF_HUB_OFFLINE"))
        return mr_fail(error, MORAINE_ERROR_IO,
                       "files are missing, and HF_HUB_OFFLINE forbids asking the hub: unset it");
    MR_TRY(read_word("--hf-token", mr_text_of(token), source->token, sizeof source->token, error));
    MR_TRY(read_variable("HF_TOKEN", source->token, sizeof source->token, error));
    MR_TRY(read_variable("HUGGING_FACE_HUB_TOKEN", source->token, sizeof source->token, error));
    if (!source->token[0] && !is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
        MR_TRY(read_stored_token(source, error));
    MR_TRY(read_variable("HF_ENDPOINT", endpoint, sizeof source->endpoint, error));
    if (!*endpoint)
        snprintf(endpoint, sizeof source->endpoint, "https://huggingface.co");
    for (size_t length = strlen(endpoint); length && endpoint[length - 1] == '/';)
        endpoint[--length] = '\0';
    if (strncmp(endpoint, "https://", 8) != 0 && strncmp(endpoint, "http://", 7) != 0)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "HF_ENDPOINT must start with https:// or http://");
    return MORAINE_OK;
}
