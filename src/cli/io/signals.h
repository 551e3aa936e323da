/* SIGINT, SIGTERM and SIGHUP, as flags that long-running work polls. */
#ifndef MR_CLI_IO_SIGNALS_H
#define MR_CLI_IO_SIGNALS_H

#include <stdbool.h>

/* Turns SIGPIPE and SIGXFSZ into write errors, and a fault on a truncated memory-mapped file into a
 * message. */
void mr_signals_init(void);
/* From now on the three signals only set the flags below, for a graceful stop. If a SIGINT is not handled
 * within a few seconds, another one kills. Ten seconds after a SIGTERM or SIGHUP the process exits, whatever
 * it is waiting for. */
void mr_signals_catch(void);
/* For the server: a first SIGTERM allows `drain_seconds` more, and a SIGINT acts like a second SIGTERM. */
void mr_signals_serve(double drain_seconds);
/* Ends the process within ten seconds, signal or not; with status 1 once it has `failed`. */
void mr_signals_end_soon(bool failed);
/* Acts as a SIGTERM would. */
void mr_signals_terminate(void);
/* While `waiting` for input, a signal also makes the read fail with EINTR. */
void mr_signals_waiting(bool waiting);

/* Any of the three signals has arrived. */
bool mr_interrupted(void);
/* SIGTERM or SIGHUP has come: the program must end, not just its present work. */
bool mr_terminated(void);
/* SIGINT has come, or a second of the others: the user will not wait for work to finish. */
bool mr_must_stop_now(void);
void mr_interrupt_clear(void);

#endif
