/* Stand-ins for the catalog's releases without the network, from tensor tables that the program embeds. */
#ifndef MR_HUB_TABLES_H
#define MR_HUB_TABLES_H

#include "hub/stand_in.h"

/* Writes stand-ins for a release whose `expert_bytes` is known. One without a table of its own gets the
 * nearest, with other types to bring it to the release's sizes; `*exact` is false then. Stand-ins for the MTP
 * layer and the encoder are those of the usual files. */
moraine_status mr_tables_write(const mr_release *release, mr_stand_ins *stand_ins, bool *exact,
                               moraine_error *error);

#endif
