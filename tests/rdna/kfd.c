/* Preloaded, this makes AMD's kernel driver seem present, so that the program goes on to load libamdhip64. */
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

int access(const char *name, int type) {
    return strcmp(name, "/dev/kfd") == 0 ? 0 : faccessat(AT_FDCWD, name, type, 0);
}
