/* The models of the Qwen3.5 family come from many publishers, who each edit the chat template, and one
 * architecture spans several generations. So their template is recognised by phrases in it, not by its
 * hash. */
#include "chat/template_version.h"

#include "base/error.h"
#include "base/hash.h"
#include "chat/markers.h"

#include <string.h>

#define UNKNOWN(version) "warning: the model has an unknown chat template; Qwen" version "'s is used instead"
#define FOREIGN                                                                                              \
    "the model's tokenizer.chat_template has no " MR_TURN_START ", so a chat in Qwen's format would be "     \
    "wrong for it: render the prompt yourself, for /v1/completions or --tokens-file, or use another file"

static bool is_qwen35_family(const moraine_model_info *info) {
    return strcmp(info->architecture, "qwen4exp") != 0;
}

static bool has_qwen_calls(const char *source) {
    return strstr(source, "<function=example_function_name>") && strstr(source, "<think>");
}

mr_template_version mr_template_version_of(const moraine_model *model) {
    const moraine_model_info *info = moraine_model_describe(model);
    const char *source = info->chat_template;
    if (!is_qwen35_family(info))
        return MR_TEMPLATE_QWEN38;
    if (!source || !has_qwen_calls(source))
        return MR_TEMPLATE_QWEN36;
    return strstr(source, "Reasoning effort is set to") ? MR_TEMPLATE_QWEN38
           : strstr(source, "preserve_thinking")        ? MR_TEMPLATE_QWEN36
                                                        : MR_TEMPLATE_QWEN35;
}

/* Whatever else a publisher changes, the turns of these models are ChatML's. */
static bool is_foreign(const char *source) {
    return source && *source && !strstr(source, MR_TURN_START);
}

moraine_status mr_template_check(const moraine_model *model, moraine_error *error) {
    return is_foreign(moraine_model_describe(model)->chat_template)
               ? mr_fail(error, MORAINE_ERROR_UNSUPPORTED, "%s", FOREIGN)
               : MORAINE_OK;
}

const char *mr_template_warning(const moraine_model *model) {
    static const uint64_t qwen = 0x8b6b0871c5db260b, unsloth = 0xc802de29cc4a52cd;
    const moraine_model_info *info = moraine_model_describe(model);
    const char *source = info->chat_template;
    if (!source)
        return NULL;
    if (is_foreign(source))
        return "warning: the model's chat template is not Qwen's, so it takes only raw prompts";
    if (is_qwen35_family(info))
        return has_qwen_calls(source) ? NULL : UNKNOWN("3.6");
    const uint64_t hash = mr_hash_bytes(source, strlen(source));
    return hash == qwen || hash == unsloth ? NULL : UNKNOWN("3.8");
}
