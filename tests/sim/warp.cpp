// Carries out a warp-wide call once all lanes have reached it: shuffles, ballots, reductions and MMA.
#include "sim/warp.h"

#include "sim/floats.h"
#include "sim/sim.h"

#include <algorithm>
#include <cstring>

namespace sim {
namespace {

constexpr int SIDE = 16;
bool misplaced_tiles;

void shuffle(Lane *lanes) {
    uint32_t values[LANES];
    for (int i = 0; i < LANES; i++)
        values[i] = lanes[i].value;
    for (int i = 0; i < LANES; i++)
        lanes[i].value = values[lanes[i].source % LANES];
}

template <typename Combine>
void reduce(Lane *lanes, Combine combine) {
    uint32_t result = 0;
    for (int i = 0; i < LANES; i++)
        result = combine(result, lanes[i].value, i);
    for (int i = 0; i < LANES; i++)
        lanes[i].value = result;
}

// Gathers an operand from its lanes as floats, transposing the stored rows if asked.
void gather(const Lane *lanes, const Operand *Lane::*operand, bool transpose, float *to) {
    uint16_t stored[SIDE * SIDE], transposed[SIDE * SIDE];
    for (int i = 0; i < LANES; i++)
        std::memcpy(stored + i % SIDE * SIDE + i / SIDE * 8, (lanes[i].*operand)->v, sizeof(Operand::v));
    if (transpose)
        for (int row = 0; row < SIDE; row++)
            for (int column = 0; column < SIDE; column++)
                transposed[row * SIDE + column] = stored[column * SIDE + row];
    const uint16_t *from = transpose ? transposed : stored;
    std::transform(from, from + SIDE * SIDE, to, [](uint16_t bits) { return from_f16(bits); });
}

// `a` is [m][k] and `b` is [k][n].
void multiply(Lane *lanes, const float *a, const float *b) {
    using Half = float __attribute__((vector_size(32)));
    constexpr int ROWS = 4; // at a time
    float product[SIDE][SIDE];
    for (int m = 0; m < SIDE; m += ROWS) {
        Half sums[ROWS][2] = {};
        for (int k = 0; k < SIDE; k++)
            for (int n = 0; n < 2; n++) {
                Half row;
                std::memcpy(&row, b + k * SIDE + n * 8, sizeof row);
                for (int i = 0; i < ROWS; i++)
                    sums[i][n] += a[(m + i) * SIDE + k] * row;
            }
        std::memcpy(product + m, sums, sizeof sums);
    }

    if (misplaced_tiles) // two elements of each lane change places
        for (int lane = 0; lane < LANES; lane++)
            std::swap(product[tile_row(lane, 1)][tile_col(lane, 1)],
                      product[tile_row(lane, 4)][tile_col(lane, 4)]);
    for (int lane = 0; lane < LANES; lane++)
        for (int i = 0; i < 8; i++)
            lanes[lane].tile[i] += product[tile_row(lane, i)][tile_col(lane, i)];
}

void multiply_f16(Lane *lanes) {
    float a[SIDE * SIDE], b[SIDE * SIDE];
    gather(lanes, &Lane::a, false, a);
    gather(lanes, &Lane::b, !lanes->b->k_major, b);
    multiply(lanes, a, b);
}

// A lane's value has a bit for each half that counts. Floats hold these sums exactly.
void multiply_i8(Lane *lanes) {
    for (int half = 0; half < 2; half++) {
        if (!(lanes->value >> half & 1))
            continue;
        float a[SIDE * SIDE], b[SIDE * SIDE];
        for (int row = 0; row < SIDE; row++) {
            int8_t left[SIDE], right[SIDE];
            std::memcpy(left, lanes[half * SIDE + row].a->v, SIDE);
            std::memcpy(right, lanes[half * SIDE + row].b->v, SIDE);
            std::copy_n(left, SIDE, a + row * SIDE);
            for (int k = 0; k < SIDE; k++)
                b[k * SIDE + row] = right[k];
        }
        multiply(lanes, a, b);
    }
}

} // namespace

void carry_out(Call call, Lane *lanes) {
    switch (call) {
    case Call::SHUFFLE:
        shuffle(lanes);
        break;
    case Call::WARP_BALLOT:
        reduce(lanes, [](uint32_t votes, uint32_t vote, int lane) { return votes | vote << lane; });
        break;
    case Call::WARP_MAX:
        reduce(lanes, [](uint32_t max, uint32_t value, int) { return std::max(max, value); });
        break;
    case Call::MMA_F16:
        multiply_f16(lanes);
        break;
    case Call::MMA_I8:
        multiply_i8(lanes);
        break;
    case Call::EXIT:
    case Call::SYNC_THREADS:
    case Call::SYNC_WARP:
        break;
    }
}

const char *call_name(Call call) {
    static const char *const names[] = {"the kernel's end", "sync_threads", "sync_warp", "a shuffle",
                                        "warp_ballot",      "warp_max",     "an MMA",    "an MMA"};
    return names[static_cast<int>(call)];
}

} // namespace sim

void mr_sim_misplace_tiles(bool misplace) {
    sim::misplaced_tiles = misplace;
}
