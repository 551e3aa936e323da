// Kernels that exercise each primitive of port.h, and, on the simulator, each mistake that it must find.
#include "backend/gpu/kernels/port.h"

#include "probes.h"

template <typename T>
MR_DEVICE T *at(uint64_t address) {
    return reinterpret_cast<T *>(address);
}

template <typename T>
MR_DEVICE T *shared_as() {
    return reinterpret_cast<T *>(shared_memory());
}

// out[i] = in[i] + number, over a grid whose y is 2.
MR_KERNEL(probe_add, PROBE_THREADS, 1, probe_arguments) {
    int i = ((block_z() * 2 + block_y()) * grid_x() + block_x()) * PROBE_THREADS + thread_id();
    prefetch(at<uint32_t>(a.in) + i);
    at<uint32_t>(a.out)[i] = load_streaming<uint32_t>(at<uint32_t>(a.in) + i) + a.number;
}

// The last warp leaves before the barrier. After the rows comes a sum.
MR_KERNEL(probe_lanes, PROBE_THREADS + WARP, 1, probe_arguments) {
    int thread = thread_id();
    if (thread >= PROBE_THREADS)
        return;
    uint32_t word = at<uint32_t>(a.in)[thread];
    uint32_t *words = shared_as<uint32_t>() + a.number;
    auto *totals = reinterpret_cast<uint32_t *>(at<probe_lanes_row>(a.out) + PROBE_THREADS);
    probe_lanes_row row;
    row.shuffled = shuffle(word, static_cast<int>(word % WARP));
    row.mirrored = shuffle_xor(float_bits(shuffle_xor(bits_float(word), 28)), 3);
    row.votes = warp_ballot(word & 1);
    row.max = warp_max(word);
    words[thread] = word;
    sync_warp();
    sync_threads();
    row.neighbour = words[(thread + WARP + 1) % PROBE_THREADS];
    row.old_sum = atomic_add(totals, 1);
    at<probe_lanes_row>(a.out)[thread] = row;
}

MR_KERNEL(probe_arithmetic, PROBE_THREADS, 1, probe_arguments) {
    int i = block_x() * PROBE_THREADS + thread_id();
    const uint32_t *bits = at<uint32_t>(a.in) + 3 * i;
    float x = bits_float(bits[0]), y = bits_float(bits[1]), z = bits_float(bits[2]);
    probe_arithmetic_row &row = at<probe_arithmetic_row>(a.out)[i];
    row.dot = dp4a(bits[0], bits[1], i);
    row.bits = popcount(bits[0]);
    row.round_to_int = round_to_int(x);
    row.picked = byte_perm(bits[0], bits[1], bits[2] & 0xffff7777);
    row.packed = pack_f16(x, y);
    row.half = f16_float(bits[2]);
    row.fma_f32 = fma_f32(x, y, z);
    row.maximum = maximum(x, y);
    row.absolute = absolute(x);
    row.exp = fast_exp(z);
    row.log = fast_log(absolute(x));
    row.rsqrt = fast_rsqrt(absolute(x));
    row.reciprocal = reciprocal(x);
    Floats2 x16 = unpack_x16(pack_x16(x, y));
    row.x16[0] = x16.v[0];
    row.x16[1] = x16.v[1];
    row.x16_nan = unpack_x16(pack_x16(bits_float(bits[0] | 0x7fc00000), y)).v[0];
}

// out = 2 A B^T for the two 16 x 16 matrices at `in`, then whether each pair of a tile lies in a row.
MR_KERNEL(probe_mma, WARP, 1, probe_arguments) {
    uint16_t *matrices = shared_as<uint16_t>();
    for (int i = 2 * thread_id(); i < 2 * 16 * 16; i += 2 * WARP) {
        float low = at<float>(a.in)[i], high = at<float>(a.in)[i + 1];
        shared_as<uint32_t>()[(i / 16 * PROBE_STRIDE + i % 16) / 2] = pack_f16(low, high);
    }
    sync_warp();
    const uint16_t *second = matrices + 16 * PROBE_STRIDE;
    FragmentA left = load_a(matrices, PROBE_STRIDE);
    FragmentB right =
        a.number & PROBE_TRANSPOSED ? load_b_transposed(second, PROBE_STRIDE) : load_b(second, PROBE_STRIDE);
    Tile tile = {};
    MR_NO_UNROLL
    for (int repeat = 0; repeat < 2; repeat++)
        mma_f16(tile, left, right);
    bool pairs = true;
    MR_UNROLL
    for (int i = 0; i < 8; i++) {
        at<float>(a.out)[tile_row(i) * 16 + tile_col(i)] = tile.v[i];
        pairs = pairs && tile_row(i) == tile_row(i & ~1) && tile_col(i) == tile_col(i & ~1) + (i & 1);
    }
    at<float>(a.out)[16 * 16 + thread_id()] = pairs == TILE_PAIRS ? 1.0f : 0.0f;
}

