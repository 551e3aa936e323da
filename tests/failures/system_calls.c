/* The calls to the system that the injector can fail. The linker's --wrap leads the program's own here. */
#include "failures/injector.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* NOLINTBEGIN(bugprone-reserved-identifier, bugprone-macro-parentheses) */

/* Returns whether the call fails. */
static bool carry_out(fate decided, int cause) {
    if (decided == IS_KILLED)
        raise(SIGKILL);
    if (decided == FAILS)
        errno = cause;
    return decided == FAILS;
}

#define WRAP(kind, cause, type, failure, name, parameters, arguments)                                        \
    type __real_##name parameters;                                                                           \
    type __wrap_##name parameters {                                                                          \
        return carry_out(decide(kind, #name), cause) ? failure : __real_##name arguments;                    \
    }

/* clang-format off */
WRAP("memory", ENOMEM, void *, NULL, malloc, (size_t a), (a))
WRAP("memory", ENOMEM, void *, NULL, calloc, (size_t a, size_t b), (a, b))
WRAP("memory", ENOMEM, void *, NULL, realloc, (void *a, size_t b), (a, b))
WRAP("memory", ENOMEM, void *, NULL, aligned_alloc, (size_t a, size_t b), (a, b))
WRAP("memory", ENOMEM, char *, NULL, strdup, (const char *a), (a))
WRAP("memory", EMFILE, int, -1, eventfd, (unsigned a, int b), (a, b))
WRAP("memory", EAGAIN, int, EAGAIN, pthread_create,
     (pthread_t *a, const pthread_attr_t *b, void *(*c)(void *), void *d), (a, b, c, d))

WRAP("disk", EMFILE, int, -1, open, (const char *a, int b, mode_t c), (a, b, c))
WRAP("disk", EMFILE, FILE *, NULL, fopen, (const char *a, const char *b), (a, b))
WRAP("disk", EMFILE, DIR *, NULL, opendir, (const char *a), (a))
WRAP("disk", EIO, struct dirent *, NULL, readdir, (DIR *a), (a))
WRAP("disk", ENOSPC, int, -1, mkostemp, (char *a, int b), (a, b))
WRAP("disk", ENOSPC, int, -1, mkdir, (const char *a, mode_t b), (a, b))
WRAP("disk", ENOSPC, int, -1, link, (const char *a, const char *b), (a, b))
WRAP("disk", EIO, int, -1, rename, (const char *a, const char *b), (a, b))
WRAP("disk", EIO, int, -1, unlink, (const char *a), (a))
WRAP("disk", EIO, int, -1, ftruncate, (int a, off_t b), (a, b))
WRAP("disk", EIO, int, -1, fsync, (int a), (a))
WRAP("disk", EIO, int, -1, fdatasync, (int a), (a))
WRAP("disk", ENOLCK, int, -1, flock, (int a, int b), (a, b))
/* clang-format on */

/* A kill comes in the middle of a transfer. */
#define WRAP_TRANSFER(cause, name, parameters, arguments)                                                    \
    ssize_t __real_##name parameters;                                                                        \
    ssize_t __wrap_##name parameters {                                                                       \
        const fate decided = decide("disk", #name);                                                          \
        size -= decided == GOES_ON ? 0 : size / 2;                                                           \
        const ssize_t done = decided == FAILS ? -1 : __real_##name arguments;                                \
        return carry_out(decided, cause) ? -1 : done;                                                        \
    }

WRAP_TRANSFER(ENOSPC, write, (int a, const void *b, size_t size), (a, b, size))
WRAP_TRANSFER(ENOSPC, pwrite, (int a, const void *b, size_t size, off_t d), (a, b, size, d))
WRAP_TRANSFER(EIO, pread, (int a, void *b, size_t size, off_t d), (a, b, size, d))

void *__real_mmap(void *address, size_t size, int access, int flags, int file, off_t offset);
void *__wrap_mmap(void *address, size_t size, int access, int flags, int file, off_t offset) {
    const bool simulators = flags & MAP_NORESERVE;
    if (!simulators && carry_out(decide(file < 0 ? "memory" : "disk", "mmap"), ENOMEM))
        return MAP_FAILED;
    return __real_mmap(address, size, access, flags, file, offset);
}

/* A sanitizer has to be the libraries' allocator itself. */
#ifndef MR_SANITIZED

static bool is_watched(const void *caller) {
    static const char *const libraries[] = {"/libjson-c", "/libpcre2", "/libjpeg", "/libpng", "/libwebp"};
    Dl_info info;
    if ((size_t)caller <= 0xffffffffU || !dladdr(caller, &info))
        return false;
    for (size_t i = 0; i < sizeof libraries / sizeof *libraries; i++)
        if (strstr(info.dli_fname, libraries[i]))
            return true;
    return false;
}

#define REPLACE(name, parameters, arguments)                                                                 \
    void *__libc_##name parameters;                                                                          \
    void *name parameters {                                                                                  \
        return is_watched(__builtin_return_address(0)) && carry_out(decide("library", #name), ENOMEM)        \
                   ? NULL                                                                                    \
                   : __libc_##name arguments;                                                                \
    }

REPLACE(malloc, (size_t size), (size))
REPLACE(calloc, (size_t nmemb, size_t size), (nmemb, size))
REPLACE(realloc, (void *ptr, size_t size), (ptr, size))

#endif

/* NOLINTEND(bugprone-reserved-identifier, bugprone-macro-parentheses) */
