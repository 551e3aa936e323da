/* Orders to load or unload the model, from connections' threads to the engine's. A later order replaces one
 * that has not been taken up yet, and the outcome answers both. */
#ifndef MR_SERVER_LOAD_ORDERS_H
#define MR_SERVER_LOAD_ORDERS_H

#include "base/error.h"

#include <pthread.h>

typedef struct mr_load_order {
    uint64_t number; /* from 1; 0 is no order */
    bool load;       /* or else unload */
} mr_load_order;

typedef struct mr_load_outcome {
    bool loaded;
    moraine_error error; /* why the order could not be carried out */
} mr_load_outcome;

/* The fields are private. */
typedef struct mr_load_orders {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    mr_load_order latest;
    uint64_t answered; /* the number of the latest order that has its outcome */
    mr_load_outcome outcome;
} mr_load_orders;

void mr_load_orders_init(mr_load_orders *orders);
void mr_load_orders_free(mr_load_orders *orders);

mr_load_order mr_load_orders_place(mr_load_orders *orders, bool load);
/* Waits up to `seconds`. False if the order has no outcome yet. */
bool mr_load_orders_wait(mr_load_orders *orders, mr_load_order order, double seconds,
                         mr_load_outcome *outcome);

/* ---- For the engine's thread ---- */

/* The latest order, unless it has its outcome. */
mr_load_order mr_load_orders_pending(mr_load_orders *orders);
/* Answers the orders up to `number`; with UINT64_MAX, all future ones too. */
void mr_load_orders_answer(mr_load_orders *orders, uint64_t number, const mr_load_outcome *outcome);

#endif
