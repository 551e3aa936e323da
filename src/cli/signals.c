#include "cli/signals.h"

#include <signal.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

enum { PATIENCE_SECONDS = 3 };

static atomic_bool interrupted, terminated, terminated_again, reading;
static _Atomic time_t interrupted_at;

/* A signal that comes just before a read does not end it. So until the wait is over, an alarm follows. */
static void on_signal(int number) {
    if (reading)
        alarm(1);
    if (number == SIGALRM)
        return;
    if (number != SIGINT) {
        terminated_again = atomic_exchange(&terminated, true);
    } else if (!interrupted) {
        interrupted_at = time(NULL);
        interrupted = true;
    } else if (time(NULL) - interrupted_at >= PATIENCE_SECONDS) {
        signal(SIGINT, SIG_DFL);
        raise(SIGINT);
    }
}

static void install(int number, int flags) {
    struct sigaction before, action = {.sa_handler = on_signal, .sa_flags = flags};
    sigemptyset(&action.sa_mask);
    if (number == SIGHUP && sigaction(number, NULL, &before) == 0 && before.sa_handler == SIG_IGN)
        return; /* under nohup */
    sigaction(number, &action, NULL);
}

void mr_signals_init(void) {
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
}

void mr_signals_catch(void) {
    mr_signals_waiting(false);
}

void mr_signals_waiting(bool waiting) {
    int flags = waiting ? 0 : SA_RESTART;
    reading = waiting;
    if (waiting)
        install(SIGALRM, 0);
    else
        alarm(0);
    install(SIGINT, flags);
    install(SIGTERM, flags);
    install(SIGHUP, flags);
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
