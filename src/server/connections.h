/* The open connections, what each is doing, and which to evict when there is no room for another. This keeps
 * idle and slow clients from shutting others out. */
#ifndef MR_SERVER_CONNECTIONS_H
#define MR_SERVER_CONNECTIONS_H

#include "server/log.h"

#include <stdatomic.h>

typedef enum mr_activity {
    MR_ACTIVITY_IDLE,         /* it has no request, or not all of its headers */
    MR_ACTIVITY_TRANSFERRING, /* it waits for the client to send the body, or to read the reply */
    MR_ACTIVITY_PREPARING,    /* parsing, decoding, tokenizing and compiling */
    MR_ACTIVITY_GENERATING,   /* it has a place in the queue, and is never evicted */
} mr_activity;

typedef struct mr_connection {
    struct mr_connection *next;
    int socket;
    mr_activity activity;
    double since;
    size_t reserved;     /* bytes of request_memory.h's budget */
    bool awaits_ram;     /* its thread waits for a larger reservation */
    atomic_bool evicted; /* its socket is shut, or its request is to be refused */
} mr_connection;

typedef struct mr_connections {
    mr_log *log;
    size_t limit;
    pthread_mutex_t lock; /* for the rest, and the connections' fields */
    pthread_cond_t changed;
    mr_connection *first;
    size_t count;
    uint64_t added;
    size_t reserved_total; /* over all connections */
    mr_throttle connections_throttle, descriptors_throttle, ram_throttle;
} mr_connections;

void mr_connections_init(mr_connections *all, size_t limit, mr_log *log);
void mr_connections_free(mr_connections *all);

/* NULL without RAM. */
mr_connection *mr_connections_add(mr_connections *all, int socket);
/* Before its socket is closed. Frees it. */
void mr_connections_remove(mr_connections *all, mr_connection *connection);
void mr_connections_set_activity(mr_connections *all, mr_connection *connection, mr_activity activity);
/* How many have ever been added, after waiting a moment for that to be `awaited`. */
uint64_t mr_connections_added(mr_connections *all, uint64_t awaited);

/* Whether there is room for another. If not, it evicts one, and waits a moment for that to close. */
bool mr_connections_make_room(mr_connections *all);
/* The same after the system has refused a file descriptor or a socket's memory, as `cause` says. */
void mr_connections_free_descriptor(mr_connections *all, const char *cause);
/* Needs the lock. If the server is working for its request, that is refused; otherwise it is closed. */
void mr_connection_evict(mr_connection *connection);

#endif
