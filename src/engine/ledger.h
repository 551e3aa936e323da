/* What other engines have planned but not yet taken, which the system therefore still counts as free.
 *
 * Each engine locks a numbered file in one folder and keeps its claim beside it. The system releases the lock
 * of a process that dies, and a claim without its lock means nothing. A further lock lets one engine plan at
 * a time. Nothing here fails: without the folder, an engine goes by what is free. */
#ifndef MR_ENGINE_LEDGER_H
#define MR_ENGINE_LEDGER_H

#include "base/path.h"
#include "engine/plan_cards.h"

enum { MR_LEDGER_PLACES = 32 };

/* As in the file, little-endian. Later versions only grow at the end. */
typedef struct mr_claim {
    char magic[8];
    uint32_t version, gpu_count;
    uint64_t ram;
    struct {
        char name[32]; /* its bus id */
        uint64_t vram;
    } gpus[MORAINE_MOST_GPUS];
} mr_claim;

/* Start from zeros. */
typedef struct mr_ledger {
    mr_path folder;
    bool planning, joined; /* whether it holds `gate`, and `lock` and `file` */
    int gate, lock, file;
    uint32_t place; /* the first that is free, or its own */
    mr_claim others[MR_LEDGER_PLACES];
} mr_ledger;

/* Waits for its turn to plan and reads the claims. Free memory is to be measured after this. Only with
 * `create` does it make its folder, below `state_directory`, which may be NULL. */
void mr_ledger_open(mr_ledger *ledger, const char *state_directory, bool create);
/* Takes the claims out of what is free, and returns whether there are any. */
bool mr_ledger_deduct(const mr_ledger *ledger, mr_hardware *host, mr_lineup *lineup);
/* Says what this engine will still take: `ram`, and vram[place] of each GPU. This ends its turn. */
void mr_ledger_post(mr_ledger *ledger, uint64_t ram, const mr_lineup *lineup, const uint64_t *vram);
void mr_ledger_close(mr_ledger *ledger);

#endif
