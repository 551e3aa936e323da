/* Gives a copy of the program a simulated GPU, on which the kernels that $IDLE or $CRASHING names fail. */
#include "selftest/faulty.h"

#include <stdlib.h>

__attribute__((constructor)) static void install(void) {
    faulty_install(&(mr_sim_config){0}, (faults){.idle = getenv("IDLE"), .crashing = getenv("CRASHING")});
}
