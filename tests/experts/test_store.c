/* Experts of two sizes, whose parts need padding, read from a file of random bytes. */
#include "base/os_direct.h"
#include "base/os_pages.h"
#include "base/os_write.h"
#include "base/path.h"
#include "experts/ram_store.h"
#include "sim/sim.h"
#include "support/pages.h"
#include "support/random.h"
#include "support/scratch.h"
#include "support/testing.h"

#include <string.h>
#include <unistd.h>

enum { LAYERS = 3, PER_LAYER = 40, EXPERTS = LAYERS * PER_LAYER, FILE_BYTES = 24 << 20 };

/* Layer 1 is longer than one thread reads at once. */
static const size_t PART_BYTES[LAYERS] = {1000, 150001, 1000};

typedef struct fixture {
    mr_file file;
    mr_layer layers[LAYERS];
    mr_weights weights;
    uint32_t wanted[EXPERTS];
    mr_device *device;
    moraine_options callbacks;
    uint64_t done, total, cancel_at, unpinned;
    int notices;
} fixture;

static bool on_progress(void *user, const char *stage, uint64_t done, uint64_t total) {
    fixture *f = user;
    assert_true(stage[0] && done > f->done && done <= total);
    f->done = done;
    f->total = total;
    return done < f->cancel_at;
}

static void on_notice(void *user, const char *message) {
    assert_non_null(strstr(message, "not pinned"));
    ((fixture *)user)->notices++;
}

static void open_device(fixture *f, mr_sim_config config) {
    if (f->device)
        mr_device_close(f->device);
    mr_sim_install(&config);
    assert_ok(mr_device_open(0, &f->device, &error));
}

static int set_up(void **state) {
    fixture *f = *state = allocate(1, sizeof *f);
    uint64_t *words = allocate(FILE_BYTES, 1), seed = 1;
    for (size_t i = 0; i < FILE_BYTES / sizeof *words; i++)
        words[i] = random_bits(&seed);
    assert_ok(mr_file_open(&f->file, scratch_write("experts", words, FILE_BYTES), &error));
    free(words);

    const uint8_t *next = f->file.data + 32;
    for (int layer = 0; layer < LAYERS; layer++)
        for (int part = 0; part < MR_PARTS; part++) {
            mr_moe *moe = &f->layers[layer].moe;
            size_t bytes = moe->stride[part] = PART_BYTES[layer] + (size_t)part;
            moe->routed[part] = (mr_matrix){.data = next, .file = &f->file, .rows = 1, .row_bytes = bytes};
            next += PER_LAYER * bytes;
        }
    f->weights = (mr_weights){.dims = {.layers = LAYERS, .experts = PER_LAYER}, .layers = f->layers};
    for (uint32_t i = 0; i < EXPERTS; i++)
        f->wanted[i] = i * 49 % EXPERTS;
    f->callbacks = (moraine_options){.user = f, .progress = on_progress, .notice = on_notice};
    f->cancel_at = UINT64_MAX;
    open_device(f, (mr_sim_config){0});
    return 0;
}

static int tear_down(void **state) {
    fixture *f = *state;
    assert_int_equal(mr_sim_count().pinned_bytes, 0);
    mr_device_close(f->device);
    mr_file_close(&f->file);
    free(f);
    return 0;
}

static const mr_moe *moe_of(const fixture *f, uint32_t expert) {
    return &f->layers[expert / PER_LAYER].moe;
}

static void assert_part(const fixture *f, uint32_t expert, int part, const uint8_t *bytes) {
    const mr_matrix *matrix = &moe_of(f, expert)->routed[part];
    assert_int_equal(memcmp(bytes, matrix->data + expert % PER_LAYER * matrix->row_bytes, matrix->row_bytes),
                     0);
}

/* Returns its end. */
static const uint8_t *assert_expert(const fixture *f, uint32_t expert, const uint8_t *bytes) {
    for (int part = 0; part < MR_PARTS; part++)
        assert_part(f, expert, part, bytes + mr_expert_offset(moe_of(f, expert), part));
    return bytes + mr_expert_bytes(moe_of(f, expert));
}

/* One after another. */
static moraine_status gather(const fixture *f, mr_store *store, const uint32_t *experts, uint32_t count,
                             uint8_t *to) {
    mr_read reads[EXPERTS];
    for (uint32_t i = 0; i < count; to += mr_expert_bytes(moe_of(f, experts[i++])))
        reads[i] = (mr_read){experts[i], mr_store_host_copy(store, experts[i])->ram, to};
    return mr_store_read(store, reads, count, NULL);
}

