/* The thread pool. */
#include "base/numbers.h"
#include "base/os.h"
#include "base/thread_pool.h"
#include "support/testing.h"

#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <time.h>

enum { MAX_ITEMS = 300, MAX_THREADS = 9 };

static void nap(long milliseconds) {
    nanosleep(&(struct timespec){.tv_nsec = milliseconds * 1000000}, NULL);
}

static mr_thread_pool *new_pool(uint32_t threads) {
    mr_thread_pool *pool = NULL;
    assert_ok(mr_thread_pool_new(threads, &pool, &error));
    assert_int_equal(mr_thread_pool_threads(pool), threads);
    return pool;
}

typedef struct tally {
    uint32_t threads;
    uint32_t runs[MAX_ITEMS]; /* not atomic: the pool must order them */
    atomic_bool busy[MAX_THREADS];
    atomic_bool wrong_thread;
} tally;

static void count_item(void *context, uint32_t item, uint32_t thread) {
    tally *t = context;
    if (thread >= t->threads || atomic_exchange(&t->busy[thread], true)) {
        t->wrong_thread = true;
        return;
    }
    t->runs[item]++;
    t->busy[thread] = false;
}

static void run_and_count(mr_thread_pool *pool, uint32_t threads, uint32_t items) {
    tally t = {.threads = threads};
    mr_thread_pool_run(pool, items, count_item, &t);
    assert_false(t.wrong_thread);
    for (uint32_t item = 0; item < MAX_ITEMS; item++)
        if (t.runs[item] != (item < items))
            fail_with("item %u of %u ran %u times", item, items, t.runs[item]);
}

/* More jobs than the epoch has values, and more threads than most test machines have cores. */
static void test_each_item_runs_once(void **state) {
    (void)state;
    static const uint32_t sizes[] = {1, 2, MAX_THREADS};
    for (size_t i = 0; i < MR_COUNT(sizes); i++) {
        mr_thread_pool *pool = new_pool(sizes[i]);
        for (uint32_t job = 0; job < 70000; job++)
            run_and_count(pool, sizes[i], job % 100 == 0 ? job / 100 % MAX_ITEMS : 2 + job % 19);
        mr_thread_pool_free(pool);
    }
}

typedef struct side_test {
    atomic_uint done;
    uint32_t awaited, runs;
} side_test;

static void finish_item(void *context, uint32_t item, uint32_t thread) {
    (void)item, (void)thread;
    ((side_test *)context)->done++;
}

static void await_items(void *context) {
    side_test *t = context;
    for (int naps = 0; t->done < t->awaited && naps < 20000; naps++)
        nap(1);
    t->runs += t->done == t->awaited;
}

static void test_workers_go_on_beside_the_callers_task(void **state) {
    (void)state;
    for (uint32_t threads = 1; threads <= 3; threads += 2) {
        mr_thread_pool *pool = new_pool(threads);
        for (uint32_t items = 0; items < 12; items++) {
            side_test t = {.awaited = threads > 1 && items > 1 ? items : 0};
            mr_thread_pool_run_beside(pool, items, finish_item, &t, (mr_side_task){await_items, &t});
            assert_int_equal(t.runs, 1);
            assert_int_equal(t.done, items);
        }
        mr_thread_pool_free(pool);
    }
}

static void test_limit(void **state) {
    (void)state;
    mr_thread_pool *pool = new_pool(4);
    for (uint32_t job = 0; job < 20000; job++) {
        uint32_t limit = job % 6;
        mr_thread_pool_limit(pool, limit);
        run_and_count(pool, MR_MAX(1, MR_MIN(limit, 4)), 50);
    }
    mr_thread_pool_free(pool);
}

static void test_shares_cover_a_job(void **state) {
    (void)state;
    mr_thread_pool *pool = new_pool(4);
    mr_thread_pool_limit(pool, 3);
    for (uint32_t count = 0; count < 12; count++) {
        uint32_t next = 0;
        for (uint32_t thread = 0; thread < 4; thread++) {
            const mr_share share = mr_thread_pool_share(pool, count, thread);
            assert_int_equal(share.first, next);
            assert_in_range(share.end - share.first, thread < 3 ? count / 3 : 0,
                            thread < 3 ? (count + 2) / 3 : 0);
            next = share.end;
        }
        assert_int_equal(next, count);
    }
    mr_thread_pool_free(pool);
}

static void add_item(void *context, uint32_t item, uint32_t thread) {
    ((uint64_t(*)[16])context)[thread][0] += item;
}

static void test_huge_job(void **state) {
    (void)state;
    const uint64_t items = (1 << 24) + 5;
    uint64_t sums[2][16] = {0};
    mr_thread_pool *pool = new_pool(2);
    mr_thread_pool_run(pool, (uint32_t)items, add_item, sums);
    assert_int_equal(sums[0][0] + sums[1][0], items * (items - 1) / 2);
    mr_thread_pool_free(pool);
}

typedef struct meeting {
    uint32_t expected;
    atomic_uint arrived;
    atomic_bool timed_out;
    cpu_set_t affinity[MAX_THREADS];
} meeting;

/* Returns only once every item has started, so each needs a thread of its own. */
static void meet(void *context, uint32_t item, uint32_t thread) {
    (void)item;
    meeting *m = context;
    sched_getaffinity(0, sizeof(cpu_set_t), &m->affinity[thread]);
    m->arrived++;
    for (double start = mr_seconds(); m->arrived < m->expected && !m->timed_out; nap(1))
        if (mr_seconds() - start > 20)
            m->timed_out = true;
}

static void gather_all(mr_thread_pool *pool, meeting *m) {
    *m = (meeting){.expected = mr_thread_pool_threads(pool)};
    mr_thread_pool_run(pool, m->expected, meet, m);
    assert_false(m->timed_out);
}

