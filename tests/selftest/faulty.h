/* A simulated GPU that wants testing, as a real one does, and has the faults that a real one might. */
#ifndef MR_TESTS_SELFTEST_FAULTY_H
#define MR_TESTS_SELFTEST_FAULTY_H

#include "sim/sim.h"

typedef struct faults {
    bool wrong_tiles;     /* see mr_sim_misplace_tiles */
    const char *idle;     /* kernels whose names start so do nothing, */
    const char *crashing; /* or fail the device */
    bool stays_down;      /* after which it does not open again */
    const char *fatal;    /* kernels that end the process with status 3, as a fault does on AMD */
    bool no_graphs;       /* the driver cannot build them, */
    bool stale_graphs;    /* or runs each only once */
    bool dead_mailbox;    /* a graph never sees the host's answer */
    const char *driver;   /* the version that it reports; may be NULL */
} faults;

void faulty_install(const mr_sim_config *config, faults chosen);
/* Since then. */
bool faulty_has_launched(const char *kernel);

#endif
