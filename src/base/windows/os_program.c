/* Other programs on Windows, where a command line is one string, and npm installs batch files. */
#include "base/os_program.h"

#include "base/numbers.h"
#include "base/text.h"
#include "base/windows/win32.h"

#include <stdlib.h>

mr_path mr_program_find(const char *name) {
    static const char *const endings[] = {".exe", ".cmd", ".bat"};
    for (const char *folder = getenv("PATH"); folder && *folder; folder += strspn(folder, "\";")) {
        const size_t length = strcspn(folder, "\";");
        for (size_t i = 0; length && i < MR_COUNT(endings); i++) {
            const mr_path path = mr_path_of("%.*s\\%s%s", (int)length, folder, name, endings[i]);
            const mr_wide_path wide = mr_widen(path.text);
            const DWORD attributes = GetFileAttributesW(wide.text); /* all are set if there is no file */
            if (mr_path_is_absolute(path.text) && !(attributes & FILE_ATTRIBUTE_DIRECTORY))
                return path;
        }
        folder += length;
    }
    return (mr_path){0};
}

moraine_status mr_program_set_variable(const char *name, const char *value, moraine_error *error) {
    return _putenv_s(name, value) ? mr_fail_memory(error, "the environment") : MORAINE_OK;
}

/* Quotes as the C runtime unquotes. For a batch file the text must also pass cmd.exe: a doubled quotation
 * mark keeps it inside the quotes, and an empty substring of %cd% after each percent sign keeps it from
 * seeing a variable. */
static void add_quoted(mr_buffer *line, const char *argument, bool batch) {
    mr_buffer_add(line, "\"");
    for (size_t backslashes = 0;; argument++) {
        if (*argument == '"' || !*argument)
            for (; backslashes; backslashes--)
                mr_buffer_add(line, "\\");
        if (!*argument)
            break;
        backslashes = *argument == '\\' ? backslashes + 1 : 0;
        mr_buffer_add(line, *argument == '"'            ? (batch ? "\"" : "\\")
                            : *argument == '%' && batch ? "%%cd:~,"
                                                        : "");
        mr_buffer_append(line, (mr_text){argument, 1});
    }
    mr_buffer_add(line, "\"");
}

static moraine_status start(const char *const *arguments, STARTUPINFOA *startup, DWORD flags, HANDLE *process,
                            moraine_error *error) {
    const char *ending = strrchr(arguments[0], '.');
    const bool batch = ending && (!_stricmp(ending, ".cmd") || !_stricmp(ending, ".bat"));
    for (const char *const *argument = arguments; batch && *argument; argument++)
        if (strpbrk(*argument, "\r\n"))
            return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                           "%s is a batch file, which takes no line break in an argument: pipe the text in",
                           arguments[0]);
    char system[MAX_PATH] = "";
    GetSystemDirectoryA(system, sizeof system);
    const mr_path program = batch ? mr_path_of("%s\\cmd.exe", system) : mr_path_of("%s", arguments[0]);

    mr_buffer line = {0};
    mr_buffer_add(&line, batch ? "cmd.exe /e:on /v:off /d /s /c \"" : "");
    for (const char *const *argument = arguments; *argument; argument++) {
        mr_buffer_add(&line, argument > arguments ? " " : "");
        add_quoted(&line, *argument, batch);
    }
    mr_buffer_add(&line, batch ? "\"" : "");
    mr_buffer_append(&line, (mr_text){"", 1});
    PROCESS_INFORMATION started;
    moraine_status status = MORAINE_OK;
    if (line.failed) {
        status = mr_fail_memory(error, "a command line");
    } else if (CreateProcessA(program.text, line.data, NULL, NULL, TRUE, flags, NULL, NULL, startup,
                              &started)) {
        CloseHandle(started.hThread);
        *process = started.hProcess;
    } else {
        status = mr_fail(error, MORAINE_ERROR_IO, "cannot run %s: %s", arguments[0], mr_win32_failure());
    }
    mr_buffer_free(&line);
    return status;
}

