/* The operating system: this process, its threads' waits, and the calendar. */
#ifndef MR_BASE_OS_PROCESS_H
#define MR_BASE_OS_PROCESS_H

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

uint32_t mr_process_id(void);
/* Raises the limit on open files as far as it goes. */
void mr_process_allow_many_files(void);
/* Up to 256 bytes that nobody can guess. False, with errno, on failure. */
bool mr_entropy(void *bytes, size_t count);
struct tm mr_utc(time_t moment);

void mr_sleep(double seconds);
/* Prepares a condition for mr_cond_wait_for, whose waits a change of the date does not disturb. */
void mr_cond_init(pthread_cond_t *condition);
/* May also return early, for no reason. */
void mr_cond_wait_for(pthread_cond_t *condition, pthread_mutex_t *mutex, double seconds);
/* Gives the system the RAM that `free` has kept. */
void mr_process_trim_heap(void);

#endif
