/* Parses and validates an option's value. */
#include "cli/options/option_table.h"

#include "base/numbers.h"
#include "chat/document.h"
#include "cli/io/files.h"
#include "cli/options/control_vectors.h"

#include <stdlib.h>
#include <strings.h>

bool mr_parse_digits(const char **text, uint64_t limit, uint64_t *value) {
    const char *start = *text;
    for (*value = 0; **text >= '0' && **text <= '9'; ++*text)
        if (__builtin_mul_overflow(*value, 10, value) || __builtin_add_overflow(*value, **text - '0', value))
            return false;
    return *text > start && *value <= limit;
}

static bool parse_integer(const char *text, uint64_t low, uint64_t high, mr_optional_int *integer) {
    integer->given = true;
    return mr_parse_digits(&text, high, &integer->value) && !*text && integer->value >= low;
}

/* As in 4096 or 4k. */
static bool parse_count(const char *text, uint64_t low, uint64_t high, mr_optional_int *integer) {
    const uint64_t unit = strpbrk(text, "kK") ? 1024 : 1;
    uint64_t number;
    if (!mr_parse_digits(&text, high / unit, &number) || strcasecmp(text, unit > 1 ? "k" : "") != 0)
        return false;
    *integer = (mr_optional_int){true, number * unit};
    return integer->value >= low;
}

static bool parse_float(const char *text, double low, double high, mr_optional_float *real) {
    char *end;
    double value = strtod(text, &end);
    if (end == text || *end || !(value >= low && value <= high))
        return false;
    *real = (mr_optional_float){true, (float)value};
    return true;
}

/* The unit is required: `--vram 12` is a mistake, not twelve bytes. GB means GiB, as in a GPU's
 * specification. */
bool mr_parse_size(const char *text, mr_optional_int *size) {
    char *unit;
    double bytes = strtod(text, &unit);
    if (unit != text + strspn(text, "0123456789.") || !*unit || !strchr("MmGg", *unit) ||
        (unit[1] && strcasecmp(unit + 1, "B") != 0 && strcasecmp(unit + 1, "iB") != 0))
        return false;
    bytes *= (double)(*unit == 'M' || *unit == 'm' ? MR_MIB : MR_GIB);
    if (bytes < 1 || bytes > 0x1p60)
        return false;
    *size = (mr_optional_int){true, (uint64_t)bytes};
    return true;
}

/* As in 90s, 10m or 2h. A bare number is seconds. */
static bool parse_duration(const char *text, mr_optional_int *seconds) {
    *seconds = (mr_optional_int){.given = true};
    if (!strcmp(text, "off"))
        return true;
    if (!mr_parse_digits(&text, INT32_MAX, &seconds->value))
        return false;
    seconds->value *= *text == 'h' ? 3600 : *text == 'm' ? 60 : 1;
    return !*text || (strchr("smh", *text) && !text[1]);
}

static bool parse_range(const char *text, mr_range *range) {
    uint64_t first, last;
    if (!mr_parse_digits(&text, INT32_MAX, &first) || *text++ != ' ' ||
        !mr_parse_digits(&text, INT32_MAX, &last))
        return false;
    *range = (mr_range){(uint32_t)first, (uint32_t)last};
    return !*text && last >= MR_MAX(first, 1);
}

static bool parse_direction(const char *text, uint32_t *layer) {
    static const char single[] = "single:";
    mr_optional_int number = {0};
    const bool valid = !strncmp(text, single, strlen(single))
                           ? parse_integer(text + strlen(single), 1, INT32_MAX, &number)
                           : !strcmp(text, "per-layer");
    *layer = (uint32_t)number.value;
    return valid;
}

static bool names_devices(const char *text) {
    bool indices = *text >= '0' && *text <= '9' && !text[strspn(text, "0123456789,")];
    return indices || !strcmp(text, "auto") || !strcmp(text, "cpu") || !strcmp(text, "reference");
}

static bool parse_vision(const char *text, mr_optional_int *device) {
    static const char *const names[] = {
        [MR_VISION_AUTO] = "auto", [MR_VISION_GPU] = "gpu", [MR_VISION_CPU] = "cpu", [MR_VISION_OFF] = "off"};
    for (*device = (mr_optional_int){.given = true}; device->value < MR_COUNT(names); device->value++)
        if (!strcmp(text, names[device->value]))
            return true;
    return false;
}