// out = A B^T for the two 16 x 32 matrices of int8 at `in`: over the first half, over each in turn, and over
// both at once.
MR_KERNEL(probe_mma_i8, WARP, 1, probe_arguments) {
    copy_batch<2>([&](int i, auto copy) {
        copy(shared_as<Words4>() + i * WARP + thread_id(), at<Words4>(a.in) + i * WARP + thread_id());
    });
    copy_commit();
    copy_wait<0>();
    sync_threads();
    const FragmentA left = load_a_i8(shared_as<int8_t>(), 32);
    const FragmentB right = load_b_i8(shared_as<int8_t>() + 16 * 32, 32);
    const FragmentB made =
        make_b_i8([](int n, int half, int i) { return shared_as<uint32_t>()[(16 + n) * 8 + 4 * half + i]; });
    const Tile first = mma_i8<FIRST_HALF>(left, right, int_zeros());
    const Tile tiles[] = {first, mma_i8<SECOND_HALF>(left, made, first),
                          mma_i8<BOTH_HALVES>(left, right, int_zeros())};
    MR_UNROLL
    for (int i = 0; i < 3 * 8; i++)
        at<float>(a.out)[(i / 8 * 16 + tile_row(i % 8)) * 16 + tile_col(i % 8)] =
            tiles[i / 8].v[i % 8] - INT_BIAS;
}

// Streams `in` through two buffers, and sums the first word of what the mirrored thread copied.
MR_KERNEL(probe_pipeline, PROBE_THREADS, 1, probe_arguments) {
    int thread = thread_id();
    Words4 *buffers = shared_as<Words4>();
    uint32_t sum = 0;
    for (int stage = 0; stage <= PROBE_STAGES; stage++) {
        if (stage < PROBE_STAGES)
            copy_async(buffers + stage % 2 * PROBE_THREADS + thread,
                       at<Words4>(a.in) + stage * PROBE_THREADS + thread);
        copy_commit();
        copy_wait<1>();
        sync_threads();
        if (stage)
            sum += buffers[(stage - 1) % 2 * PROBE_THREADS + PROBE_THREADS - 1 - thread].v[0];
        sync_threads();
    }
    at<uint32_t>(a.out)[thread] = sum;
}

// Asks the host a question, and copies its reply to `out` if that comes within `number` milliseconds.
MR_KERNEL(probe_ask, WARP, 1, probe_arguments) {
    if (thread_id())
        return;
    probe_mailbox *mailbox = at<probe_mailbox>(a.in);
    host_fence();
    host_release(&mailbox->question, 1);
    uint64_t deadline = nanoseconds() + uint64_t{a.number} * 1000000;
    while (!host_acquire(&mailbox->answer))
        if (nanoseconds() > deadline)
            return;
    *at<Floats4>(a.out) = host_load(at<Floats4>(a.in));
}

#ifdef MR_SIMULATED
// Makes the mistake `number`, in 16 bytes of shared memory a thread.
MR_KERNEL(probe_mistake, PROBE_THREADS, 1, probe_arguments) {
    int thread = thread_id();
    Words4 *mine = shared_as<Words4>() + thread;
    uint32_t &out = at<uint32_t>(a.out)[block_x() * PROBE_THREADS + thread];
    switch (a.number) {
    case PROBE_DIVERGENT_BARRIER:
        if (thread != 40)
            sync_threads();
        break;
    case PROBE_DIVERGENT_SHUFFLES:
        if (thread % 2)
            out = shuffle_xor(1U, 1);
        else
            out = shuffle_xor(2U, 1);
        break;
    case PROBE_MISALIGNED_COPY:
        copy_async(mine, at<uint8_t>(a.in) + 8);
        break;
    case PROBE_COPY_PAST_SHARED:
        copy_async(mine + 1, at<Words4>(a.in));
        break;
    case PROBE_MISALIGNED_MATRIX:
        load_a(shared_as<uint16_t>(), 20);
        break;
    case PROBE_MISSING_WAIT:
        mine->v[0] = 0;
        copy_async(mine, at<Words4>(a.in));
        copy_commit();
        copy_wait<1>();
        out = mine->v[0];
        break;
    case PROBE_MISSING_BARRIER:
        if (thread == 0)
            mine->v[0] = 0;
        out = shared_as<Words4>()->v[0];
        break;
    }
}
#endif
