/* Standard streams and signals on Windows. */
#include "base/os_console.h"

#include "base/windows/win32.h"

#include <fcntl.h>
#include <io.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* Tells mingw-w64's start-up code to leave a * in an argument alone. */
int _dowildcard = 0; /* NOLINT(bugprone-reserved-identifier) */

static HANDLE handle_of(FILE *stream) {
    return fileno(stream) < 0 ? INVALID_HANDLE_VALUE : (HANDLE)_get_osfhandle(fileno(stream));
}

/* ---- Output ---- */

/* The console outlives the program. */
static struct {
    UINT code_page;
    HANDLE screen;
    DWORD mode;
} original;

static void restore_console(void) {
    fflush(stdout);
    if (original.code_page)
        SetConsoleOutputCP(original.code_page);
    if (original.screen)
        SetConsoleMode(original.screen, original.mode);
}

static void prepare_console(void) {
    original.code_page = GetConsoleOutputCP();
    SetConsoleOutputCP(CP_UTF8);
    HANDLE screen = handle_of(mr_stream_is_terminal(stderr) ? stderr : stdout);
    if (GetConsoleMode(screen, &original.mode)) {
        original.screen = screen;
        SetConsoleMode(screen,
                       (original.mode | ENABLE_PROCESSED_OUTPUT | ENABLE_VIRTUAL_TERMINAL_PROCESSING) &
                           ~(DWORD)DISABLE_NEWLINE_AUTO_RETURN);
    }
    atexit(restore_console);
}

/* Windows 11 moves a program whose window is out of sight to the slow cores, at a low clock. */
static void refuse_throttling(void) {
    PROCESS_POWER_THROTTLING_STATE state = {PROCESS_POWER_THROTTLING_CURRENT_VERSION,
                                            PROCESS_POWER_THROTTLING_EXECUTION_SPEED, 0};
    BOOL(WINAPI * set)
    (HANDLE, PROCESS_INFORMATION_CLASS, void *, DWORD) =
        (void *)GetProcAddress(GetModuleHandleW(L"kernel32.dll"), "SetProcessInformation");
    if (set)
        set(GetCurrentProcess(), ProcessPowerThrottling, &state, sizeof state);
}

moraine_status mr_streams_prepare(moraine_error *error) {
    if (GetACP() != CP_UTF8)
        return mr_fail(error, MORAINE_ERROR_IO,
                       "this Windows is too old: update to Windows 10 1903 or later");
    if (fileno(stdout) < 0)
        return mr_fail(error, MORAINE_ERROR_IO, "standard output is closed");
    _set_fmode(_O_BINARY);
    FILE *const streams[] = {stdin, stdout, stderr};
    for (size_t i = 0; i < 3; i++)
        if (fileno(streams[i]) >= 0)
            _setmode(fileno(streams[i]), _O_BINARY);
    prepare_console();
    refuse_throttling();
    return MORAINE_OK;
}

bool mr_stream_is_terminal(FILE *stream) {
    DWORD mode;
    return GetConsoleMode(handle_of(stream), &mode);
}

bool mr_stream_takes_escapes(FILE *stream) {
    DWORD mode;
    return GetConsoleMode(handle_of(stream), &mode) && mode & ENABLE_VIRTUAL_TERMINAL_PROCESSING;
}

int mr_stream_columns(FILE *stream) {
    CONSOLE_SCREEN_BUFFER_INFO screen;
    return GetConsoleScreenBufferInfo(handle_of(stream), &screen)
               ? screen.srWindow.Right - screen.srWindow.Left + 1
               : 0;
}

/* A console is given UTF-16, because the C library may hand it a character in pieces. */
void mr_stream_write(FILE *stream, const char *bytes, size_t count) {
    wchar_t *units =
        count && count < INT_MAX && mr_stream_is_terminal(stream) ? malloc(count * sizeof *units) : NULL;
    if (!units) {
        fwrite(bytes, 1, count, stream);
        return;
    }
    fflush(stream);
    DWORD length = (DWORD)MultiByteToWideChar(CP_UTF8, 0, bytes, (int)count, units, (int)count);
    WriteConsoleW(handle_of(stream), units, length, &length, NULL);
    free(units);
}

/* ---- Input ---- */

enum { TYPED = 8192, CTRL_Z = 0x1a, SIGNAL_MILLISECONDS = 100 };

