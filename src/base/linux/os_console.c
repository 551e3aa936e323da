/* Standard streams and signals on Linux. */
#include "base/os_console.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

moraine_status mr_streams_prepare(moraine_error *error) {
    if (fcntl(STDOUT_FILENO, F_GETFD) < 0)
        return mr_fail(error, MORAINE_ERROR_IO, "standard output is closed");
    for (int descriptor = STDIN_FILENO; descriptor <= STDERR_FILENO; descriptor++)
        if (fcntl(descriptor, F_GETFD) < 0 && open("/dev/null", O_RDWR) != descriptor)
            return mr_fail(error, MORAINE_ERROR_IO, "cannot open /dev/null: %s", strerror(errno));
    return MORAINE_OK;
}

bool mr_stream_is_terminal(FILE *stream) {
    return isatty(fileno(stream));
}

bool mr_stream_takes_escapes(FILE *stream) {
    const char *terminal = getenv("TERM");
    return mr_stream_is_terminal(stream) && !(terminal && !strcmp(terminal, "dumb"));
}

int mr_stream_columns(FILE *stream) {
    struct winsize window;
    return ioctl(fileno(stream), TIOCGWINSZ, &window) == 0 ? window.ws_col : 0;
}

void mr_stream_write(FILE *stream, const char *bytes, size_t count) {
    fwrite(bytes, 1, count, stream);
}

int mr_stdin_byte(void) {
    return getc(stdin);
}

bool mr_stdin_has_keys(void) {
    struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
    return poll(&input, 1, MR_PASTE_MILLISECONDS) == 1 && input.revents == POLLIN;
}

/* ---- Signals ---- */

static bool (*_Atomic route)(mr_signal);
static atomic_bool waiting;

/* A signal that comes just before a read does not end it. So until the wait is over, an alarm follows. */
static void on_signal(int number) {
    if (waiting)
        alarm(1);
    if (number != SIGALRM && !route(number == SIGINT ? MR_SIGNAL_INTERRUPT : MR_SIGNAL_TERMINATE)) {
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

void mr_signals_ignore_writes(void) {
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
}

static const char *lost_file_message;

static void on_bus_error(int number, siginfo_t *cause, void *context) {
    static atomic_flag told = ATOMIC_FLAG_INIT;
    (void)context;
    if (cause->si_code != BUS_ADRERR) {
        signal(number, SIG_DFL);
        raise(number);
        return;
    }
    while (atomic_flag_test_and_set(&told)) /* every thread that computes may come here */
        pause();
    const ssize_t written = write(STDERR_FILENO, lost_file_message, strlen(lost_file_message));
    (void)written;
    _exit(EXIT_FAILURE);
}

void mr_signals_explain_lost_files(const char *message) {
    struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO};
    sigemptyset(&action.sa_mask);
    lost_file_message = message;
    sigaction(SIGBUS, &action, NULL);
}

void mr_signals_route(bool (*handler)(mr_signal signal), bool reading) {
    int flags = reading ? 0 : SA_RESTART;
    route = handler;
    waiting = reading;
    if (reading)
        install(SIGALRM, 0);
    else
        alarm(0);
    install(SIGINT, flags);
    install(SIGTERM, flags);
    install(SIGHUP, flags);
}
