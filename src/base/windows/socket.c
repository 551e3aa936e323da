/* Sockets and wakeups on Windows. */
#include "base/socket.h"

#include "base/numbers.h"
#include "base/os.h"
#include "base/windows/sockets.h"
#include "base/windows/win32.h"

#include <pthread.h>
#include <string.h>

enum { GLANCE_MILLISECONDS = 20 };

static void start_once(void) {
    WSADATA about;
    WSAStartup(MAKEWORD(2, 2), &about);
}

void mr_sockets_start(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_once);
}

const char *mr_sockets_explain_lookup(int failure) {
    SetLastError((DWORD)failure);
    return mr_win32_failure();
}

/* SO_REUSEADDR would let a second server share the port here, and a restart does not need it. */
const char *mr_socket_listen(const mr_socket_address *address, int *listener, bool *port_at_fault) {
    struct sockaddr_storage where;
    memcpy(&where, address->bytes, sizeof where);
    u_long on = 1;
    const SOCKET made = WSASocketW(where.ss_family, SOCK_STREAM, 0, NULL, 0,
                                   WSA_FLAG_OVERLAPPED | WSA_FLAG_NO_HANDLE_INHERIT);
    if (made != INVALID_SOCKET && ioctlsocket(made, (long)FIONBIO, &on) == 0 &&
        setsockopt(made, IPPROTO_TCP, TCP_NODELAY, (const char *)&on, sizeof on) == 0 &&
        bind(made, (const struct sockaddr *)&where, (int)address->size) == 0 &&
        listen(made, SOMAXCONN) == 0) {
        *listener = (int)made;
        return NULL;
    }
    *port_at_fault = WSAGetLastError() == WSAEADDRINUSE || WSAGetLastError() == WSAEACCES;
    const char *failure = mr_win32_failure();
    if (made != INVALID_SOCKET)
        closesocket(made);
    return failure;
}

int mr_socket_accept(int listener, mr_socket_address *peer, const char **shortage) {
    struct sockaddr_storage where;
    int size = sizeof where;
    const SOCKET made = accept((SOCKET)listener, (struct sockaddr *)&where, &size);
    const int cause = made == INVALID_SOCKET ? WSAGetLastError() : 0;
    *shortage = cause == WSAEMFILE || cause == WSAENOBUFS ? mr_win32_failure() : NULL;
    peer->size = cause ? 0 : (uint32_t)size;
    memcpy(peer->bytes, &where, peer->size);
    return cause ? -1 : (int)made;
}

/* The second call wakes a thread that waits for the socket, which the first does not. */
void mr_socket_shut(int socket) {
    shutdown((SOCKET)socket, SD_BOTH);
    CancelIoEx(mr_handle_of(socket), NULL);
}

bool mr_socket_has_input(int socket, int milliseconds) {
    WSAPOLLFD watched = {.fd = (SOCKET)socket, .events = POLLRDNORM};
    return WSAPoll(&watched, 1, milliseconds) > 0;
}

bool mr_socket_skip(int socket) {
    char waste[1 << 16];
    return mr_socket_has_input(socket, 1000) && recv((SOCKET)socket, waste, sizeof waste, 0) > 0;
}

void mr_socket_close(int socket) {
    closesocket((SOCKET)socket);
}

int mr_wakeup_open(void) {
    HANDLE event = CreateEventW(NULL, FALSE, FALSE, NULL);
    return mr_win32_check(event != NULL) ? mr_descriptor_of(event) : -1;
}

void mr_wakeup_close(int wakeup) {
    CloseHandle(mr_handle_of(wakeup));
}

void mr_wakeup_signal(int wakeup) {
    SetEvent(mr_handle_of(wakeup));
}

bool mr_socket_has_closed(int socket) {
    char byte;
    if (socket < 0 || !mr_socket_has_input(socket, 0))
        return false;
    const int got = recv((SOCKET)socket, &byte, 1, MSG_PEEK);
    return got == 0 || (got < 0 && WSAGetLastError() != WSAEWOULDBLOCK);
}

/* Waiting for both at once would tie the socket to an event, behind the back of the library that owns it. */
bool mr_wakeup_wait(int wakeup, int socket, int milliseconds) {
    const double until = mr_seconds() + milliseconds / 1e3;
    for (int left = milliseconds; !mr_socket_has_closed(socket); left = (int)((until - mr_seconds()) * 1e3)) {
        const DWORD span = (DWORD)MR_MIN(MR_MAX(left, 0), GLANCE_MILLISECONDS);
        if (WaitForSingleObject(mr_handle_of(wakeup), span) != WAIT_TIMEOUT || left <= GLANCE_MILLISECONDS)
            return true;
    }
    return false;
}
