/* The operating system: the libraries of a GPU's driver, which are loaded for good. */
#ifndef MR_BASE_OS_LIBRARY_H
#define MR_BASE_OS_LIBRARY_H

/* `name` is a path, or a file's name to look for where the system keeps its libraries. NULL on failure. */
void *mr_library_open(const char *name);
/* Why the calling thread's last mr_library_open failed. */
const char *mr_library_failure(void);
/* NULL if there is none. */
void *mr_library_symbol(void *library, const char *name);
/* The file that `symbol` came from, or NULL. The text is never freed. */
const char *mr_library_path(const void *symbol);

#endif
