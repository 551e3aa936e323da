/* The VRAM pool's allocator by itself. The simulated GPU's addresses are the host's. */
#include "backend/gpu/pool.h"
#include "sim/sim.h"
#include "support/random.h"
#include "support/testing.h"

enum { PAGE = 2 * MR_POOL_ALIGNMENT, POOL_PAGES = 40, OWNERS = 4, MAX_BLOCKS = 8, STEPS = 2000 };

/* Block 0 is several pages, like the fixed part of a state, and the others are one. */
typedef struct owner {
    uint32_t count;
    mr_address blocks[MAX_BLOCKS];
} owner;

static uint64_t limit;

static void set_limit(void *context, uint64_t new_limit) {
    (void)context;
    limit = new_limit;
}

static void moved(void *moves, const mr_pool_block *block, mr_address address) {
    ((owner *)block->owner)->blocks[block->tag] = address;
    ++*(uint32_t *)moves;
}

static uint64_t bytes_of(uint32_t tag) {
    return tag ? PAGE : 5 * PAGE;
}

static const uint8_t *contents(uint32_t owner_index, uint32_t tag) {
    static uint8_t bytes[5 * PAGE];
    uint64_t seed = 1 + owner_index * MAX_BLOCKS + tag;
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = (uint8_t)random_bits(&seed);
    return bytes;
}

/* Every block has its contents, and all the rest of the pool is the expert cache's. */
static void check(const mr_vram_pool *pool, const owner *owners) {
    uint64_t used = 0;
    mr_stream_sync(pool->stream);
    for (uint32_t i = 0; i < OWNERS; i++) {
        for (uint32_t tag = 0; tag < owners[i].count; tag++) {
            assert_true(owners[i].blocks[tag] >= pool->base + limit);
            assert_memory_equal((const void *)(uintptr_t)owners[i].blocks[tag], contents(i, tag),
                                bytes_of(tag));
            used += bytes_of(tag);
        }
    }
    assert_int_equal(mr_vram_pool_owned_bytes(pool), used);
    assert_int_equal(limit, pool->bytes - used);
}

static void compaction_keeps_contents_and_leaves_no_gap(void **state) {
    (void)state;
    mr_device *device = NULL;
    mr_sim_install(&(mr_sim_config){0});
    assert_ok(mr_device_open(0, &device, &error));
    mr_vram_pool pool = {
        .bytes = (uint64_t)POOL_PAGES * PAGE, .stream = mr_stream_new(device), .set_limit = set_limit};
    assert_ok(mr_device_alloc(device, pool.bytes, "the pool", &pool.base, &error));
    limit = pool.bytes;

    owner owners[OWNERS] = {0};
    uint32_t moves = 0, refusals = 0;
    uint64_t seed = 1;
    for (int step = 0; step < STEPS; step++) {
        const uint32_t i = (uint32_t)(random_bits(&seed) % OWNERS), tag = owners[i].count;
        if (tag == MAX_BLOCKS || (tag && random_bits(&seed) % 6 == 0)) {
            owners[i].count = (uint32_t)(random_bits(&seed) % tag);
            mr_vram_pool_free_owned(&pool, &owners[i], owners[i].count, UINT32_MAX, moved, &moves);
        } else {
            const mr_pool_block block = {.bytes = bytes_of(tag), .owner = &owners[i], .tag = tag};
            const bool fits = block.bytes <= limit;
            assert_int_equal(mr_vram_pool_alloc(&pool, block, "a block", &owners[i].blocks[tag], NULL),
                             fits ? MORAINE_OK : MORAINE_ERROR_MEMORY);
            if (fits)
                mr_stream_upload(pool.stream, owners[i].blocks[tag], contents(i, tag), block.bytes);
            owners[i].count += fits;
            refusals += !fits;
        }

        const uint64_t before = limit;
        mr_address workspace = 0;
        if (mr_vram_pool_alloc(&pool, (mr_pool_block){.bytes = 1}, "a workspace", &workspace, NULL) ==
            MORAINE_OK) {
            assert_int_equal(limit, before - MR_POOL_ALIGNMENT);
            assert_int_equal(workspace, pool.base + limit);
            assert_int_equal(mr_vram_pool_owned_bytes(&pool), pool.bytes - before);
            mr_vram_pool_free_workspace(&pool);
        }
        check(&pool, owners);
    }
    assert_true(moves > 0 && refusals > 0);
    assert_ok(mr_device_check(device, &error));
    mr_vram_pool_destroy(&pool, device);
    assert_int_equal(mr_sim_count().vram_bytes, 0);
    mr_device_close(device);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(compaction_keeps_contents_and_leaves_no_gap)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
