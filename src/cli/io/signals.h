/* Ctrl-C and its relatives, as flags that long work polls. */
#ifndef MR_CLI_IO_SIGNALS_H
#define MR_CLI_IO_SIGNALS_H

#include <stdbool.h>

/* Makes a closed pipe or a file size limit an error of the write, not a signal, and a mapped file that is
 * lost a message. */
void mr_signals_init(void);
/* From now on SIGINT, SIGTERM and SIGHUP only set the flags below, so that work ends in good order. Once a
 * SIGINT has gone unheeded for a few seconds, another kills. Ten seconds after a SIGTERM or SIGHUP the
 * process ends, whatever it waits for. */
void mr_signals_catch(void);
/* A first SIGTERM now leaves so many seconds more, and a SIGINT has the deadline of a second one. */
void mr_signals_serve(double drain_seconds);
/* Ends the process within ten seconds, signal or not; with status 1 once it has `failed`. */
void mr_signals_end_soon(bool failed);
/* While `waiting` for input, a signal also makes the read fail with EINTR. */
void mr_signals_waiting(bool waiting);

/* Any of the three has come. */
bool mr_interrupted(void);
/* SIGTERM or SIGHUP has come: the program must end, not just its present work. */
bool mr_terminated(void);
/* SIGINT has come, or a second of the others: the user will not wait for work to finish. */
bool mr_must_stop_now(void);
void mr_interrupt_clear(void);

#endif
