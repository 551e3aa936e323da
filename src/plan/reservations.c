#include "plan/reservations.h"

#include "base/os.h"
#include "base/os_disk.h"
#include "base/os_shared.h"
#include "base/work.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define MAGIC "MRCLAIMS"
#define TRY_SECONDS 0.25
enum { VERSION = 1, GATE_SECONDS = 20 };

static mr_path path_of(const mr_reservations *ledger, uint32_t place, const char *ending) {
    return mr_path_of("%s/%" PRIu32 ".%s", ledger->folder.text, place, ending);
}

static bool is_taken(const mr_reservations *ledger, uint32_t place) {
    const mr_path path = path_of(ledger, place, "lock");
    int lock = -1;
    if (!mr_path_examine(path.text, &(mr_path_facts){0}))
        return false;
    if (mr_lock_take(path.text, 0, &lock, NULL) != MORAINE_OK)
        return true;
    mr_lock_release(lock);
    return false;
}

static void read_claim(mr_reservations *ledger, uint32_t place) {
    const int file = mr_descriptor_open(path_of(ledger, place, "claim").text, MR_OPEN_READ);
    if (file < 0)
        return;
    mr_reservation claim;
    if (mr_descriptor_read(file, 0, &claim, sizeof claim) == sizeof claim &&
        memcmp(claim.magic, MAGIC, sizeof claim.magic) == 0 && claim.gpu_count <= MORAINE_MOST_GPUS)
        ledger->others[place] = claim;
    mr_descriptor_close(file);
}

/* In short waits, so that a start can be cancelled. A try that fails at once has met no lock but an error. */
static bool take_gate(mr_reservations *ledger) {
    const mr_path path = mr_path_of("%s/gate.lock", ledger->folder.text);
    for (int tries = 0; tries < GATE_SECONDS / TRY_SECONDS; tries++) {
        const double start = mr_seconds();
        if (mr_lock_take(path.text, TRY_SECONDS, &ledger->gate, NULL) == MORAINE_OK)
            return true;
        if (mr_seconds() - start < TRY_SECONDS || !mr_work_step(MR_WORK_INTERVAL))
            break;
    }
    return false;
}

void mr_reservations_open(mr_reservations *ledger, const char *state_directory, bool create) {
    ledger->index = MR_MAX_INSTANCES;
    if (!state_directory || !state_directory[0])
        return;
    ledger->folder = mr_path_of("%s/instances", state_directory);
    const char *folder = ledger->folder.text;
    if (!(create ? mr_folder_create_private(folder, NULL) == MORAINE_OK : mr_is_folder(folder)))
        return;
    ledger->planning = take_gate(ledger);
    for (uint32_t place = MR_MAX_INSTANCES; place-- > 0;) {
        if (is_taken(ledger, place))
            read_claim(ledger, place);
        else
            ledger->index = place;
    }
}

static void name_gpu(const mr_gpu_list *lineup, uint32_t place, char name[32]) {
    memset(name, 0, 32);
    if (lineup->gpus[place].bus_id[0])
        snprintf(name, 32, "%s", lineup->gpus[place].bus_id);
    else
        snprintf(name, 32, "%" PRIu32, lineup->indices[place]);
}

static bool deduct(uint64_t *spare, uint64_t claimed) {
    *spare -= MR_MIN(*spare, claimed);
    return claimed > 0;
}

bool mr_reservations_deduct(const mr_reservations *ledger, mr_hardware *host, mr_gpu_list *lineup) {
    bool any = false;
    for (const mr_reservation *claim = ledger->others; claim < ledger->others + MR_MAX_INSTANCES; claim++) {
        any |= deduct(&host->ram_available, claim->ram);
        for (uint32_t place = 0; place < lineup->count; place++) {
            char name[32];
            name_gpu(lineup, place, name);
            for (uint32_t i = 0; i < claim->gpu_count; i++)
                if (memcmp(claim->gpus[i].name, name, sizeof name) == 0)
                    any |= deduct(&lineup->gpus[place].vram_free, claim->gpus[i].vram);
        }
    }
    return any;
}

static void join(mr_reservations *ledger) {
    if (ledger->index == MR_MAX_INSTANCES ||
        mr_lock_take(path_of(ledger, ledger->index, "lock").text, 0, &ledger->lock, NULL) != MORAINE_OK)
        return;
    ledger->file = mr_descriptor_open(path_of(ledger, ledger->index, "claim").text, MR_OPEN_UPDATE);
    ledger->joined = ledger->file >= 0;
    if (!ledger->joined)
        mr_lock_release(ledger->lock);
}

static void end_turn(mr_reservations *ledger) {
    if (ledger->planning)
        mr_lock_release(ledger->gate);
    ledger->planning = false;
}

/* In place: only the sizes change, so a reader that meets a write finds each old or new. */
void mr_reservations_post(mr_reservations *ledger, uint64_t ram, const mr_gpu_list *lineup,
                          const uint64_t *vram) {
    if (!ledger->joined)
        join(ledger);
    mr_reservation claim = {.version = VERSION, .gpu_count = lineup->count, .ram = ram};
    memcpy(claim.magic, MAGIC, sizeof claim.magic);
    for (uint32_t place = 0; place < lineup->count; place++) {
        name_gpu(lineup, place, claim.gpus[place].name);
        claim.gpus[place].vram = vram[place];
    }
    if (ledger->joined)
        mr_descriptor_write(ledger->file, 0, &claim, sizeof claim);
    end_turn(ledger);
}

void mr_reservations_close(mr_reservations *ledger) {
    end_turn(ledger);
    if (!ledger->joined)
        return;
    mr_descriptor_close(ledger->file);
    mr_file_discard(path_of(ledger, ledger->index, "claim").text);
    mr_lock_release(ledger->lock);
    ledger->joined = false;
}
