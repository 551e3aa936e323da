/* Makes chosen calls fail in a copy of the program, `moraine_failing`.
 *
 * A call's *site* is a hash of the way there, so it is the same in every run, whatever the threads do.
 *
 *   FAILURE_LOG=FILE               appends "KIND NAME SITE ADDRESS..." for each call that could fail, or with
 *                                  $FAILURE only for the chosen one; addr2line reads the addresses
 *   FAILURE="KIND SITE N ACTION"   chooses the Nth call from that site
 *
 * The kinds are `memory`, `disk`, `gpu`, and `library` for what a library allocates. The actions are `once`,
 * `lasting` (every later call of the kind fails too), `short` (half is read or written) and `kill`. */
#ifndef MR_TESTS_FAILURES_INJECTOR_H
#define MR_TESTS_FAILURES_INJECTOR_H

typedef enum fate { GOES_ON, FAILS, IS_SHORT, IS_KILLED } fate;

/* The fate of the present call. The caller carries it out. */
fate decide(const char *kind, const char *name);

#endif
