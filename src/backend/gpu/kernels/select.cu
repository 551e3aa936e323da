// The indexer: scores a sequence's blocks and lists the best for each row.
#include "pages.h"

// A block takes `tile_rows` rows of one segment, and every grid_x-th page of block keys.
MR_KERNEL(score_blocks, MR_K_ATTEND_THREADS, 4, mr_k_attention) {
    constexpr int STRIDE = MR_K_SCORE_STRIDE, PIECES = MR_INDEX_HEAD / 8, STEPS = MR_INDEX_HEAD / 16;
    const int done = block_y() * a.tile_rows, rows = least(a.tile_rows, a.row_count - done);
    const size_t first = a.first_row + done;
    const mr_k_row last = a.rows[first + rows - 1];
    const int blocks = complete_blocks(last);
    if (!selects(a, last) || block_x() * PAGE_BLOCKS >= blocks)
        return;
    uint16_t *keys = reinterpret_cast<uint16_t *>(shared_memory()) + warp_id() * 16 * STRIDE; // this warp's
    uint16_t *queries = reinterpret_cast<uint16_t *>(shared_memory()) + PAGE_BLOCKS * STRIDE; // [head][row]

    for (int i = thread_id(); i < (int)a.index_heads * MR_K_SCORE_ROWS * PIECES; i += MR_K_ATTEND_THREADS) {
        int line = i / PIECES, head = line / MR_K_SCORE_ROWS, row = line % MR_K_SCORE_ROWS;
        uint16_t *to = queries + line * STRIDE + i % PIECES * 8;
        if (row < rows)
            copy_async(to, a.index_queries + ((first + row) * a.index_heads + head) * MR_INDEX_HEAD +
                               i % PIECES * 8);
        else
            store(to, Words4{});
    }

    for (int page = block_x(); page * PAGE_BLOCKS < blocks; page += grid_x()) {
        const int start = page * PAGE_BLOCKS + warp_id() * 16;
        const uint16_t *from = block_key(a, last, start);
        for (int i = lane_id(); i < 16 * PIECES; i += WARP)
            copy_async(keys + i / PIECES * STRIDE + i % PIECES * 8, from + i * 8);
        copy_commit();
        copy_wait<0>();
        sync_block();
        OperandB key[STEPS];
        MR_UNROLL
        for (int step = 0; step < STEPS; step++)
            key[step] = load_b(keys + 16 * step, STRIDE);
        Tile scores = {};
        MR_ROLLED
        for (uint32_t head = 0; head < a.index_heads; head++) {
            Tile product = {};
            MR_UNROLL
            for (int step = 0; step < STEPS; step++)
                multiply_f16(product, load_a(queries + head * MR_K_SCORE_ROWS * STRIDE + 16 * step, STRIDE),
                             key[step]);
            MR_UNROLL
            for (int i = 0; i < 8; i++)
                scores.v[i] += product.v[i] > 0 ? product.v[i] : 0;
        }
        MR_UNROLL
        for (int i = 0; i < 8; i++)
            if (tile_row(i) < rows && start + tile_col(i) < blocks)
                a.scores[(size_t)(done + tile_row(i)) * a.score_stride + start + tile_col(i)] = scores.v[i];
        sync_warp();
    }
}

constexpr int THREADS = MR_K_SELECT_THREADS, WARPS = THREADS / WARP;

// The sum of `value` over the threads before this one. `totals` holds a word for each warp.
MR_DEVICE uint32_t sum_before(uint32_t value, uint32_t *totals) {
    uint32_t through = value;
    MR_UNROLL
    for (int distance = 1; distance < WARP; distance *= 2) {
        uint32_t earlier = shuffle(through, (lane_id() - distance) & (WARP - 1));
        through += lane_id() >= distance ? earlier : 0;
    }
    if (lane_id() == WARP - 1)
        totals[warp_id()] = through;
    sync_block();
    MR_UNROLL
    for (int warp = 0; warp < WARPS; warp++)
        through += warp < warp_id() ? totals[warp] : 0;
    return through - value;
}

// A block takes one row. Scores are never negative, so their bits order them, and three histograms find the
// last score that is taken. Among equals the lower index wins.
MR_KERNEL(select_blocks, THREADS, 2, mr_k_attention) {
    constexpr int EACH = MR_K_SELECT_BINS / THREADS, BITS = 11;
    const size_t index = a.first_row + block_x();
    const mr_k_row row = a.rows[index];
    if (!selects(a, row))
        return;
    uint32_t *bins = reinterpret_cast<uint32_t *>(shared_memory());
    uint32_t *totals = bins + MR_K_SELECT_BINS, *found = totals + 2 * WARPS;
    const Words4 *scores = reinterpret_cast<const Words4 *>(a.scores + (size_t)block_x() * a.score_stride);

    // A thread has consecutive scores, so that the list comes out in order.
    const int blocks = complete_blocks(row), share = (blocks + 4 * THREADS - 1) / (4 * THREADS);
    auto each_score = [&](auto visit) {
        constexpr int TOGETHER = 4;
        MR_ROLLED
        for (int start = 0; start < share; start += TOGETHER) {
            Words4 loaded[TOGETHER] = {};
            const int first = thread_id() * share + start, end = least(blocks, 4 * (thread_id() + 1) * share);
            MR_UNROLL
            for (int i = 0; i < TOGETHER; i++)
                if (4 * (first + i) < end)
                    loaded[i] = scores[first + i];
            MR_UNROLL
            for (int i = 0; i < 4 * TOGETHER; i++)
                if (4 * first + i < end)
                    visit(4 * first + i, loaded[i / 4].v[i % 4]);
        }
    };

    uint32_t threshold = 0, known = 0, wanted = a.index_blocks; // among the scores that start as it does
    MR_ROLLED
    for (int round = 0; round < 3; round++) {
        const int shift = round == 2 ? 0 : 31 - BITS * (round + 1);
        store(bins + EACH * thread_id(), Words4{});
        sync_block();
        each_score([&](int, uint32_t score) {
            if ((score & known) == threshold)
                atomic_add(bins + (~score >> shift & (MR_K_SELECT_BINS - 1)), 1); // the highest first
        });
        sync_block();
        Words4 own = load<Words4>(bins + EACH * thread_id());
        uint32_t higher = sum_before(own.v[0] + own.v[1] + own.v[2] + own.v[3], totals);
        MR_UNROLL
        for (int i = 0; i < EACH; i++) {
            if (higher < wanted && higher + own.v[i] >= wanted) {
                found[0] = MR_K_SELECT_BINS - 1 - (EACH * thread_id() + i);
                found[1] = wanted - higher;
            }
            higher += own.v[i];
        }
        sync_block();
        threshold |= found[0] << shift;
        known |= (MR_K_SELECT_BINS - 1u) << shift;
        wanted = found[1];
    }

    uint32_t above = 0, equal = 0;
    each_score([&](int, uint32_t score) {
        above += score > threshold;
        equal += score == threshold;
    });
    above = sum_before(above, totals);
    equal = sum_before(equal, totals + WARPS);
    uint32_t *list = a.blocks + index * a.index_blocks + above + least(equal, wanted);
    each_score([&](int block, uint32_t score) {
        if (score > threshold || (score == threshold && equal++ < wanted))
            *list++ = block;
    });
}
