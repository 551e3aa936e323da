// The indexer of sparse attention. It scores every complete block of four tokens for each row,
//
//   score[b] = sum over indexer heads h of max(0, q[h] . key[b])        q[h] and key[b] have 128 values
//
// and lists the top `index_blocks`, which attention.cu then attends to.
#include "kv_cache.h"

// A thread block takes `tile_rows` rows of one segment, and every grid_x-th page of block keys. A warp takes
// 16 keys of the page, with one MMA tile for each head.
MR_KERNEL(indexer_score, MR_K_ATTEND_THREADS, 4, mr_k_attention) {
    constexpr int STRIDE = MR_K_SCORE_STRIDE, VECTORS = MR_INDEX_HEAD / 8, STEPS = MR_INDEX_HEAD / 16;
    const int done = block_y() * a.tile_rows, rows = imin(a.tile_rows, a.row_count - done);
    const size_t first = a.first_row + done;
    const mr_k_row last = a.rows[first + rows - 1];
    const int blocks = complete_blocks(last);
    if (!selects(a, last) || block_x() * PAGE_BLOCKS >= blocks)
        return;
    uint16_t *keys = reinterpret_cast<uint16_t *>(shared_memory()) + warp_id() * 16 * STRIDE; // this warp's
    uint16_t *queries = reinterpret_cast<uint16_t *>(shared_memory()) + PAGE_BLOCKS * STRIDE; // [head][row]

    for (int i = thread_id(); i < (int)a.index_heads * MR_K_SCORE_ROWS * VECTORS; i += MR_K_ATTEND_THREADS) {
        int line = i / VECTORS, head = line / MR_K_SCORE_ROWS, row = line % MR_K_SCORE_ROWS;
        uint16_t *to = queries + line * STRIDE + i % VECTORS * 8;
        if (row < rows)
            copy_async(to, a.index_queries + ((first + row) * a.index_heads + head) * MR_INDEX_HEAD +
                               i % VECTORS * 8);
        else
            store(to, Words4{});
    }

    for (int page = block_x(); page * PAGE_BLOCKS < blocks; page += grid_x()) {
        const int start = page * PAGE_BLOCKS + warp_id() * 16;
        const uint16_t *from = block_key(a, last, start);
        for (int i = lane_id(); i < 16 * VECTORS; i += WARP)
            copy_async(keys + i / VECTORS * STRIDE + i % VECTORS * 8, from + i * 8);
        copy_commit();
        copy_wait<0>();
        sync_threads();
        FragmentB key[STEPS];
        MR_UNROLL
        for (int step = 0; step < STEPS; step++)
            key[step] = load_b(keys + 16 * step, STRIDE);
        Tile scores = {};
        MR_NO_UNROLL
        for (uint32_t head = 0; head < a.index_heads; head++) {
            Tile dots = {};
            MR_UNROLL
            for (int step = 0; step < STEPS; step++)
                mma_f16(dots, load_a(queries + head * MR_K_SCORE_ROWS * STRIDE + 16 * step, STRIDE),
                        key[step]);
            MR_UNROLL
            for (int i = 0; i < 8; i++)
                scores.v[i] += dots.v[i] > 0 ? dots.v[i] : 0;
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
MR_DEVICE uint32_t exclusive_scan(uint32_t value, uint32_t *totals) {
    uint32_t through = value;
    MR_UNROLL
    for (int distance = 1; distance < WARP; distance *= 2) {
        uint32_t earlier = shuffle(through, (lane_id() - distance) & (WARP - 1));
        through += lane_id() >= distance ? earlier : 0;
    }
    if (lane_id() == WARP - 1)
        totals[warp_id()] = through;
    sync_threads();
    MR_UNROLL
    for (int warp = 0; warp < WARPS; warp++)
        through += warp < warp_id() ? totals[warp] : 0;
    return through - value;
}

constexpr int RUN = MR_K_SELECT_RUN, RUN_QUADS = RUN / 4;

// Lists the indices of the top `k` of `count` scores, in ascending order. Given `k` `runs`, it looks only in
// those. Scores are never negative, so their bits order them, and three histograms of 11 bits find the k-th
// largest. Among equals the lower index wins.
MR_DEVICE void radix_select(const Words4 *scores, int count, const uint32_t *runs, uint32_t k,
                            uint32_t *list) {
    constexpr int EACH = MR_K_SELECT_BINS / THREADS, BITS = 11;
    uint32_t *bins = reinterpret_cast<uint32_t *>(shared_memory());
    uint32_t *totals = bins + MR_K_SELECT_BINS, *found = totals + 2 * WARPS;

    // A thread has consecutive runs, so that the list comes out in order. Of few scores it has one quad.
    const int span = runs || count > 4 * THREADS ? RUN_QUADS : 1;
    const int spans = runs ? k : (count + 4 * span - 1) / (4 * span), share = (spans + THREADS - 1) / THREADS;
    auto each_score = [&](auto visit) {
        MR_NO_UNROLL
        for (int at = thread_id() * share; at < imin(spans, (thread_id() + 1) * share); at++) {
            const int first = (runs ? runs[at] : at) * span, end = imin(count, 4 * (first + span));
            Words4 loaded[RUN_QUADS] = {};
            MR_UNROLL
            for (int i = 0; i < RUN_QUADS; i++)
                if (4 * (first + i) < end)
                    loaded[i] = scores[first + i];
            MR_UNROLL
            for (int i = 0; i < RUN; i++)
                if (4 * first + i < end)
                    visit(4 * first + i, loaded[i / 4].v[i % 4]);
        }
    };

    uint32_t threshold = 0, known = 0, wanted = k; // among the scores that start as it does
    MR_NO_UNROLL
    for (int round = 0; round < 3; round++) {
        const int shift = round == 2 ? 0 : 31 - BITS * (round + 1);
        store(bins + EACH * thread_id(), Words4{});
        sync_threads();
        each_score([&](int, uint32_t score) {
            if ((score & known) == threshold)
                atomic_add(bins + (~score >> shift & (MR_K_SELECT_BINS - 1)), 1); // the highest first
        });
        sync_threads();
        Words4 own = load<Words4>(bins + EACH * thread_id());
        uint32_t higher = exclusive_scan(own.v[0] + own.v[1] + own.v[2] + own.v[3], totals);
        MR_UNROLL
        for (int i = 0; i < EACH; i++) {
            if (higher < wanted && higher + own.v[i] >= wanted) {
                found[0] = MR_K_SELECT_BINS - 1 - (EACH * thread_id() + i);
                found[1] = wanted - higher;
            }
            higher += own.v[i];
        }
        sync_threads();
        threshold |= found[0] << shift;
        known |= (MR_K_SELECT_BINS - 1u) << shift;
        wanted = found[1];
    }

    uint32_t above = 0, equal = 0;
    each_score([&](int, uint32_t score) {
        above += score > threshold;
        equal += score == threshold;
    });
    above = exclusive_scan(above, totals);
    equal = exclusive_scan(equal, totals + WARPS);
    list += above + imin(equal, wanted);
    each_score([&](int block, uint32_t score) {
        // One branch: clang 22 loses an increment that two nested ones lead to (tools/check_structurizer.py).
        const bool tied = score == threshold, taken = (score > threshold) | (tied & (equal < wanted));
        if (taken)
            *list = block;
        list += taken;
        equal += tied;
    });
}

// The greatest score of each run.
MR_DEVICE void find_run_maxima(const Words4 *scores, int count, uint32_t *maxima) {
    constexpr int UNROLL = 8;
    MR_NO_UNROLL
    for (int start = 0; 4 * start < count; start += UNROLL * THREADS) {
        Words4 loaded[UNROLL];
        MR_UNROLL
        for (int i = 0; i < UNROLL; i++)
            loaded[i] = scores[imin(start + i * THREADS + thread_id(), (count - 1) / 4)];
        MR_UNROLL
        for (int i = 0; i < UNROLL; i++) {
            const int quad = start + i * THREADS + thread_id();
            float run_max = 0;
            MR_UNROLL
            for (int j = 0; j < 4; j++)
                run_max = maximum(run_max, 4 * quad + j < count ? bits_float(loaded[i].v[j]) : 0);
            MR_UNROLL
            for (int mask = RUN_QUADS / 2; mask; mask /= 2)
                run_max = maximum(run_max, shuffle_xor(run_max, mask));
            if (quad % RUN_QUADS == 0 && 4 * quad < count)
                maxima[quad / RUN_QUADS] = float_bits(run_max);
        }
    }
}

// Writes a row's listed blocks, and its incomplete one, as a mask.
MR_DEVICE void write_mask(const mr_k_attention &a, size_t index, int blocks) {
    uint32_t *words = reinterpret_cast<uint32_t *>(shared_memory());
    const uint32_t *list = a.blocks + index * a.index_blocks;
    MR_NO_UNROLL
    for (uint32_t start = 0; start < a.mask_words; start += THREADS) {
        words[thread_id()] = 0;
        sync_threads();
        MR_NO_UNROLL
        for (uint32_t i = thread_id(); i <= a.index_blocks; i += THREADS) {
            const uint32_t block = i < a.index_blocks ? list[i] : blocks;
            if (block / 32 - start < THREADS)
                atomic_add(words + (block / 32 - start), 1U << block % 32);
        }
        sync_threads();
        if (start + thread_id() < a.mask_words)
            a.masks[index * a.mask_words + start + thread_id()] = words[thread_id()];
    }
}

// A thread block takes one row. The top k scores lie in the k runs with the highest maxima, so the scores of
// a long context are read only once, and the selection then costs no more than in a short one. Where
// the maxima do not fit, from about 850,000 tokens on with 64 KiB of shared memory, it reads all scores.
MR_KERNEL(indexer_top_k, THREADS, 2, mr_k_attention) {
    const size_t index = a.first_row + block_x();
    const mr_k_row row = a.rows[index];
    if (!selects(a, row))
        return;
    const Words4 *scores = reinterpret_cast<const Words4 *>(a.scores + (size_t)block_x() * a.score_stride);
    const int blocks = complete_blocks(row), run_count = (blocks + RUN - 1) / RUN;
    uint32_t *runs = nullptr;
    if (run_count > 2 * (int)a.index_blocks && run_count <= (int)a.max_runs) {
        uint32_t *maxima = reinterpret_cast<uint32_t *>(shared_memory()) + MR_K_SELECT_WORDS;
        runs = maxima + (run_count + 3) / 4 * 4;
        find_run_maxima(scores, blocks, maxima);
        sync_threads();
        radix_select(reinterpret_cast<const Words4 *>(maxima), run_count, nullptr, a.index_blocks, runs);
        sync_threads();
    }
    radix_select(scores, blocks, runs, a.index_blocks, a.blocks + index * a.index_blocks);
    if (a.masks && blocks <= 32 * (int)a.mask_words)
        write_mask(a, index, blocks);
}
