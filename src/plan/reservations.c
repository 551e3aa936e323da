/* The lock files and reservation files of `instances/`. */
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

static mr_path path_of(const mr_reservations *r, uint32_t index, const char *ending) {
    return mr_path_of("%s/%" PRIu32 ".%s", r->folder.text, index, ending);
}

static bool is_taken(const mr_reservations *r, uint32_t index) {
    const mr_path path = path_of(r, index, "lock");
    int lock = -1;
    if (!mr_path_examine(path.text, &(mr_path_facts){0}))
        return false;
    if (mr_lock_take(path.text, 0, &lock, NULL) != MORAINE_OK)
        return true;
    mr_lock_release(lock);
    return false;
}

static void read_reservation(mr_reservations *r, uint32_t index) {
    const int file = mr_descriptor_open(path_of(r, index, "claim").text, MR_OPEN_READ);
    if (file < 0)
        return;
    mr_reservation reservation;
    if (mr_descriptor_read(file, 0, &reservation, sizeof reservation) == sizeof reservation &&
        memcmp(reservation.magic, MAGIC, sizeof reservation.magic) == 0 &&
        reservation.gpu_count <= MORAINE_MOST_GPUS)
        r->others[index] = reservation;
    mr_descriptor_close(file);
}

/* In short waits, so that a start can be cancelled. A try that fails at once has met no lock but an error. */
static bool take_gate(mr_reservations *r) {
    const mr_path path = mr_path_of("%s/gate.lock", r->folder.text);
    for (int tries = 0; tries < GATE_SECONDS / TRY_SECONDS; tries++) {
        const double start = mr_seconds();
        if (mr_lock_take(path.text, TRY_SECONDS, &r->gate, NULL) == MORAINE_OK)
            return true;
        if (mr_seconds() - start < TRY_SECONDS || !mr_work_step(MR_WORK_INTERVAL))
            break;
    }
    return false;
}

void mr_reservations_open(mr_reservations *r, const char *state_directory, bool create) {
    r->index = MR_MAX_INSTANCES;
    if (!state_directory || !state_directory[0])
        return;
    r->folder = mr_path_of("%s/instances", state_directory);
    const char *folder = r->folder.text;
    if (!(create ? mr_folder_create_private(folder, NULL) == MORAINE_OK : mr_is_folder(folder)))
        return;
    r->planning = take_gate(r);
    for (uint32_t index = MR_MAX_INSTANCES; index-- > 0;) {
        if (is_taken(r, index))
            read_reservation(r, index);
        else
            r->index = index;
    }
}

static void name_gpu(const mr_gpu_list *list, uint32_t stage, char name[32]) {
    memset(name, 0, 32);
    if (list->gpus[stage].bus_id[0])
        snprintf(name, 32, "%s", list->gpus[stage].bus_id);
    else
        snprintf(name, 32, "%" PRIu32, list->indices[stage]);
}

static bool deduct(uint64_t *available, uint64_t reserved) {
    *available -= MR_MIN(*available, reserved);
    return reserved > 0;
}

bool mr_reservations_deduct(const mr_reservations *r, mr_hardware *host, mr_gpu_list *list) {
    bool any = false;
    for (const mr_reservation *reservation = r->others; reservation < r->others + MR_MAX_INSTANCES;
         reservation++) {
        any |= deduct(&host->ram_available, reservation->ram);
        for (uint32_t stage = 0; stage < list->count; stage++) {
            char name[32];
            name_gpu(list, stage, name);
            for (uint32_t i = 0; i < reservation->gpu_count; i++)
                if (memcmp(reservation->gpus[i].name, name, sizeof name) == 0)
                    any |= deduct(&list->gpus[stage].vram_free, reservation->gpus[i].vram);
        }
    }
    return any;
}

static void join(mr_reservations *r) {
    if (r->index == MR_MAX_INSTANCES ||
        mr_lock_take(path_of(r, r->index, "lock").text, 0, &r->lock, NULL) != MORAINE_OK)
        return;
    r->file = mr_descriptor_open(path_of(r, r->index, "claim").text, MR_OPEN_UPDATE);
    r->joined = r->file >= 0;
    if (!r->joined)
        mr_lock_release(r->lock);
}

static void release_gate(mr_reservations *r) {
    if (r->planning)
        mr_lock_release(r->gate);
    r->planning = false;
}

/* In place: only the sizes change, so a reader that meets a write finds each old or new. */
void mr_reservations_post(mr_reservations *r, uint64_t ram, const mr_gpu_list *list, const uint64_t *vram) {
    if (!r->joined)
        join(r);
    mr_reservation reservation = {.version = VERSION, .gpu_count = list->count, .ram = ram};
    memcpy(reservation.magic, MAGIC, sizeof reservation.magic);
    for (uint32_t stage = 0; stage < list->count; stage++) {
        name_gpu(list, stage, reservation.gpus[stage].name);
        reservation.gpus[stage].vram = vram[stage];
    }
    if (r->joined)
        mr_descriptor_write(r->file, 0, &reservation, sizeof reservation);
    release_gate(r);
}

void mr_reservations_close(mr_reservations *r) {
    release_gate(r);
    if (!r->joined)
        return;
    mr_descriptor_close(r->file);
    mr_file_discard(path_of(r, r->index, "claim").text);
    mr_lock_release(r->lock);
    r->joined = false;
}
