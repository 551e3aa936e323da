/* The passes that the self-test runs, on a GPU and on the reference alike. Between them they launch every
 * kernel. */
#ifndef MR_SELFTEST_SCRIPTS_H
#define MR_SELFTEST_SCRIPTS_H

#include "backend/gpu/gpu.h"
#include "selftest/compare.h"
#include "selftest/random_model.h"

typedef struct mr_player mr_player;

typedef struct mr_script {
    mr_specimen_kind specimen;
    mr_gpu_limits limits;
    moraine_status (*play)(mr_player *player, moraine_error *error);
} mr_script;

enum { MR_SCRIPTS = 7, MR_PICTURE_SIDE = 3 }; /* in tokens */

/* Single operations, each on fresh inputs. */
extern const mr_script mr_scripts[MR_SCRIPTS];
/* Whole decode passes, of which a back end may record the first and replay the others. */
extern const mr_script mr_script_of_passes;

/* Who plays a script. */
typedef struct mr_cast {
    const mr_specimen *specimen;
    mr_backend *backend;
    mr_thread_pool *pool;
    /* Of the back end's GPU, or NULL. Its number of multiprocessors shapes the launches, so a script
     * overrules that with large and small ones. */
    mr_device_info *card;
} mr_cast;

/* Free the sights after a failure too. */
moraine_status mr_script_play(const mr_script *script, const mr_cast *cast, mr_sight **sights,
                              moraine_error *error);

#endif
