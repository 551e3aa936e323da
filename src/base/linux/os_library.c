/* Loading shared libraries on Linux. */
#include "base/os_library.h"

#include <dlfcn.h>
#include <stddef.h>

void *mr_library_open(const char *name) {
    return dlopen(name, RTLD_NOW | RTLD_LOCAL);
}

const char *mr_library_failure(void) {
    return dlerror();
}

void *mr_library_symbol(void *library, const char *name) {
    return dlsym(library, name);
}

const char *mr_library_path(const void *symbol) {
    Dl_info origin;
    return dladdr(symbol, &origin) ? origin.dli_fname : NULL;
}