/* A console gives text beyond ASCII only as UTF-16. It edits the line itself, and recalls earlier ones.
 * Returns the length, which is 0 at the end of the input and after Ctrl-C. */
static int read_typed(char *bytes, int size) {
    wchar_t units[TYPED + 1];
    DWORD count = 0, more = 0;
    if (!ReadConsoleW(handle_of(stdin), units, TYPED, &count, NULL) || !count) {
        Sleep(SIGNAL_MILLISECONDS); /* Ctrl-C ends the read before its handler has run */
        return 0;
    }
    if (IS_HIGH_SURROGATE(units[count - 1]))
        ReadConsoleW(handle_of(stdin), units + count, 1, &more, NULL);
    return units[0] == CTRL_Z
               ? 0
               : WideCharToMultiByte(CP_UTF8, 0, units, (int)(count + more), bytes, size, NULL, NULL);
}

int mr_stdin_byte(void) {
    static char line[3 * (TYPED + 1)];
    static int at, length, typed = -1;
    if (typed < 0)
        typed = mr_stream_is_terminal(stdin);
    if (!typed)
        return getc(stdin);
    for (;;) {
        if (at == length) {
            at = 0;
            if (!(length = read_typed(line, sizeof line)))
                return EOF;
        }
        if (line[at++] != '\r')
            return (unsigned char)line[at - 1];
    }
}

/* The queue also holds keys going up, and the mouse. */
bool mr_stdin_has_keys(void) {
    INPUT_RECORD events[16];
    DWORD count = 0;
    Sleep(MR_PASTE_MILLISECONDS);
    PeekConsoleInputW(handle_of(stdin), events, sizeof events / sizeof *events, &count);
    for (const INPUT_RECORD *e = events; e < events + count; e++)
        if (e->EventType == KEY_EVENT && e->Event.KeyEvent.bKeyDown && e->Event.KeyEvent.uChar.UnicodeChar)
            return true;
    return false;
}

/* ---- Signals ---- */

static bool (*_Atomic route)(mr_signal);
static _Atomic unsigned wait_number; /* odd during a wait for input */

/* Runs on a thread of its own. */
static BOOL WINAPI on_event(DWORD event) {
    const unsigned wait = wait_number;
    const bool final = event != CTRL_C_EVENT && event != CTRL_BREAK_EVENT;
    if (!route(event == CTRL_C_EVENT ? MR_SIGNAL_INTERRUPT : MR_SIGNAL_TERMINATE)) {
        restore_console();
        return FALSE;
    }
    if (final)
        route(MR_SIGNAL_TERMINATE);
    /* A signal that comes just before a read does not end it, so this goes on until the wait is over. A
     * console ends its own read at Ctrl-C, and would lose the next line if that were cancelled too. */
    const bool cancels = wait % 2 && (event != CTRL_C_EVENT || !mr_stream_is_terminal(stdin));
    for (; cancels && wait == wait_number; Sleep(SIGNAL_MILLISECONDS))
        CancelIoEx(handle_of(stdin), NULL);
    if (final) /* returning would end the process at once; this leaves it some five seconds */
        Sleep(INFINITE);
    return TRUE;
}

/* Windows reports both as errors already. */
void mr_signals_ignore_writes(void) {}

static const char *lost_file_message;

static LONG WINAPI on_exception(EXCEPTION_POINTERS *exception) {
    static atomic_flag told = ATOMIC_FLAG_INIT;
    if (exception->ExceptionRecord->ExceptionCode != EXCEPTION_IN_PAGE_ERROR)
        return EXCEPTION_CONTINUE_SEARCH;
    if (atomic_flag_test_and_set(&told)) /* every thread that computes may come here */
        Sleep(INFINITE);
    WriteFile(GetStdHandle(STD_ERROR_HANDLE), lost_file_message, (DWORD)strlen(lost_file_message),
              &(DWORD){0}, NULL);
    TerminateProcess(GetCurrentProcess(), EXIT_FAILURE);
    return EXCEPTION_CONTINUE_SEARCH;
}

void mr_signals_explain_lost_files(const char *message) {
    lost_file_message = message;
    AddVectoredExceptionHandler(0, on_exception);
}

void mr_signals_route(bool (*handler)(mr_signal signal), bool reading) {
    wait_number += wait_number % 2 != reading;
    if (!atomic_exchange(&route, handler))
        SetConsoleCtrlHandler(on_event, TRUE);
}
