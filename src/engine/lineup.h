/* Which of several GPUs "auto" uses. Pure. */
#ifndef MR_ENGINE_LINEUP_H
#define MR_ENGINE_LINEUP_H

#include "engine/plan_cards.h"

/* Starts from the GPU of `usable` that is fastest alone, and adds each of the others that helps. The fastest
 * comes last, where the output and the draft layer are. Gives a notice of each GPU that it leaves out. */
void mr_lineup_choose(const mr_model *model, mr_hardware host, const mr_lineup *usable,
                      const moraine_options *options, mr_lineup *chosen);

#endif