/* Every way to an expert gives its bytes. Returns the bytes in RAM. */
static uint64_t check_store(const fixture *f, mr_store *store, bool pinned) {
    uint64_t ram_bytes = 0;
    const mr_ram_slot *last = NULL;
    const uint8_t *last_end = NULL;
    for (uint32_t expert = 0; expert < EXPERTS; expert++) {
        const uint8_t *parts[MR_PARTS];
        mr_store_parts(store, expert, parts);
        for (int part = 0; part < MR_PARTS; part++)
            assert_part(f, expert, part, parts[part]);

        const mr_ram_slot *host_copy = mr_store_host_copy(store, expert);
        assert_int_equal(host_copy->mapped,
                         pinned ? (uintptr_t)host_copy->ram : 0); /* the simulator maps one to one */
        if (!host_copy->ram)
            continue;
        assert_ptr_equal(parts[0], host_copy->ram);
        if (last && last->region == host_copy->region)
            assert_ptr_equal(host_copy->ram, last_end);
        else /* readable: a fresh page, or the simulated driver's poison */
            assert_true(host_copy->ram[-16] == 0 || host_copy->ram[-16] == 0xff);
        last = host_copy;
        last_end = assert_expert(f, expert, host_copy->ram);
        ram_bytes += (uint64_t)(last_end - host_copy->ram);
    }

    uint8_t *gathered = allocate(FILE_BYTES, 1);
    assert_int_equal(gather(f, store, f->wanted, EXPERTS, gathered), MORAINE_OK);
    const uint8_t *next = gathered;
    for (uint32_t i = 0; i < EXPERTS; i++)
        next = assert_expert(f, f->wanted[i], next);
    free(gathered);
    return ram_bytes;
}

static moraine_status try_store(fixture *f, uint64_t ram_bytes, mr_store **store, moraine_error *error) {
    const mr_store_config config = {&f->weights, f->device,     f->wanted, ram_bytes,
                                    f->unpinned, &f->callbacks, NULL};
    f->done = 0;
    return mr_store_new(&config, store, error);
}

static mr_store *new_store(fixture *f, uint64_t ram_bytes) {
    mr_store *store = NULL;
    assert_ok(try_store(f, ram_bytes, &store, &error));
    return store;
}

static void all_in_ram(void **state) {
    fixture *f = *state;
    mr_store *store = new_store(f, UINT64_MAX);
    for (uint32_t expert = 0; expert < EXPERTS; expert++)
        assert_non_null(mr_store_host_copy(store, expert)->ram);
    assert_true(mr_store_host_copy(store, EXPERTS - 1)->region > 1);
    assert_int_equal(check_store(f, store, true), f->total);
    assert_int_equal(f->done, f->total);
    assert_int_equal(f->notices, 0);
    mr_store_free(store);
}

static void the_most_wanted_in_ram(void **state) {
    fixture *f = *state;
    uint64_t ram_bytes = 0;
    for (int i = 0; i < 50; i++)
        ram_bytes += mr_expert_bytes(moe_of(f, f->wanted[i]));
    mr_store *store = new_store(f, ram_bytes + 1000);
    for (int i = 0; i < EXPERTS; i++)
        assert_int_equal(mr_store_host_copy(store, f->wanted[i])->ram != NULL, i < 50);
    assert_int_equal(check_store(f, store, true), ram_bytes);
    mr_store_free(store);
}