/* The console sends Ctrl-C to both processes, and it is the other's to act on. */
static BOOL WINAPI ignore_keys(DWORD event) {
    return event == CTRL_C_EVENT || event == CTRL_BREAK_EVENT;
}

moraine_status mr_program_exec(const char *const *arguments, int *exit_status, moraine_error *error) {
    HANDLE process;
    DWORD code = EXIT_FAILURE;
    SetConsoleCtrlHandler(ignore_keys, TRUE);
    MR_TRY(start(arguments, &(STARTUPINFOA){.cb = sizeof(STARTUPINFOA)}, 0, &process, error));
    WaitForSingleObject(process, INFINITE);
    GetExitCodeProcess(process, &code);
    CloseHandle(process);
    *exit_status = (int)code;
    return MORAINE_OK;
}

mr_path mr_program_self(void) {
    mr_wide_path wide;
    const DWORD length = GetModuleFileNameW(NULL, wide.text, MR_PATH_MAX);
    return length && length < MR_PATH_MAX ? mr_narrow(wide.text) : (mr_path){0};
}

/* The program inherits only `handles`: a pipe of ours that it held would never reach its end. */
static moraine_status start_with(const char *const *arguments, HANDLE handles[2], HANDLE *process,
                                 moraine_error *error) {
    SIZE_T size = 0;
    InitializeProcThreadAttributeList(NULL, 1, 0, &size);
    STARTUPINFOEXA startup = {{.cb = sizeof startup,
                               .dwFlags = STARTF_USESTDHANDLES,
                               .hStdInput = handles[0],
                               .hStdOutput = handles[1],
                               .hStdError = handles[1]},
                              malloc(size)};
    if (!startup.lpAttributeList ||
        !InitializeProcThreadAttributeList(startup.lpAttributeList, 1, 0, &size)) {
        free(startup.lpAttributeList);
        return mr_fail_memory(error, "a process");
    }
    const DWORD flags = DETACHED_PROCESS | CREATE_NEW_PROCESS_GROUP | EXTENDED_STARTUPINFO_PRESENT;
    const moraine_status status =
        UpdateProcThreadAttribute(startup.lpAttributeList, 0, PROC_THREAD_ATTRIBUTE_HANDLE_LIST, handles,
                                  2 * sizeof(HANDLE), NULL, NULL)
            ? start(arguments, &startup.StartupInfo, flags, process, error)
            : mr_fail(error, MORAINE_ERROR_IO, "cannot run %s: %s", arguments[0], mr_win32_failure());
    DeleteProcThreadAttributeList(startup.lpAttributeList);
    free(startup.lpAttributeList);
    return status;
}

moraine_status mr_program_detach(const char *const *arguments, const char *log, int *watch,
                                 moraine_error *error) {
    SECURITY_ATTRIBUTES inherited = {sizeof inherited, NULL, TRUE};
    const mr_wide_path wide = mr_widen(log);
    HANDLE handles[] = {CreateFileW(L"NUL", GENERIC_READ, MR_SHARE_ALL, &inherited, OPEN_EXISTING, 0, NULL),
                        NULL};
    handles[1] = CreateFileW(wide.text, FILE_APPEND_DATA | FILE_READ_ATTRIBUTES | SYNCHRONIZE, MR_SHARE_ALL,
                             &inherited, OPEN_EXISTING, 0, NULL);
    HANDLE process = NULL;
    const moraine_status status =
        handles[1] == INVALID_HANDLE_VALUE
            ? mr_fail(error, MORAINE_ERROR_IO, "cannot write %s: %s", log, mr_win32_failure())
            : start_with(arguments, handles, &process, error);
    for (size_t i = 0; i < MR_COUNT(handles); i++)
        if (handles[i] != INVALID_HANDLE_VALUE)
            CloseHandle(handles[i]);
    *watch = mr_descriptor_of(process);
    return status;
}

bool mr_program_has_ended(int watch) {
    return WaitForSingleObject(mr_handle_of(watch), 0) == WAIT_OBJECT_0;
}