moraine_status mr_option_set(const mr_option *o, const char *name, const char *value, mr_settings *settings,
                             moraine_error *error) {
    void *field = (char *)settings + o->offset;
    char range[64];
    const char *expected = NULL; /* set if `value` is wrong */
    switch (o->kind) {
    case MR_VALUE_FLAG:
        *(bool *)field = true;
        break;
    case MR_VALUE_TEXT:
    case MR_VALUE_LIST:
        if (mr_input_utf8_length(mr_text_of(value)) < strlen(value))
            return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                           "%s is not in UTF-8: convert it, or set the terminal and the shell to UTF-8",
                           name);
        *(const char **)field = value;
        if (field == &settings->api_key)
            settings->api_key_is_flag = *name == '-';
        break;
    case MR_VALUE_MODEL:
    case MR_VALUE_FILE:
    case MR_VALUE_FOLDER:
        *(const char **)field = value;
        expected = *value ? NULL : "a name";
        break;
    case MR_VALUE_DEVICES:
        *(const char **)field = value;
        expected = names_devices(value) ? NULL : "auto, cpu, reference or indices of GPUs";
        break;
    case MR_VALUE_INTEGER:
        snprintf(range, sizeof range, "a whole number from %.0f to %.0f", o->low, o->high);
        expected = parse_count(value, (uint64_t)o->low, (uint64_t)o->high, field) ? NULL : range;
        break;
    case MR_VALUE_SEED:
        expected = parse_integer(value, 0, UINT64_MAX, field) ? NULL : "a whole number below 2^64";
        break;
    case MR_VALUE_SIZE:
        expected = mr_parse_size(value, field) ? NULL : "a size in M or G, such as 12G";
        break;
    case MR_VALUE_DURATION:
        expected = parse_duration(value, field) ? NULL : "a duration in s, m or h, such as 10m, or off";
        break;
    case MR_VALUE_SWITCH:
        *(mr_optional_int *)field = (mr_optional_int){true, !strcmp(value, "on")};
        expected = !strcmp(value, "on") || !strcmp(value, "off") ? NULL : "on or off";
        break;
    case MR_VALUE_KV:
        *(mr_optional_int *)field =
            (mr_optional_int){true, strcmp(value, "int8") ? MORAINE_KV_F16 : MORAINE_KV_INT8};
        expected = !strcmp(value, "f16") || !strcmp(value, "int8") ? NULL : "f16 or int8";
        break;
    case MR_VALUE_VISION:
        expected = parse_vision(value, field) ? NULL : "auto, gpu, cpu or off";
        break;
    case MR_VALUE_ROPE_SCALING:
        *(mr_optional_int *)field =
            (mr_optional_int){true, strcmp(value, "yarn") ? MORAINE_ROPE_NONE : MORAINE_ROPE_YARN};
        expected = !strcmp(value, "none") || !strcmp(value, "yarn") ? NULL : "none or yarn";
        break;
    case MR_VALUE_FLOAT:
        snprintf(range, sizeof range, "a number from %g to %g", o->low, o->high);
        expected = parse_float(value, o->low, o->high, field) ? NULL : range;
        break;
    case MR_VALUE_EFFORT:
        expected = mr_effort_parse(mr_text_of(value), field) ? NULL : "low, medium or xhigh";
        break;
    case MR_VALUE_FILES:
    case MR_VALUE_SCALED_FILES: {
        mr_repeated *lists = field;
        if (lists->count == MR_MAX_REPEATS)
            return mr_fail(error, MORAINE_ERROR_ARGUMENT, "give %s at most %d times", name, MR_MAX_REPEATS);
        lists->values[lists->count++] = value;
        const bool scaled = o->kind == MR_VALUE_SCALED_FILES;
        expected = mr_cvec_is_list(value, scaled) ? NULL
                   : scaled                       ? "a name and a number, as in calm.gguf:0.5"
                                                  : "a name";
        break;
    }
    case MR_VALUE_RANGE:
        expected = parse_range(value, field) ? NULL : "a first and a last layer, as in 4 44";
        break;
    case MR_VALUE_CVEC_MODE:
        *(bool *)field = !strcmp(value, "project");
        expected = !strcmp(value, "add") || !strcmp(value, "project") ? NULL : "add or project";
        break;
    case MR_VALUE_CVEC_DIR:
        expected = parse_direction(value, field) ? NULL : "per-layer, or single:K for a layer K from 1 on";
        break;
    }
    return expected ? mr_fail(error, MORAINE_ERROR_ARGUMENT, "%s takes %s, not '%s'", name, expected, value)
                    : MORAINE_OK;
}

const char *mr_option_words(const mr_option *o) {
    switch (o->kind) {
    case MR_VALUE_DEVICES:
        return "auto cpu reference";
    case MR_VALUE_SWITCH:
        return "on off";
    case MR_VALUE_KV:
        return "f16 int8";
    case MR_VALUE_VISION:
        return "auto gpu cpu off";
    case MR_VALUE_ROPE_SCALING:
        return "none yarn";
    case MR_VALUE_EFFORT:
        return "low medium xhigh";
    case MR_VALUE_CVEC_MODE:
        return "add project";
    default:
        return NULL;
    }
}
