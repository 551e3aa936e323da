/* The list of connections, and their eviction. */
#include "server/connections.h"

#include "base/os.h"
#include "base/os_process.h"
#include "base/socket.h"

#include <stdlib.h>

#define IDLE_SECONDS 0.1  /* that a connection may stay idle, and */
#define SLOW_SECONDS 0.25 /* transfer or prepare, before it may be evicted */
#define START_SECONDS 1.0 /* for a connection's thread to start, on a busy machine */
#define WAIT_SECONDS 0.05

void mr_connections_init(mr_connections *all, size_t limit, mr_log *log) {
    *all = (mr_connections){.log = log, .limit = limit};
    pthread_mutex_init(&all->lock, NULL);
    mr_cond_init(&all->changed);
}

void mr_connections_free(mr_connections *all) {
    pthread_mutex_destroy(&all->lock);
    pthread_cond_destroy(&all->changed);
}

mr_connection *mr_connections_add(mr_connections *all, int socket) {
    mr_connection *made = malloc(sizeof *made);
    if (!made)
        return NULL;
    pthread_mutex_lock(&all->lock);
    *made = (mr_connection){.next = all->first, .socket = socket, .since = mr_seconds()};
    all->first = made;
    all->count++;
    all->added++;
    pthread_cond_broadcast(&all->changed);
    pthread_mutex_unlock(&all->lock);
    return made;
}

void mr_connections_remove(mr_connections *all, mr_connection *connection) {
    pthread_mutex_lock(&all->lock);
    mr_connection **link = &all->first;
    while (*link != connection)
        link = &(*link)->next;
    *link = connection->next;
    all->count--;
    pthread_cond_broadcast(&all->changed);
    pthread_mutex_unlock(&all->lock);
    free(connection);
}

void mr_connections_set_activity(mr_connections *all, mr_connection *connection, mr_activity activity) {
    pthread_mutex_lock(&all->lock);
    connection->activity = activity;
    connection->since = mr_seconds();
    connection->evicted = false;
    pthread_mutex_unlock(&all->lock);
}

uint64_t mr_connections_added(mr_connections *all, uint64_t awaited) {
    pthread_mutex_lock(&all->lock);
    for (const double until = mr_seconds() + START_SECONDS; all->added < awaited && mr_seconds() < until;)
        mr_cond_wait_for(&all->changed, &all->lock, WAIT_SECONDS);
    const uint64_t added = all->added;
    pthread_mutex_unlock(&all->lock);
    return added;
}

/* ---- Eviction ---- */

void mr_connection_evict(mr_connection *connection) {
    connection->evicted = true;
    if (connection->activity != MR_ACTIVITY_PREPARING && !connection->awaits_ram)
        mr_socket_shut(connection->socket);
}

/* The one that has been idle for longest, or else the slowest; NULL if all are young or generating. */
static mr_connection *find_victim(const mr_connections *all) {
    const double now = mr_seconds();
    mr_connection *idle = NULL, *slow = NULL;
    for (mr_connection *c = all->first; c; c = c->next) {
        const bool is_idle = c->activity == MR_ACTIVITY_IDLE;
        mr_connection **best = is_idle ? &idle : &slow;
        if (c->activity != MR_ACTIVITY_GENERATING && !c->evicted &&
            now - c->since >= (is_idle ? IDLE_SECONDS : SLOW_SECONDS) &&
            (!*best || c->since < (*best)->since))
            *best = c;
    }
    return idle ? idle : slow;
}

static void evict_one(mr_connections *all) {
    mr_connection *chosen = find_victim(all);
    if (chosen && chosen->activity != MR_ACTIVITY_PREPARING && mr_socket_has_input(chosen->socket, 0) &&
        mr_seconds() - chosen->since < START_SECONDS)
        chosen = NULL; /* it is the server that is slow to read */
    if (chosen)
        mr_connection_evict(chosen);
    mr_cond_wait_for(&all->changed, &all->lock, WAIT_SECONDS);
}

bool mr_connections_make_room(mr_connections *all) {
    pthread_mutex_lock(&all->lock);
    if (all->count >= all->limit) {
        mr_log_add_throttled(
            all->log, &all->connections_throttle,
            "all %zu connections are in use: idle and slow ones are closed, and new ones wait for "
            "that; --queue and `ulimit -n` set the limit",
            all->limit);
        evict_one(all);
    }
    const bool has_room = all->count < all->limit;
    pthread_mutex_unlock(&all->lock);
    return has_room;
}

void mr_connections_free_descriptor(mr_connections *all, const char *cause) {
    pthread_mutex_lock(&all->lock);
    mr_log_add_throttled(
        all->log, &all->descriptors_throttle,
        "out of file descriptors or sockets (%s), with %zu connections: idle and slow ones are "
        "closed, and new ones wait for that; raise `ulimit -n`",
        cause, all->count);
    evict_one(all);
    pthread_mutex_unlock(&all->lock);
}
