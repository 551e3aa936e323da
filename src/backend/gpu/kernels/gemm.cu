// The GEMM of the vision encoder, on tensor cores: out = in W^T, with `in` [rows][K] and W [columns][K] in
// x16, and `out` [rows][columns] in f32. Its weights are floats that cross PCIe as they are needed, and
// dequantize.cu converts them.
//
// A block takes a tile of the output. Both operands pass through a three-stage cp.async pipeline in shared
// memory.
#include "common.h"

constexpr int ROWS = MR_K_GEMM_ROWS, STEP = MR_K_GEMM_STEP, STRIDE = MR_K_GEMM_STRIDE,
              STAGES = MR_K_GEMM_STAGES;

// A warp's 64 x 64 outputs, in a block of ROWS x COLUMNS with a thread for each column.
template <int COLUMNS>
struct Gemm {
    Tile tiles[4][4] = {};
    int first_row, first_column;

    struct Fragments {
        FragmentA in[4];
        FragmentB weights[4];
    };

    MR_MEMBER explicit Gemm(const mr_k_gemm &a) {
        constexpr int STAGE = (ROWS + COLUMNS) * STRIDE,
                      LINES = COLUMNS / 4; // that the block fetches at once
        // Blocks are swizzled into bands, so that those which run together share both operands in L2.
        constexpr int BAND = 16;
        const int row_blocks = (a.rows + ROWS - 1) / ROWS,
                  column_blocks = (a.columns + COLUMNS - 1) / COLUMNS;
        const int band = block_x() / (BAND * column_blocks), within = block_x() % (BAND * column_blocks);
        const int height = imin(BAND, row_blocks - band * BAND);
        const int block_row = (band * BAND + within % height) * ROWS,
                  block_column = within / height * COLUMNS;
        const int warp_row = warp_id() % 2 * 64, warp_column = warp_id() / 2 * 64;
        first_row = block_row + warp_row;
        first_column = block_column + warp_column;

        uint16_t *stages = reinterpret_cast<uint16_t *>(shared_memory());
        const int line = thread_id() / 4, offset = thread_id() % 4 * 8, steps = a.stride / STEP;
        uint32_t sources[(ROWS + COLUMNS) / LINES];
        MR_UNROLL
        for (int i = 0; i < (ROWS + COLUMNS) / LINES; i++) {
            if (i * LINES < ROWS)
                sources[i] = imin(block_row + i * LINES + line, a.rows - 1) * a.stride + offset;
            else
                sources[i] = imin(block_column + i * LINES - ROWS + line, a.columns - 1) * STEP + offset;
        }
        auto fetch = [&](int step, int stage) {
            MR_UNROLL
            for (int i = 0; i < (ROWS + COLUMNS) / LINES; i++)
                if (step < steps)
                    copy_async(stages + stage * STAGE + (i * LINES + line) * STRIDE + offset,
                               (i * LINES < ROWS ? a.in + step * STEP : a.weights + step * STEP * a.columns) +
                                   sources[i]);
            copy_commit();
        };
        auto read = [&](Fragments &fragments, int stage, int column) {
            const uint16_t *from = stages + stage * STAGE + column;
            MR_UNROLL
            for (int i = 0; i < 4; i++) {
                fragments.in[i] = load_a(from + (warp_row + 16 * i) * STRIDE, STRIDE);
                fragments.weights[i] = load_b(from + (ROWS + warp_column + 16 * i) * STRIDE, STRIDE);
            }
        };
        auto mma = [&](const Fragments &fragments) {
            MR_UNROLL
            for (int i = 0; i < 16; i++)
                mma_f16(tiles[i / 4][i % 4], fragments.in[i / 4], fragments.weights[i % 4]);
        };

        // On NVIDIA, the fragments of each half of a step load during the MMA of the half before, across the
        // barrier too. AMD's fragments can be twice as large, and two sets would not fit the registers.
        const bool early = TILE_PAIRS;
        Fragments first, second;
        fetch(0, 0);
        fetch(1, 1);
        copy_wait<1>();
        sync_threads();
        read(first, 0, 0);
        int stage = 0;
        MR_NO_UNROLL
        for (int step = 0; step < steps; step++) {
            if (early)
                read(second, stage, 16);
            fetch(step + 2, stage == 0 ? STAGES - 1 : stage - 1);
            mma(first);
            if (!early) {
                schedule_barrier();
                read(second, stage, 16);
                mma(second);
            }
            copy_wait<1>();
            sync_threads();
            stage = stage == STAGES - 1 ? 0 : stage + 1;
            read(first, stage, 0);
            if (early)
                mma(second);
        }
    }

    MR_MEMBER void store_floats(const mr_k_gemm &a) const {
        if (first_column >= (int)a.columns)
            return;
        float *out = a.out + first_column;
        MR_UNROLL
        for (int i = 0; i < 128; i++) {
            const float *value = &tiles[i / 32][i / 8 % 4].v[i % 8];
            int row = first_row + i / 32 * 16 + tile_row(i % 8);
            if (row >= (int)a.rows)
                continue;
            float *to = out + (size_t)row * a.columns + i / 8 % 4 * 16 + tile_col(i % 8);
            if (!TILE_PAIRS)
                *to = *value;
            else if (i % 2 == 0)
                store(to, Floats2{{value[0], value[1]}});
        }
    }
};

MR_KERNEL(gemm_wide, 256, 1, mr_k_gemm) {
    Gemm<256>(a).store_floats(a);
}
MR_KERNEL(gemm_narrow, 128, 2, mr_k_gemm) {
    Gemm<128>(a).store_floats(a);
}
