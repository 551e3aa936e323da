/* A watchdog: the engine counts as stalled when its heartbeat stops. */
#include "server/health.h"

#include "base/os.h"

#define STALL_SECONDS 30.0 /* more than a layer of the longest chunk takes on a CPU */

void mr_health_init(mr_health *health, mr_log *log) {
    *health = (mr_health){.log = log};
    pthread_mutex_init(&health->lock, NULL);
}

void mr_health_free(mr_health *health) {
    pthread_mutex_destroy(&health->lock);
}

void mr_health_heartbeat(mr_health *health) {
    atomic_store(&health->heartbeat_at, mr_seconds());
}

void mr_health_set_failure(mr_health *health, const moraine_error *failure) {
    pthread_mutex_lock(&health->lock);
    const bool had_failed = health->failure.status != MORAINE_OK;
    health->failure = failure ? *failure : (moraine_error){0};
    pthread_mutex_unlock(&health->lock);
    if (failure && !had_failed)
        mr_log_add(health->log, "requests cannot succeed: %s", failure->message);
    else if (!failure && had_failed)
        mr_log_add(health->log, "the engine works again");
}

void mr_health_forget_failure(mr_health *health) {
    pthread_mutex_lock(&health->lock);
    health->failure = (moraine_error){0};
    pthread_mutex_unlock(&health->lock);
}

const char *mr_health_check(mr_health *health, moraine_error *cause) {
    const double heartbeat_at = atomic_load(&health->heartbeat_at),
                 silence = heartbeat_at ? mr_seconds() - heartbeat_at : 0;
    pthread_mutex_lock(&health->lock);
    *cause = health->failure;
    const char *trouble = cause->status != MORAINE_OK ? "failed" : silence > STALL_SECONDS ? "stalled" : NULL;
    if (trouble && cause->status == MORAINE_OK) {
        mr_error_set(cause, MORAINE_ERROR_DEVICE,
                     "the engine has made no progress for %.0f s: check the GPU and the model's disk, then "
                     "restart the server",
                     silence);
        mr_log_add_throttled(health->log, &health->stall_throttle, "%s", cause->message);
    }
    pthread_mutex_unlock(&health->lock);
    return trouble;
}
