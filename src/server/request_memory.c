/* When the budget is used up, a request waits for others to finish, has the largest slow one evicted, or is
 * refused. */
#include "server/request_memory.h"

#include "base/numbers.h"
#include "base/os.h"

#define BUDGET (512 * MR_MIB)
#define SMALL_REQUEST MR_MIB          /* is never refused: the limit on connections bounds their sum */
#define MEDIUM_REQUEST (16 * MR_MIB)  /* a conversation that fills the context */
#define MEDIUM_HEADROOM (64 * MR_MIB) /* which larger requests leave free */
#define MAX_REQUEST (384 * MR_MIB)    /* so that any request fits by itself */
#define SLOW_SECONDS 1.0              /* of transferring or preparing, after which a request may be evicted */
#define GRAIN (SMALL_REQUEST / 16)

/* `missing` bytes are lacking for a reservation of `wanted`. No request is evicted unless that can make the
 * room. */
static mr_grant make_room(mr_connections *all, const mr_connection *requester, size_t wanted,
                          size_t missing) {
    const double now = mr_seconds();
    size_t being_freed = 0, freed_soon = 0;
    mr_connection *largest = NULL;
    for (mr_connection *c = all->first; c; c = c->next) {
        if (c == requester || c->reserved <= SMALL_REQUEST || c->activity == MR_ACTIVITY_GENERATING)
            continue;
        const bool waits_for_client = c->activity != MR_ACTIVITY_PREPARING && !c->awaits_ram;
        const bool evictable =
            now - c->since >= SLOW_SECONDS && (waits_for_client || wanted <= MEDIUM_REQUEST);
        if (c->evicted)
            being_freed += c->reserved;
        else if (evictable || !c->awaits_ram) /* two never wait for each other */
            freed_soon += c->reserved;
        if (evictable && !c->evicted && (!largest || c->reserved > largest->reserved))
            largest = c;
    }
    if (being_freed + freed_soon < missing)
        return MR_GRANT_REFUSED;
    if (largest && being_freed < missing) {
        mr_log_add_throttled(all->log, &all->ram_throttle,
                             "the RAM for requests is used up: a slow one that holds %zu MiB is evicted",
                             (size_t)(largest->reserved / MR_MIB));
        mr_connection_evict(largest);
    }
    return MR_GRANT_LATER;
}

mr_grant mr_request_memory_reserve(mr_connections *all, mr_connection *connection, size_t bytes,
                                   bool can_wait) {
    const size_t wanted = mr_round_up(MR_MIN(bytes, MAX_REQUEST), GRAIN);
    if (wanted <= connection->reserved)
        return MR_GRANT_GIVEN;
    const size_t ceiling = wanted <= MEDIUM_REQUEST ? BUDGET : BUDGET - MEDIUM_HEADROOM;
    pthread_mutex_lock(&all->lock);
    const size_t sum = all->reserved_total - connection->reserved + wanted;
    const mr_grant grant = wanted <= SMALL_REQUEST || sum <= ceiling ? MR_GRANT_GIVEN
                           : can_wait ? make_room(all, connection, wanted, sum - ceiling)
                                      : MR_GRANT_REFUSED;
    if (grant == MR_GRANT_GIVEN) {
        all->reserved_total = sum;
        connection->reserved = wanted;
    }
    if (connection->awaits_ram && grant != MR_GRANT_LATER) /* it was refused, or has its RAM */
        connection->evicted = false;
    connection->awaits_ram = grant == MR_GRANT_LATER;
    pthread_mutex_unlock(&all->lock);
    return grant;
}

void mr_request_memory_release(mr_connections *all, mr_connection *connection, size_t kept) {
    if (kept >= connection->reserved)
        return;
    pthread_mutex_lock(&all->lock);
    all->reserved_total -= connection->reserved - kept;
    connection->reserved = kept;
    pthread_mutex_unlock(&all->lock);
}
