/* Gives a copy of the program the simulated GPU. */
#include "sim/sim.h"

__attribute__((constructor)) static void install(void) {
    mr_sim_install(&(mr_sim_config){0});
}
