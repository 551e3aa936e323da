/* Tells a model from the other GGUF files that are published beside it. */
#include "base/numbers.h"
#include "base/path.h"
#include "format/gguf.h"

#include <string.h>

static bool has_extension(const char *name) {
    const char *extension = strrchr(name, '.');
    return name[0] != '.' && extension && strcmp(extension, ".gguf") == 0;
}

bool mr_gguf_is_mtp_name(const char *name) {
    return has_extension(name) && strncmp(name, "mtp-", 4) == 0;
}

bool mr_gguf_is_vision_name(const char *name) {
    return has_extension(name) && strstr(name, "mmproj");
}

static mr_gguf_role role_in_name(const char *name) {
    if (mr_gguf_is_vision_name(name))
        return MR_ROLE_VISION;
    if (mr_gguf_is_mtp_name(name))
        return MR_ROLE_MTP;
    return strncmp(name, "imatrix", 7) == 0 || strstr(name, ".imatrix.gguf") ? MR_ROLE_OTHER : MR_ROLE_MODEL;
}

/* An MTP layer has nextn tensors, and no first layer before it. */
static bool holds_only_mtp(const mr_gguf *gguf) {
    size_t count;
    const mr_tensor *tensors = mr_gguf_tensors(gguf, &count);
    bool nextn = false, first_layer = false;
    for (size_t i = 0; i < count; i++) {
        nextn |= strstr(tensors[i].name, ".nextn.") != NULL;
        first_layer |= strncmp(tensors[i].name, "blk.0.", 6) == 0;
    }
    return nextn && !first_layer;
}

mr_gguf_role mr_gguf_role_in_header(const mr_gguf *gguf) {
    static const struct {
        const char *key, *value;
        mr_gguf_role role;
    } signs[] = {
        {"general.type", "imatrix", MR_ROLE_OTHER},
        {"general.type", "adapter", MR_ROLE_OTHER},
        {"general.architecture", "controlvector", MR_ROLE_OTHER},
        {"general.architecture", "eagle3", MR_ROLE_OTHER}, /* draft models of other kinds */
        {"general.architecture", "dflash", MR_ROLE_OTHER},
        {"general.architecture", "clip", MR_ROLE_VISION},
        {"general.architecture", "qwen4exp-mtp", MR_ROLE_MTP}, /* Strata's */
    };
    for (size_t i = 0; i < MR_COUNT(signs); i++) {
        mr_text value;
        if (mr_gguf_get_text(gguf, signs[i].key, &value, NULL) == MORAINE_OK &&
            mr_text_is(value, signs[i].value))
            return signs[i].role;
    }
    return holds_only_mtp(gguf) ? MR_ROLE_MTP : MR_ROLE_MODEL;
}

mr_gguf_role mr_gguf_role_of(const char *path) {
    const char *name = mr_path_name(path);
    if (!has_extension(name) || mr_is_folder(path))
        return MR_ROLE_OTHER;
    mr_gguf *gguf;
    if (mr_gguf_open(path, &gguf, &(moraine_error){0}) != MORAINE_OK)
        return role_in_name(name);
    const mr_gguf_role role = mr_gguf_role_in_header(gguf);
    mr_gguf_close(gguf);
    return role;
}
