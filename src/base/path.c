/* The path functions that Linux and Windows share. */
#include "base/path.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

mr_path mr_path_of(const char *format, ...) {
    mr_path path;
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(path.text, sizeof path.text, format, arguments);
    va_end(arguments);
    if (length < 0 || length >= (int)sizeof path.text)
        path.text[0] = '\0';
    return path;
}

mr_path mr_path_from_environment(const mr_path_rule *rules, size_t count) {
    for (size_t i = 0; i < count; i++) {
        const char *base = getenv(rules[i].variable);
        if (base && *base)
            return mr_path_of("%s%s", base, rules[i].below);
    }
    return (mr_path){""};
}
