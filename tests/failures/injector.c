/* Decides which call fails, from $FAILURE; injector.h describes the variables. */
#include "failures/injector.h"

#include "base/hash.h"

#include <execinfo.h>
#include <inttypes.h>
#include <link.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DEPTH = 7 }; /* frames, of which two are the injector's */

static FILE *record;
static struct {
    char kind[16], action[16];
    uint64_t site, nth;
} chosen;
static _Atomic uint64_t arrivals;
static _Thread_local bool deciding;

__attribute__((constructor)) static void start(void) {
    const char *path = getenv("FAILURE_LOG"), *failure = getenv("FAILURE");
    char site[32] = "", nth[32] = "";
    if (failure && sscanf(failure, "%15s %31s %31s %15s", chosen.kind, site, nth, chosen.action) != 4)
        abort();
    chosen.site = strtoull(site, NULL, 16);
    chosen.nth = strtoull(nth, NULL, 10);
    backtrace(&(void *){0}, 1); /* the first call loads a library */
    FILE *opened = path ? fopen(path, "ae") : NULL;
    if (opened)
        setvbuf(opened, NULL, _IONBF, 0);
    record = opened;
}

/* The same in every run. */
static uint64_t offset_of(void *address) {
    Dl_info info;
    struct link_map *object = NULL;
    if ((uintptr_t)address <= UINT32_MAX) /* the program itself, which has a fixed place */
        return (uintptr_t)address;
    return dladdr1(address, &info, (void **)&object, RTLD_DL_LINKMAP) ? (uintptr_t)address - object->l_addr
                                                                      : 0;
}

static fate decide_at(const char *kind, const char *name, void *const *frames, int count) {
    uint64_t site = mr_hash_bytes(name, strlen(name));
    char addresses[20 * DEPTH] = "";
    for (int i = 2, used = 0; i < count; i++) {
        const uint64_t offset = offset_of(frames[i]) - 1;
        site = mr_random_at(site, offset);
        used += snprintf(addresses + used, sizeof addresses - (size_t)used, " %" PRIx64, offset);
    }
    const bool strikes = site == chosen.site && ++arrivals == chosen.nth;
    if (strikes || !chosen.nth)
        fprintf(record, "%s %s %" PRIx64 "%s\n", kind, name, site, addresses);
    if (!strikes)
        return GOES_ON;
    return !strcmp(chosen.action, "kill") ? IS_KILLED : !strcmp(chosen.action, "short") ? IS_SHORT : FAILS;
}

fate decide(const char *kind, const char *name) {
    if (!record || deciding || (chosen.nth && strcmp(kind, chosen.kind) != 0))
        return GOES_ON;
    if (chosen.nth && arrivals >= chosen.nth)
        return !strcmp(chosen.action, "lasting") ? FAILS : GOES_ON;
    deciding = true;
    void *frames[DEPTH];
    const int count = backtrace(frames, DEPTH);
    const fate decided = decide_at(kind, name, frames, count);
    deciding = false;
    return decided;
}
