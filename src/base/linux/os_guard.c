/* Guarding mapped files on Linux.
 *
 * A write moves a file's mtime and ctime before it changes a byte. The mtime can be put back. The ctime
 * cannot, but a rename, a link or a chmod moves it too, so where it alone has moved, inotify says whether
 * anything was written. */
#include "base/os_guard.h"

#include "base/numbers.h"
#include "base/os_disk.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

typedef struct guarded {
    const mr_file *file;
    mr_file_version accepted; /* the latest that is known to have the bytes of the first */
    int watch;                /* -1 unless inotify hears of every write */
    bool written;
} guarded;

struct mr_file_guard {
    mr_file_guard *_Atomic next;
    pthread_mutex_t mutex;
    int inotify;
    const mr_file *changed;
    size_t count;
    guarded files[];
};

/* ---- Pages that cannot be read ---- */

static pthread_mutex_t listing = PTHREAD_MUTEX_INITIALIZER;
static mr_file_guard *_Atomic guards;
static atomic_int handlers_running;
static struct sigaction earlier_action;

static bool replace_by_zeros(uintptr_t address) {
    for (const mr_file_guard *guard = guards; guard; guard = guard->next)
        for (const guarded *g = guard->files; g < guard->files + guard->count; g++) {
            mr_file *file = (mr_file *)g->file;
            if (address - (uintptr_t)file->data >= file->size)
                continue;
            __atomic_store_n(&file->lost, true, __ATOMIC_SEQ_CST);
            return mmap((void *)file->data, file->size, PROT_READ,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0) != MAP_FAILED;
        }
    return false;
}

static void on_bus_error(int number, siginfo_t *cause, void *context) {
    const int failure = errno;
    handlers_running++;
    const bool mended = cause->si_code == BUS_ADRERR && replace_by_zeros((uintptr_t)cause->si_addr);
    handlers_running--;
    errno = failure;
    if (mended)
        return;
    if (earlier_action.sa_handler == SIG_DFL || earlier_action.sa_handler == SIG_IGN) {
        sigaction(number, &earlier_action, NULL);
        raise(number);
    } else if (earlier_action.sa_flags & SA_SIGINFO) {
        earlier_action.sa_sigaction(number, cause, context);
    } else {
        earlier_action.sa_handler(number);
    }
}

static bool is_handler_installed(void) {
    struct sigaction present;
    return sigaction(SIGBUS, NULL, &present) == 0 && present.sa_sigaction == on_bus_error;
}

static void enlist(mr_file_guard *guard) {
    pthread_mutex_lock(&listing);
    if (!guards && !is_handler_installed()) {
        struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_ONSTACK};
        sigemptyset(&action.sa_mask);
        sigaction(SIGBUS, &action, &earlier_action);
    }
    guard->next = guards;
    guards = guard;
    pthread_mutex_unlock(&listing);
}

static void delist(const mr_file_guard *guard) {
    pthread_mutex_lock(&listing);
    mr_file_guard *_Atomic *link = &guards;
    while (*link != guard)
        link = &(*link)->next;
    *link = guard->next;
    if (!guards && is_handler_installed())
        sigaction(SIGBUS, &earlier_action, NULL);
    pthread_mutex_unlock(&listing);
    while (handlers_running)
        mr_spin_pause();
}

/* ---- Writes ---- */

/* inotify does not hear of what another machine writes. */
static bool is_local(int descriptor) {
    static const uint32_t remote[] = {NFS_SUPER_MAGIC,  CIFS_SUPER_MAGIC, SMB2_SUPER_MAGIC, V9FS_MAGIC,
                                      CEPH_SUPER_MAGIC, AFS_FS_MAGIC,     FUSE_SUPER_MAGIC};
    struct statfs system;
    bool local = fstatfs(descriptor, &system) == 0;
    for (size_t i = 0; i < MR_COUNT(remote) && local; i++)
        local = (uint32_t)system.f_type != remote[i];
    return local;
}

static int start_watch(int inotify, const mr_file *file) {
    if (inotify < 0 || !is_local(file->descriptor))
        return -1;
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file->descriptor);
    return inotify_add_watch(inotify, path, IN_MODIFY | IN_CLOSE_WRITE);
}

static void read_events(mr_file_guard *guard) {
    for (struct inotify_event event; read(guard->inotify, &event, sizeof event) == sizeof event;)
        for (guarded *g = guard->files; g < guard->files + guard->count; g++)
            g->written |= g->watch == event.wd || event.mask & IN_Q_OVERFLOW;
}

/* Writes through a mapping make no event until it is closed. Only the file's owner can ask. */
static bool has_writer(int descriptor) {
    fcntl(descriptor, F_SETSIG, SIGURG); /* which is ignored, should the lease be broken in this moment */
    if (fcntl(descriptor, F_SETLEASE, F_RDLCK) != 0)
        return errno == EAGAIN;
    fcntl(descriptor, F_SETLEASE, F_UNLCK);
    return false;
}

/* Whether the ctime has moved for another reason than a write. */
static bool is_harmless(mr_file_guard *guard, const guarded *g, const mr_file_version *now) {
    if (g->watch < 0)
        return now->links != g->accepted.links;
    if (has_writer(g->file->descriptor))
        return false;
    read_events(guard);
    return !g->written;
}

static bool is_unchanged(mr_file_guard *guard, guarded *g) {
    mr_file_version now;
    if (__atomic_load_n(&g->file->lost, __ATOMIC_SEQ_CST) ||
        !mr_descriptor_version(g->file->descriptor, &now) || now.size != g->accepted.size ||
        now.modified != g->accepted.modified ||
        (now.changed != g->accepted.changed && !is_harmless(guard, g, &now)))
        return false;
    g->accepted = now;
    return true;
}

const mr_file *mr_file_guard_check(mr_file_guard *guard) {
    pthread_mutex_lock(&guard->mutex);
    for (guarded *g = guard->files; g < guard->files + guard->count && !guard->changed; g++)
        if (!is_unchanged(guard, g))
            guard->changed = g->file;
    const mr_file *changed = guard->changed;
    pthread_mutex_unlock(&guard->mutex);
    return changed;
}

moraine_status mr_file_guard_new(const mr_file *const *files, size_t count, mr_file_guard **guard,
                                 moraine_error *error) {
    mr_file_guard *made = *guard = calloc(1, sizeof *made + count * sizeof(guarded));
    if (!made)
        return mr_fail_memory(error, "the list of the model's files");
    pthread_mutex_init(&made->mutex, NULL);
    made->inotify = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    for (size_t i = 0; i < count; i++) {
        if (files[i]->descriptor < 0)
            continue;
        const int watch = start_watch(made->inotify, files[i]);
        guarded *g = &made->files[made->count++];
        *g = (guarded){.file = files[i], .accepted = files[i]->version, .watch = -1};
        if (!is_unchanged(made, g)) /* the watch knows nothing of the time before it */
            made->changed = g->file;
        g->watch = watch;
    }
    enlist(made);
    return MORAINE_OK;
}

void mr_file_guard_free(mr_file_guard *guard) {
    if (!guard)
        return;
    delist(guard);
    if (guard->inotify >= 0)
        close(guard->inotify);
    pthread_mutex_destroy(&guard->mutex);
    free(guard);
}