/* Whatever it held, it then holds nearly all that a new store would, within the same RAM. */
static void a_resumed_store_follows_the_new_plan(void **state) {
    fixture *f = *state;
    uint64_t total = 0;
    for (uint32_t expert = 0; expert < EXPERTS; expert++)
        total += mr_expert_bytes(moe_of(f, expert));
    mr_store *store = new_store(f, total / 2);
    const uint64_t sizes[] = {total / 2, total / 4 * 3, total / 3, 0, total, total, total / 2};
    for (size_t round = 0; round < MR_COUNT(sizes); round++) {
        mr_store_suspend(store);
        if (round == 2 || round == 6)
            assert_true(mr_store_drop_region(store) > 0);
        for (size_t i = 0; i < 10; i++) { /* the ranking has changed */
            const size_t other = EXPERTS - 1 - i * (round + 1);
            const uint32_t expert = f->wanted[i];
            f->wanted[i] = f->wanted[other];
            f->wanted[other] = expert;
        }
        const mr_store_config config = {&f->weights,           f->device, f->wanted, sizes[round], 0,
                                        &(moraine_options){0}, NULL};
        assert_ok(mr_store_resume(store, &config, &error));
        uint64_t held = 0, wanted = 0;
        for (uint32_t i = 0; i < EXPERTS; i++) {
            const mr_ram_slot *slot = mr_store_host_copy(store, f->wanted[i]);
            wanted += mr_expert_bytes(moe_of(f, f->wanted[i]));
            assert_true(slot->ram || wanted > sizes[round] / 100 * 99);
            if (slot->ram)
                held += (uint64_t)(assert_expert(f, f->wanted[i], slot->ram) - slot->ram);
            assert_int_equal(slot->mapped, (uintptr_t)slot->ram);
        }
        assert_true(held <= sizes[round]);
        assert_int_equal(mr_sim_count().pinned_bytes, mr_store_bytes(store));
    }
    mr_store_free(store);
}

static void none_in_ram(void **state) {
    fixture *f = *state;
    mr_store *store = new_store(f, 0);
    assert_int_equal(check_store(f, store, true), 0);
    assert_int_equal(mr_sim_count().pinned_bytes, 0);
    mr_store_free(store);
}

static void unpinned_memory_stays_usable(void **state) {
    fixture *f = *state;
    open_device(f, (mr_sim_config){.refuse_pins = true});
    mr_store *store = new_store(f, UINT64_MAX);
    assert_int_equal(check_store(f, store, false), f->total);
    assert_int_equal(f->notices, 1);
    mr_store_free(store);
}

static void pinning_stops_at_the_limit(void **state) {
    fixture *f = *state;
    f->unpinned = 8 * MR_MIB;
    mr_store *store = new_store(f, 16 * MR_MIB);
    uint64_t pinned = 0;
    for (uint32_t expert = 0; expert < EXPERTS; expert++)
        pinned += mr_store_host_copy(store, expert)->mapped ? mr_store_host_copy(store, expert)->bytes : 0;
    assert_in_range(pinned, 1, 8 * MR_MIB);
    assert_int_equal(f->notices, 1);
    mr_store_free(store);
}

static void a_refusal_leaves_room_for_other_pinned_memory(void **state) {
    fixture *f = *state;
    mr_store *store = new_store(f, UINT64_MAX);
    const uint64_t all = mr_sim_count().pinned_bytes;
    mr_store_free(store);
    for (uint64_t limit = all - 4 * MR_MIB; limit < all; limit += 2 * MR_MIB) {
        open_device(f, (mr_sim_config){.shared_limit = limit});
        store = new_store(f, UINT64_MAX);
        assert_in_range(mr_sim_count().pinned_bytes, 0, limit - 2 * MR_MIB);
        uint64_t mapped = 0;
        for (uint32_t expert = 0; expert < EXPERTS; expert++)
            mapped +=
                mr_store_host_copy(store, expert)->mapped ? mr_store_host_copy(store, expert)->bytes : 0;
        assert_true(mapped <= mr_sim_count().pinned_bytes);
        mr_store_free(store);
    }
}

/* The simulated GPU refuses to register anything, so all that is pinned is the driver's own memory. */
static void an_integrated_radeon_takes_the_drivers_memory(void **state) {
    fixture *f = *state;
    open_device(f, (mr_sim_config){.refuse_pins = true, .integrated = true, .shared_limit = MR_GIB});
    mr_device_edit_info(f->device)->registration = MR_REGISTRATION_USERPTR;
    mr_store *store = new_store(f, UINT64_MAX);
    assert_int_equal(check_store(f, store, true), f->total);
    assert_int_equal(f->notices, 0);

    const uint64_t pinned = mr_sim_count().pinned_bytes, released = mr_store_release(store);
    assert_int_equal(mr_sim_count().pinned_bytes, pinned - released);
    assert_int_equal(mr_store_reacquire(store, released), released);
    assert_int_equal(mr_sim_count().pinned_bytes, pinned);
    assert_true(mr_store_host_copy(store, EXPERTS - 1)->mapped);
    mr_store_free(store);
    assert_int_equal(mr_sim_count().pinned_bytes, 0);
}

