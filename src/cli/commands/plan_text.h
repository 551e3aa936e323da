/* The memory plan as text, and the names that its JSON shares with that. */
#ifndef MR_CLI_COMMANDS_PLAN_TEXT_H
#define MR_CLI_COMMANDS_PLAN_TEXT_H

#include "moraine.h"

/* Each expert counts once, in the fastest tier that holds it. */
typedef struct mr_tier_counts {
    uint32_t vram, ram, disk;
} mr_tier_counts;

mr_tier_counts mr_count_tiers(const moraine_plan *plan);
const char *mr_mode_name(moraine_mode mode);
const char *mr_kv_name(moraine_kv kv);
moraine_status mr_plan_print(const moraine_model_info *model, const moraine_plan *plan, moraine_error *error);

#endif
