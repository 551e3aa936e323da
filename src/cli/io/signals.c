/* The signal flags, and a watchdog thread that forces an exit when shutdown hangs. */
#include "cli/io/signals.h"

#include "base/os.h"
#include "base/os_console.h"
#include "base/os_process.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#define SHUTDOWN_SECONDS 10.0 /* for saving, once the work has ended */
#define WATCH_SECONDS 0.2

enum { GRACE_SECONDS = 3 };

static atomic_bool interrupted, terminated, terminated_again;
static _Atomic time_t interrupted_at;
static _Atomic double draining, end_at = INFINITY;
static atomic_int end_status;
static atomic_bool serving;

static bool on_signal(mr_signal signal) {
    if (signal == MR_SIGNAL_TERMINATE) {
        terminated_again = atomic_exchange(&terminated, true);
        return true;
    }
    if (!interrupted) {
        interrupted_at = time(NULL);
        interrupted = true;
    }
    return time(NULL) - interrupted_at < GRACE_SECONDS;
}

/* ---- The watchdog ---- */

static void *explain_end(void *unused) {
    static const char message[] =
        "moraine: ending by force, as a disk, a lock or the GPU does not answer: what "
        "was not saved yet is left out\n";
    mr_stream_write(stderr, message, sizeof message - 1);
    return unused;
}

/* It takes no lock and writes nothing itself, since standard error may be what is blocked. */
static void *run_watchdog(void *unused) {
    (void)unused;
    double deadline = INFINITY;
    while (mr_seconds() < fmin(deadline, end_at)) {
        const double shutdown_deadline = mr_seconds() + SHUTDOWN_SECONDS - 3 * WATCH_SECONDS;
        if (terminated_again || (interrupted && serving))
            deadline = fmin(deadline, shutdown_deadline);
        else if (terminated)
            deadline = fmin(deadline, shutdown_deadline + draining);
        mr_sleep(WATCH_SECONDS);
    }
    const int status = end_at <= deadline ? end_status : EXIT_FAILURE;
    pthread_t thread;
    if (status != EXIT_SUCCESS && pthread_create(&thread, NULL, explain_end, NULL) == 0)
        mr_sleep(WATCH_SECONDS / 2);
    _Exit(status);
}

static void start_watchdog(void) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, run_watchdog, NULL) == 0)
        pthread_detach(thread);
}

void mr_signals_serve(double drain_seconds) {
    draining = drain_seconds;
    serving = true;
}

void mr_signals_end_soon(bool failed) {
    if (failed)
        end_status = EXIT_FAILURE;
    end_at = fmin(end_at, mr_seconds() + SHUTDOWN_SECONDS - 2 * WATCH_SECONDS);
}

/* ---- The flags ---- */

void mr_signals_init(void) {
    mr_signals_ignore_writes();
    mr_signals_explain_lost_files("\nmoraine: a file of the model has shrunk while in use, or its disk has "
                                  "failed or gone: check the disk and the files, then start again\n");
}

void mr_signals_catch(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_watchdog);
    mr_signals_route(on_signal, false);
}

void mr_signals_terminate(void) {
    on_signal(MR_SIGNAL_TERMINATE);
}

void mr_signals_waiting(bool waiting) {
    mr_signals_route(on_signal, waiting);
}

bool mr_interrupted(void) {
    return interrupted || terminated;
}

bool mr_terminated(void) {
    return terminated;
}

bool mr_must_stop_now(void) {
    return interrupted || terminated_again;
}

void mr_interrupt_clear(void) {
    interrupted = false;
}