static void a_region_asks_for_huge_pages_only_if_they_are_free(void **state) {
    fixture *f = *state;
    if (access("/sys/kernel/mm/transparent_hugepage", F_OK) != 0)
        skip_because("this kernel has no transparent huge pages");
    static mr_path root;
    root = mr_path_of("%s", scratch_path(""));
    static const char one_block[] = "Node 0, zone   Normal 9000 0 0 0 0 0 0 0 0 1 0\n";
    scratch_write("proc/buddyinfo", one_block, sizeof one_block - 1);
    mr_pages_set_root(root.text);
    mr_store *store = new_store(f, UINT64_MAX);
    mr_pages_set_root("");
    assert_true(pages_have(mr_store_host_copy(store, 0)->ram, "hg"));
    assert_false(pages_have(mr_store_host_copy(store, PER_LAYER)->ram, "hg")); /* 16 MiB */
    mr_store_free(store);
}

static uint32_t count_cached(const fixture *f) {
    uint32_t pages = 0;
    for (size_t at = 0; at < FILE_BYTES; at += MR_DIRECT_BLOCK)
        pages += mr_file_is_cached(&f->file, f->file.data + at);
    return pages;
}

static void a_store_with_slots_bypasses_the_page_cache(void **state) {
    fixture *f = *state;
    mr_store *with = new_store(f, 4096), *without = new_store(f, 0);
    uint8_t *gathered = allocate(FILE_BYTES, 1);
    mr_direct *direct = mr_direct_open(&f->file);
    fsync(f->file.descriptor);
    mr_file_evict(&f->file, f->file.data, FILE_BYTES);
    const bool testable = direct && count_cached(f) == 0;
    if (testable) {
        assert_int_equal(gather(f, with, f->wanted, EXPERTS, gathered), MORAINE_OK);
        assert_int_equal(count_cached(f), 0);
        assert_int_equal(mr_store_file_reads(with), EXPERTS - 1);
        assert_int_equal(gather(f, without, f->wanted, EXPERTS, gathered), MORAINE_OK);
        assert_true(count_cached(f) > FILE_BYTES / 2 / MR_DIRECT_BLOCK);
    }
    mr_direct_close(direct);
    free(gathered);
    mr_store_free(with);
    mr_store_free(without);
    if (!testable)
        skip_because("the temporary folder has no direct I/O, or keeps its files in RAM");
}

static void loading_can_be_cancelled(void **state) {
    fixture *f = *state;
    f->cancel_at = MR_MIB;
    mr_store *store;
    assert_int_equal(try_store(f, UINT64_MAX, &store, NULL), MORAINE_CANCELLED);
    assert_true(f->done < f->total);
}

static void a_file_that_shrinks_is_an_error(void **state) {
    fixture *f = *state;
    mr_store *store = new_store(f, 4096), *failed;
    assert_int_equal(truncate(f->file.path, FILE_BYTES / 2), 0);
    moraine_error error;
    assert_int_equal(try_store(f, UINT64_MAX, &failed, &error), MORAINE_ERROR_IO);
    assert_non_null(strstr(error.message, f->file.path));

    uint8_t *gathered = allocate(FILE_BYTES, 1);
    assert_int_equal(gather(f, store, f->wanted, EXPERTS, gathered), MORAINE_ERROR_IO);
    assert_int_equal(gather(f, store, (uint32_t[]){3}, 1, gathered), MORAINE_OK);
    assert_expert(f, 3, gathered);
    free(gathered);
    mr_store_free(store);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(all_in_ram, set_up, tear_down),
        cmocka_unit_test_setup_teardown(the_most_wanted_in_ram, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_resumed_store_follows_the_new_plan, set_up, tear_down),
        cmocka_unit_test_setup_teardown(none_in_ram, set_up, tear_down),
        cmocka_unit_test_setup_teardown(unpinned_memory_stays_usable, set_up, tear_down),
        cmocka_unit_test_setup_teardown(pinning_stops_at_the_limit, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_refusal_leaves_room_for_other_pinned_memory, set_up, tear_down),
        cmocka_unit_test_setup_teardown(an_integrated_radeon_takes_the_drivers_memory, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_region_asks_for_huge_pages_only_if_they_are_free, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(a_store_with_slots_bypasses_the_page_cache, set_up, tear_down),
        cmocka_unit_test_setup_teardown(loading_can_be_cancelled, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_file_that_shrinks_is_an_error, set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, scratch_create, scratch_remove);
}