static double processor_seconds(void) {
    return (double)clock() / CLOCKS_PER_SEC;
}

static void test_workers_sleep_and_wake(void **state) {
    (void)state;
    mr_thread_pool *pool = new_pool(3);
    meeting m;
    for (int round = 0; round < 2; round++) {
        gather_all(pool, &m);
        mr_thread_pool_wake(pool);
        nap(100);
        double before = processor_seconds();
        nap(200);
        assert_at_most(processor_seconds() - before, 0.05, "the processor time of an idle pool");
    }
    mr_thread_pool_free(pool);
}

static void stall_first_item(void *context, uint32_t item, uint32_t thread) {
    (void)thread;
    meeting *m = context;
    if (item == 0)
        meet(m, item, 0);
    else
        m->arrived++;
}

static void test_others_take_a_slow_threads_items(void **state) {
    (void)state;
    mr_thread_pool *pool = new_pool(2);
    meeting m = {.expected = 40};
    mr_thread_pool_run(pool, m.expected, stall_first_item, &m);
    assert_false(m.timed_out);
    mr_thread_pool_free(pool);
}

static void test_workers_are_pinned_and_the_caller_is_not(void **state) {
    (void)state;
    uint32_t threads = MR_MIN(mr_thread_pool_default_threads(), MAX_THREADS);
    if (threads < 2)
        skip_because("this machine has one core");
    cpu_set_t allowed;
    assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    mr_thread_pool *pool = new_pool(threads);
    meeting m;
    gather_all(pool, &m);
    mr_thread_pool_free(pool);

    assert_true(CPU_EQUAL(&m.affinity[0], &allowed));
    for (uint32_t thread = 1; thread < threads; thread++) { /* each takes its own, and some are left */
        int before = CPU_COUNT(&allowed);
        CPU_XOR(&allowed, &allowed, &m.affinity[thread]);
        assert_int_equal(CPU_COUNT(&allowed), before - CPU_COUNT(&m.affinity[thread]));
    }
    assert_true(CPU_COUNT(&allowed) > 0);
}

static void test_default_follows_the_affinity(void **state) {
    (void)state;
    cpu_set_t allowed;
    assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    assert_in_range(mr_thread_pool_default_threads(), 1, CPU_COUNT(&allowed));

    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    uint32_t threads = mr_thread_pool_default_threads();
    mr_thread_pool *pool = new_pool(2);
    meeting m;
    gather_all(pool, &m);
    mr_thread_pool_free(pool);
    assert_int_equal(sched_setaffinity(0, sizeof allowed, &allowed), 0);
    assert_int_equal(threads, 1);
    assert_true(CPU_EQUAL(&m.affinity[1], &one));
}

static uint32_t default_threads_on(const char *topology) {
    setenv("HWLOC_SYNTHETIC", topology, 1);
    uint32_t threads = mr_thread_pool_default_threads();
    unsetenv("HWLOC_SYNTHETIC");
    return threads;
}

static void test_default_counts_cores(void **state) {
    (void)state;
    if (default_threads_on("package:2 core:16 pu:2") < 16)
        skip_because("a CPU quota hides the difference");
    assert_int_equal(default_threads_on("package:1 core:8 pu:2"), 8);
    assert_int_equal(default_threads_on("package:2 core:6 pu:2"), 12);
    assert_int_equal(default_threads_on("package:1 core:6 pu:1"), 6);
}

static uint32_t bulk_threads_on(const char *topology) {
    setenv("HWLOC_SYNTHETIC", topology, 1);
    uint32_t threads = mr_thread_pool_bulk_threads();
    unsetenv("HWLOC_SYNTHETIC");
    return threads;
}

static void test_bulk_jobs_take_second_threads_but_leave_two_processors(void **state) {
    (void)state;
    if (default_threads_on("package:2 core:16 pu:2") < 16)
        skip_because("a CPU quota hides the difference");
    assert_int_equal(bulk_threads_on("package:1 core:8 pu:2"), 14);
    assert_int_equal(bulk_threads_on("package:1 core:12 pu:2"), 16);
    assert_int_equal(bulk_threads_on("package:1 core:24 pu:2"), default_threads_on("package:1 core:24 pu:2"));
    assert_int_equal(bulk_threads_on("package:1 core:6 pu:1"), 6);
    assert_int_equal(bulk_threads_on("package:1 core:1 pu:1"), 1);
}

static void test_impossible_sizes_are_refused(void **state) {
    (void)state;
    mr_thread_pool *pool = NULL;
    moraine_error error;
    assert_int_equal(mr_thread_pool_new(0, &pool, &error), MORAINE_ERROR_ARGUMENT);
    assert_int_equal(mr_thread_pool_new(1000000, &pool, &error), MORAINE_ERROR_ARGUMENT);
    assert_non_null(strstr(error.message, "1000000"));
    assert_null(pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_each_item_runs_once),
        cmocka_unit_test(test_workers_go_on_beside_the_callers_task),
        cmocka_unit_test(test_limit),
        cmocka_unit_test(test_shares_cover_a_job),
        cmocka_unit_test(test_huge_job),
        cmocka_unit_test(test_workers_sleep_and_wake),
        cmocka_unit_test(test_others_take_a_slow_threads_items),
        cmocka_unit_test(test_workers_are_pinned_and_the_caller_is_not),
        cmocka_unit_test(test_default_follows_the_affinity),
        cmocka_unit_test(test_default_counts_cores),
        cmocka_unit_test(test_bulk_jobs_take_second_threads_but_leave_two_processors),
        cmocka_unit_test(test_impossible_sizes_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
