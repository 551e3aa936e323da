// How the weights that a lane has dequantised reach the f16 matrix instructions, for dequant_gemm.h.
//
// A product may sum over its columns in any order, if both operands have the same. So ROW_LANES lanes share a
// row of weights, each with a whole group of its own, as the formats store them. One call multiplies the same
// octet of all those groups. A warp has 16 pairs of rows, and a lane LANE_PAIRS of them.
#ifndef MR_KERNELS_DEQUANT_FRAGMENTS_H
#define MR_KERNELS_DEQUANT_FRAGMENTS_H

#include "common.h"
#include "mmq_args.h"

// In shared memory a token has OCTETS octets of each group, and takes PITCH bytes. This is where a group
// starts. The gap avoids bank conflicts.
template <int OCTETS>
MR_DEVICE int group_offset(int group) {
    return group * 16 * OCTETS + group / 2 * 32;
}

#if defined(__CUDA_ARCH__)

constexpr int ROW_LANES = 4, LANE_PAIRS = 2, TOKEN_PITCH = MR_K_DEQUANT_CUDA_PITCH;

MR_DEVICE int lane_pair(int i) {
    return lane_id() / 4 + 8 * i;
}
MR_DEVICE int lane_group() {
    return lane_id() % 4;
}

// The weights are operand A, because only B's registers are neighbours in a token.
template <int OCTETS, int PITCH>
struct OctetFragments {
    FragmentA weights[LANE_PAIRS][2];

    MR_MEMBER OctetFragments(const Words4 (&octets)[LANE_PAIRS][2], uint8_t *) {
        MR_UNROLL
        for (int i = 0; i < 2 * LANE_PAIRS; i++) {
            const Words4(&rows)[2] = octets[i / 2];
            const int k = i % 2 * 2;
            weights[i / 2][i % 2] = {{rows[0].v[k], rows[1].v[k], rows[0].v[k + 1], rows[1].v[k + 1]}};
        }
    }

    struct Tokens {
        Words4 low, high;
    };
    // `in` is the octet in the first group of the first of 16 tokens.
    static MR_MEMBER Tokens load_tokens(const uint8_t *in) {
        in += lane_id() / 4 * PITCH + group_offset<OCTETS>(lane_group());
        return {load<Words4>(in), load<Words4>(in + 8 * PITCH)};
    }

    MR_MEMBER void multiply(Tile (&sums)[2], const Tokens &tokens) const {
        const Words4 &low = tokens.low, &high = tokens.high;
        MR_UNROLL
        for (int k = 0; k < 4; k += 2) {
            const FragmentB x = {{low.v[k], low.v[k + 1], high.v[k], high.v[k + 1]}};
            mma_f16(sums[0], weights[0][k / 2], x);
            mma_f16(sums[1], weights[1][k / 2], x);
        }
    }

    static MR_MEMBER int first_token() { return tile_col(0); }

    // Calls emit(token, pair, the result of its first row, of its second) for the lane's share of `sums`.
    template <class Emit>
    static MR_MEMBER void for_each_result(Tile (&sums)[2], Emit emit) {
        MR_UNROLL
        for (int i = 0; i < 8; i++) {
            const int element = i / 4 * 4 + i / 2 % 2;
            emit(tile_col(element), lane_pair(i % 2), sums[i % 2].v[element], sums[i % 2].v[element + 2]);
        }
    }
};

#else

constexpr int ROW_LANES = 2, LANE_PAIRS = 1, TOKEN_PITCH = MR_K_DEQUANT_HIP_PITCH;

MR_DEVICE int lane_pair(int) {
    return lane_id() % 16;
}
MR_DEVICE int lane_group() {
    return lane_id() / 16;
}

// The weights are operand B, with a fragment for each row of the pairs.
template <int OCTETS, int PITCH>
struct OctetFragments {
    using Tokens = FragmentA;
    FragmentB weights[2];

#ifdef __GFX11__
    // Both lanes of a row need both octets, so they meet in the warp's `scratch`. Half steps leave it only
    // the gaps between tokens.
    MR_MEMBER OctetFragments(const Words4 (&octets)[LANE_PAIRS][2], uint8_t *scratch) {
        constexpr int SLOT = OCTETS < 4 ? PITCH : sizeof(Words4);
        MR_UNROLL
        for (int r = 0; r < 2; r++) {
            store(scratch + lane_id() * SLOT, octets[0][r]);
            sync_warp();
            weights[r] = fragment(scratch + lane_pair(0) * SLOT, 16 * SLOT);
            sync_warp();
        }
    }

    static MR_MEMBER FragmentB fragment(const void *first, int distance) {
        const Words4 both[2] = {load<Words4>(first),
                                load<Words4>(static_cast<const uint8_t *>(first) + distance)};
        return __builtin_bit_cast(FragmentB, both);
    }
    static MR_MEMBER Tokens load_tokens(const uint8_t *in) {
        return fragment(in + lane_id() % 16 * PITCH, group_offset<OCTETS>(1));
    }
#else
    MR_MEMBER OctetFragments(const Words4 (&octets)[LANE_PAIRS][2], uint8_t *)
        : weights{fragment<FragmentB>(octets[0][0]), fragment<FragmentB>(octets[0][1])} {}

    template <class Fragment>
    static MR_MEMBER Fragment fragment(const Words4 &octet) {
        Fragment fragment = {};
        __builtin_memcpy(&fragment.v, &octet, sizeof octet);
        return fragment;
    }
    static MR_MEMBER Tokens load_tokens(const uint8_t *in) {
        return fragment<FragmentA>(
            load<Words4>(in + lane_id() % 16 * PITCH + group_offset<OCTETS>(lane_group())));
    }
#endif

    MR_MEMBER void multiply(Tile (&sums)[2], const Tokens &x) const {
        mma_f16(sums[0], x, weights[0]);
        mma_f16(sums[1], x, weights[1]);
    }

    static MR_MEMBER int first_token() {
        return tile_row(0);
    }

    template <class Emit>
    static MR_MEMBER void for_each_result(Tile (&sums)[2], Emit emit) {
        MR_UNROLL
        for (int i = 0; i < 8; i++)
            emit(tile_row(i), tile_col(i), sums[0].v[i], sums[1].v[i]);
    }
};

#endif

#endif
