#include "server/request_memory.h"

#include "base/numbers.h"
#include "base/os.h"

#define ALLOWANCE (512 * MR_MIB)
#define SMALL_SHARE MR_MIB           /* is never refused: the limit on connections bounds their sum */
#define MEDIUM_SHARE (16 * MR_MIB)   /* a conversation that fills the context */
#define MEDIUM_RESERVE (64 * MR_MIB) /* which larger shares leave free */
#define MOST_SHARE (384 * MR_MIB)    /* so that any request fits by itself */
#define SLOW_SECONDS 1.0 /* of transferring or preparing, after which a request may have to give way */
#define GRAIN (SMALL_SHARE / 16)

/* `lack` bytes are missing for a share of `wanted`. No request gives way unless that can make the room. */
static mr_grant make_room(mr_connections *all, const mr_connection *asker, size_t wanted, size_t lack) {
    const double now = mr_seconds();
    size_t leaving = 0, passing = 0;
    mr_connection *largest = NULL;
    for (mr_connection *c = all->first; c; c = c->next) {
        if (c == asker || c->share <= SMALL_SHARE || c->activity == MR_ACTIVITY_GENERATING)
            continue;
        const bool waits_for_client = c->activity != MR_ACTIVITY_PREPARING && !c->lacks_ram;
        const bool must_yield =
            now - c->since >= SLOW_SECONDS && (waits_for_client || wanted <= MEDIUM_SHARE);
        if (c->evicted)
            leaving += c->share;
        else if (must_yield || !c->lacks_ram) /* two never wait for each other */
            passing += c->share;
        if (must_yield && !c->evicted && (!largest || c->share > largest->share))
            largest = c;
    }
    if (leaving + passing < lack)
        return MR_GRANT_REFUSED;
    if (largest && leaving < lack) {
        mr_log_add_throttled(all->log, &all->ram_told,
                             "the RAM for requests is used up: a slow one that holds %zu MiB gives way",
                             (size_t)(largest->share / MR_MIB));
        mr_connection_evict(largest);
    }
    return MR_GRANT_LATER;
}

mr_grant mr_request_memory_reserve(mr_connections *all, mr_connection *connection, size_t bytes,
                                   bool can_wait) {
    const size_t wanted = mr_round_up(MR_MIN(bytes, MOST_SHARE), GRAIN);
    if (wanted <= connection->share)
        return MR_GRANT_GIVEN;
    const size_t ceiling = wanted <= MEDIUM_SHARE ? ALLOWANCE : ALLOWANCE - MEDIUM_RESERVE;
    pthread_mutex_lock(&all->lock);
    const size_t sum = all->shares - connection->share + wanted;
    const mr_grant grant = wanted <= SMALL_SHARE || sum <= ceiling ? MR_GRANT_GIVEN
                           : can_wait ? make_room(all, connection, wanted, sum - ceiling)
                                      : MR_GRANT_REFUSED;
    if (grant == MR_GRANT_GIVEN) {
        all->shares = sum;
        connection->share = wanted;
    }
    if (connection->lacks_ram && grant != MR_GRANT_LATER) /* it has either given way, or need not */
        connection->evicted = false;
    connection->lacks_ram = grant == MR_GRANT_LATER;
    pthread_mutex_unlock(&all->lock);
    return grant;
}

void mr_request_memory_release(mr_connections *all, mr_connection *connection, size_t kept) {
    if (kept >= connection->share)
        return;
    pthread_mutex_lock(&all->lock);
    all->shares -= connection->share - kept;
    connection->share = kept;
    pthread_mutex_unlock(&all->lock);
}
