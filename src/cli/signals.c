#include "cli/signals.h"

#include "base/os_console.h"

#include <stdatomic.h>
#include <time.h>

enum { PATIENCE_SECONDS = 3 };

static atomic_bool interrupted, terminated, terminated_again;
static _Atomic time_t interrupted_at;

static bool on_signal(mr_signal signal) {
    if (signal == MR_SIGNAL_TERMINATE) {
        terminated_again = atomic_exchange(&terminated, true);
        return true;
    }
    if (!interrupted) {
        interrupted_at = time(NULL);
        interrupted = true;
    }
    return time(NULL) - interrupted_at < PATIENCE_SECONDS;
}

void mr_signals_init(void) {
    mr_signals_ignore_writes();
    mr_signals_explain_lost_files("\nmoraine: a file of the model has shrunk while in use, or its disk has "
                                  "failed or gone: check the disk and the files, then start again\n");
}

void mr_signals_catch(void) {
    mr_signals_route(on_signal, false);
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

bool mr_hurried(void) {
    return interrupted || terminated_again;
}

void mr_interrupt_clear(void) {
    interrupted = false;
}
