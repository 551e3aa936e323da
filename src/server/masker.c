/* The queue of tasks that wait for a mask, and its thread. */
#include "server/masker.h"

#include "base/work.h"

#include <stdlib.h>

struct mr_masker {
    pthread_t thread;
    atomic_bool cancelled; /* the current task */
    pthread_mutex_t lock;  /* for the rest */
    pthread_cond_t changed;
    mr_task *first, *current;
    bool stopping;
};

static bool is_wanted(void *masker) {
    return !((mr_masker *)masker)->cancelled;
}

static void *compute_masks(void *argument) {
    mr_masker *m = argument;
    pthread_mutex_lock(&m->lock);
    while (!m->stopping) {
        mr_task *task = m->current = m->first;
        if (!task) {
            pthread_cond_wait(&m->changed, &m->lock);
            continue;
        }
        m->first = task->next_to_mask;
        m->cancelled = false;
        pthread_mutex_unlock(&m->lock);
        mr_work_begin((mr_supervisor){.user = m, .proceed = is_wanted});
        task->mask = mr_turn_allowed(task->turn);
        mr_work_end();
        pthread_mutex_lock(&m->lock);
        task->masking = MR_MASK_COMPUTED;
        pthread_cond_broadcast(&m->changed);
    }
    pthread_mutex_unlock(&m->lock);
    return NULL;
}

static void destroy(mr_masker *masker) {
    pthread_cond_destroy(&masker->changed);
    pthread_mutex_destroy(&masker->lock);
    free(masker);
}

moraine_status mr_masker_new(mr_masker **masker, moraine_error *error) {
    mr_masker *made = calloc(1, sizeof *made);
    if (!made)
        return mr_fail_memory(error, "the server");
    pthread_mutex_init(&made->lock, NULL);
    pthread_cond_init(&made->changed, NULL);
    if (pthread_create(&made->thread, NULL, compute_masks, made) != 0) {
        destroy(made);
        return mr_fail_memory(error, "the thread that computes masks");
    }
    *masker = made;
    return MORAINE_OK;
}

void mr_masker_free(mr_masker *masker) {
    if (!masker)
        return;
    pthread_mutex_lock(&masker->lock);
    masker->stopping = true;
    pthread_cond_broadcast(&masker->changed);
    pthread_mutex_unlock(&masker->lock);
    pthread_join(masker->thread, NULL);
    destroy(masker);
}

/* To the task, or else to the queue's end. */
static mr_task **link_to(mr_masker *masker, const mr_task *task) {
    mr_task **link = &masker->first;
    while (*link && *link != task)
        link = &(*link)->next_to_mask;
    return link;
}

void mr_masker_poll(mr_masker *masker, mr_task *task) {
    if (task->masking == MR_MASK_COMPUTED) {
        task->masking = MR_MASK_READY;
        moraine_job_suspend(task->job, false);
    } else if (task->masking == MR_MASK_DUE) {
        pthread_mutex_lock(&masker->lock);
        task->masking = MR_MASK_QUEUED;
        task->next_to_mask = NULL;
        *link_to(masker, task) = task;
        pthread_cond_broadcast(&masker->changed);
        pthread_mutex_unlock(&masker->lock);
    }
}

void mr_masker_cancel(mr_masker *masker, mr_task *task) {
    if (task->masking != MR_MASK_QUEUED)
        return;
    pthread_mutex_lock(&masker->lock);
    mr_task **link = link_to(masker, task);
    if (*link)
        *link = task->next_to_mask;
    while (masker->current == task && task->masking == MR_MASK_QUEUED) {
        masker->cancelled = true;
        pthread_cond_wait(&masker->changed, &masker->lock);
    }
    pthread_mutex_unlock(&masker->lock);
}
