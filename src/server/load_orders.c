/* The latest order to load or unload, and the latest outcome, under one lock. */
#include "server/load_orders.h"

#include "base/os_process.h"

void mr_load_orders_init(mr_load_orders *orders) {
    *orders = (mr_load_orders){0};
    pthread_mutex_init(&orders->lock, NULL);
    mr_cond_init(&orders->changed);
}

void mr_load_orders_free(mr_load_orders *orders) {
    pthread_cond_destroy(&orders->changed);
    pthread_mutex_destroy(&orders->lock);
}

mr_load_order mr_load_orders_place(mr_load_orders *orders, bool load) {
    pthread_mutex_lock(&orders->lock);
    const mr_load_order order = orders->latest = (mr_load_order){orders->latest.number + 1, load};
    pthread_mutex_unlock(&orders->lock);
    return order;
}

bool mr_load_orders_wait(mr_load_orders *orders, mr_load_order order, double seconds,
                         mr_load_outcome *outcome) {
    pthread_mutex_lock(&orders->lock);
    if (orders->answered < order.number)
        mr_cond_wait_for(&orders->changed, &orders->lock, seconds);
    const bool answered = orders->answered >= order.number;
    *outcome = orders->outcome;
    pthread_mutex_unlock(&orders->lock);
    return answered;
}

mr_load_order mr_load_orders_pending(mr_load_orders *orders) {
    pthread_mutex_lock(&orders->lock);
    const mr_load_order order =
        orders->latest.number > orders->answered ? orders->latest : (mr_load_order){0};
    pthread_mutex_unlock(&orders->lock);
    return order;
}

void mr_load_orders_answer(mr_load_orders *orders, uint64_t number, const mr_load_outcome *outcome) {
    pthread_mutex_lock(&orders->lock);
    orders->answered = number;
    orders->outcome = *outcome;
    pthread_cond_broadcast(&orders->changed);
    pthread_mutex_unlock(&orders->lock);
}
