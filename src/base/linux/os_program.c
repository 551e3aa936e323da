/* Other programs on Linux. */
#include "base/os_program.h"

#include "base/os_disk.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

mr_path mr_program_find(const char *name) {
    for (const char *folder = getenv("PATH"); folder && *folder; folder += *folder == ':') {
        const size_t length = strcspn(folder, ":");
        const mr_path path = mr_path_of("%.*s/%s", (int)length, folder, name);
        mr_path_facts facts;
        if (*folder == '/' && mr_path_examine(path.text, &facts) && facts.regular && !access(path.text, X_OK))
            return path;
        folder += length;
    }
    return (mr_path){0};
}

moraine_status mr_program_set_variable(const char *name, const char *value, moraine_error *error) {
    const int failed = *value ? setenv(name, value, 1) : unsetenv(name);
    return failed ? mr_fail_memory(error, "the environment") : MORAINE_OK;
}

moraine_status mr_program_exec(const char *const *arguments, int *exit_status, moraine_error *error) {
    /* Ignored signals would stay so, in the program and in all that it runs. */
    void (*const on_pipe)(int) = signal(SIGPIPE, SIG_DFL), (*const on_size)(int) = signal(SIGXFSZ, SIG_DFL);
    execv(arguments[0], (char *const *)arguments);
    const int failure = errno;
    signal(SIGPIPE, on_pipe);
    signal(SIGXFSZ, on_size);
    *exit_status = EXIT_FAILURE;
    return mr_fail(error, MORAINE_ERROR_IO, "cannot run %s: %s", arguments[0],
                   failure == ENOENT ? "its interpreter is missing, so install it again" : strerror(failure));
}

mr_path mr_program_self(void) {
    return mr_path_resolve("/proc/self/exe");
}

/* Forks twice, so that the program is no child of whatever later takes this process's place. It inherits
 * `held`. Returns an errno value. */
static int start_orphan(const char *const *arguments, int output, int held) {
    const pid_t child = fork();
    if (child == 0) {
        const int input = open("/dev/null", O_RDONLY | O_CLOEXEC);
        if (input < 0 || setsid() < 0 || dup2(input, STDIN_FILENO) < 0 || dup2(output, STDOUT_FILENO) < 0 ||
            dup2(output, STDERR_FILENO) < 0 || fcntl(held, F_SETFD, 0) < 0)
            _exit(errno);
        _exit(posix_spawn(&(pid_t){0}, arguments[0], NULL, NULL, (char *const *)arguments, environ));
    }
    if (child < 0)
        return errno;
    int status = 0;
    while (waitpid(child, &status, 0) < 0 && errno == EINTR)
        continue;
    return WEXITSTATUS(status);
}

/* The watch is a pipe whose writing end only that program holds. */
moraine_status mr_program_detach(const char *const *arguments, const char *log, int *watch,
                                 moraine_error *error) {
    const int output = open(log, O_WRONLY | O_APPEND | O_CLOEXEC);
    if (output < 0)
        return mr_fail(error, MORAINE_ERROR_IO, "cannot write %s: %s", log, strerror(errno));
    int ends[2] = {-1, -1};
    const int failure = pipe2(ends, O_CLOEXEC) ? errno : start_orphan(arguments, output, ends[1]);
    close(output);
    if (ends[1] >= 0)
        close(ends[1]);
    if (failure && ends[0] >= 0)
        close(ends[0]);
    *watch = ends[0];
    return failure ? mr_fail(error, MORAINE_ERROR_IO, "cannot run %s: %s", arguments[0], strerror(failure))
                   : MORAINE_OK;
}

bool mr_program_has_ended(int watch) {
    return poll(&(struct pollfd){.fd = watch}, 1, 0) > 0;
}
