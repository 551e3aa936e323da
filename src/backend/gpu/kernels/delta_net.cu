// Gated DeltaNet in decode, and for a prefill's speculative rows: the recurrence of delta_net.h, token by
// token. S lives in the registers of MR_K_DELTA_THREADS threads: a team of eight shares two value columns,
// and each member has 16 of their keys.
#include "delta_net.h"

constexpr int HEAD = MR_DELTA_HEAD, BACK = MR_CONV_TAPS - 1;

// A thread's part of S.
struct StateSlice {
    float s[2][16];
    Floats4 *global;

    MR_MEMBER StateSlice(void *matrices, int head)
        : global(static_cast<Floats4 *>(matrices) + head * (HEAD * HEAD / 4) + team_thread()) {
        MR_UNROLL
        for (int i = 0; i < 8; i++) {
            Floats4 four = load_streaming<Floats4>(global + i * MR_K_DELTA_THREADS);
            MR_UNROLL
            for (int j = 0; j < 4; j++)
                s[i / 4][i % 4 * 4 + j] = four.v[j];
        }
    }

    MR_MEMBER void save() const {
        MR_UNROLL
        for (int i = 0; i < 8; i++) {
            const float *four = &s[i / 4][i % 4 * 4];
            global[i * MR_K_DELTA_THREADS] = {{four[0], four[1], four[2], four[3]}};
        }
    }

    // One token, whose `gates` are its decay, its beta and q . k. Returns the output of the two columns, and
    // overwrites `v` with their deltas. S changes only if it `updates`. Both dot products use the old S, so
    // that they run side by side:
    //   new S^T q = decay S^T q + (q . k) delta
    MR_MEMBER Floats2 step(const float *q, const float *k, Floats2 &v, Floats4 gates, bool updates) {
        float keys[16], by_key[2] = {}, by_query[2] = {};
        MR_UNROLL
        for (int i = 0; i < 4; i++) {
            int at = (i * 8 + team_thread() % 8) * 4;
            Floats4 key = load<Floats4>(k + at), query = load<Floats4>(q + at);
            MR_UNROLL
            for (int j = 0; j < 8; j++) {
                float old = s[j % 2][4 * i + j / 2];
                keys[4 * i + j / 2] = key.v[j / 2];
                by_key[j % 2] = fma_f32(old, key.v[j / 2], by_key[j % 2]);
                by_query[j % 2] = fma_f32(old, query.v[j / 2], by_query[j % 2]);
            }
        }
        const float decay = gates.v[0];
        Floats2 out;
        MR_UNROLL
        for (int c = 0; c < 2; c++) {
            const float delta = v.v[c] =
                gates.v[1] * fma_f32(-decay, warp_reduce_sum<8, TEAM_STRIDE>(by_key[c]), v.v[c]);
            out.v[c] = fma_f32(decay, warp_reduce_sum<8, TEAM_STRIDE>(by_query[c]), delta * gates.v[2]);
        }
        if (updates) {
            MR_UNROLL
            for (int i = 0; i < 32; i++)
                s[i / 16][i % 16] = fma_f32(keys[i % 16], v.v[i / 16], decay * s[i / 16][i % 16]);
        }
        return out;
    }

    // Applies the saved updates of `count` accepted rows, with the same bits as `step` gave. The block has a
    // whole head.
    MR_MEMBER void replay(const float *updates, int count) {
        MR_NO_UNROLL
        for (const float *at = updates; at < updates + count * MR_K_UPDATE_FLOATS; at += MR_K_UPDATE_FLOATS) {
            const Floats2 deltas = load<Floats2>(at + HEAD + team_thread() / 8 * 2);
            const float decay = at[2 * HEAD];
            MR_UNROLL
            for (int i = 0; i < 4; i++) {
                const Floats4 key = load<Floats4>(at + (i * 8 + team_thread() % 8) * 4);
                MR_UNROLL
                for (int j = 0; j < 8; j++) {
                    float &value = s[j % 2][4 * i + j / 2];
                    value = fma_f32(key.v[j / 2], deltas.v[j % 2], decay * value);
                }
            }
        }
    }
};

// Saves a speculative row's k, delta and decay.
MR_DEVICE void save_update(float *to, const float *key, Floats2 deltas, float decay) {
    if (team_thread() % 8 == 0)
        store(to + HEAD + team_thread() / 8 * 2, deltas);
    if (thread_id() <= HEAD)
        to[thread_id() < HEAD ? thread_id() : 2 * HEAD] = thread_id() < HEAD ? key[thread_id()] : decay;
}

// A warp convolves one head's channels, four to a lane. The constructor only loads, so that all of a warp's
// loads can be in flight together.
struct Convolution {
    History<BACK> history;
    int channel;
    Floats4 x[MR_CONV_TAPS], taps[4];

    MR_MEMBER Convolution(const mr_k_delta &a, const mr_k_row &row, int index, int head)
        : history(row, a.history, a.projected + (size_t)index * a.projected_stride, a.projected_stride),
          channel(head * HEAD + 4 * lane_id()) {
        MR_UNROLL
        for (int i = 0; i < 4; i++) {
            taps[i] = load<Floats4>(a.conv + MR_CONV_TAPS * (channel + i));
            x[i] = load<Floats4>(history.at(i) + channel);
        }
    }

    // Of the warps that convolve the same channels, the one with `keeps` saves their history.
    MR_MEMBER Floats4 result(bool keeps) const {
        Floats4 out;
        MR_UNROLL
        for (int i = 0; i < 4; i++) {
            float sum = 0;
            MR_UNROLL
            for (int tap = 0; tap < MR_CONV_TAPS; tap++)
                sum = fma_f32(taps[i].v[tap], x[BACK - tap].v[i], sum);
            out.v[i] = silu(sum);
        }
        MR_UNROLL
        for (int back = 0; back < BACK; back++)
            if (keeps && back < history.kept)
                store(history.next(back) + channel, x[back]);
        return out;
    }
};

// A warp computes the normalised q and k of a key head, and returns q . k.
MR_DEVICE float make_keys(const mr_k_delta &a, const mr_k_row &row, int index, int key_head, bool keeps,
                          float *q_out, float *k_out) {
    const Convolution queries(a, row, index, key_head), keys(a, row, index, a.key_heads + key_head);
    Floats4 q = queries.result(keeps), k = keys.result(keeps);
    float q_scale = fast_rsqrt((warp_dot(q, q) + a.epsilon) * HEAD),
          k_scale = fast_rsqrt(warp_dot(k, k) + a.epsilon);
    float product = warp_dot(q, k) * q_scale * k_scale;
    MR_UNROLL
    for (int i = 0; i < 4; i++) {
        q.v[i] *= q_scale;
        k.v[i] *= k_scale;
    }
    store(q_out + 4 * lane_id(), q);
    store(k_out + 4 * lane_id(), k);
    return product;
}

// The output gate times the norm's weights, four values to a lane.
template <bool SILU>
MR_DEVICE Floats4 output_gate(const mr_k_delta &a, int index, int head) {
    Floats4 gate = load<Floats4>(projected_row(a, index) + a.gate_column + head * HEAD + 4 * lane_id());
    Floats4 norm = load<Floats4>(a.norm + 4 * lane_id());
    MR_UNROLL
    for (int i = 0; i < 4; i++)
        gate.v[i] = (SILU ? silu(gate.v[i]) : sigmoid(gate.v[i])) * norm.v[i];
    return gate;
}

MR_DEVICE Floats4 finish(const mr_k_delta &a, const float *from, const Floats4 &gate) {
    Floats4 o = load<Floats4>(from + 4 * lane_id());
    float scale = inverse_rms(warp_dot(o, o), HEAD, a.epsilon);
    MR_UNROLL
    for (int i = 0; i < 4; i++)
        o.v[i] *= scale * gate.v[i];
    return o;
}

// Prefetches what a head needs of the weights and of the convolution's history.
MR_DEVICE void prefetch_inputs(const mr_k_delta &a, const mr_k_row &row, int head) {
    constexpr int LINE = CACHE_LINE / sizeof(float), HEAD_LINES = HEAD / LINE;
    static_assert((MR_CONV_TAPS + BACK + 1) * HEAD_LINES == WARP, "a lane takes a line");
    const int part = warp_id(), run = lane_id() / HEAD_LINES, at = lane_id() % HEAD_LINES * LINE;
    if (part > 2)
        return;
    const int channel = (part * a.key_heads + (part == 2 ? head : head % a.key_heads)) * HEAD;
    const History<BACK> history(row, a.history, a.projected, 0);
    prefetch(run < MR_CONV_TAPS          ? a.conv + MR_CONV_TAPS * channel + lane_id() * LINE
             : run < MR_CONV_TAPS + BACK ? history.at(run - BACK) + channel + at
             : part == 0                 ? a.norm + at
                                         : (part == 1 ? a.decay : a.dt_bias) + head);
}

// Block (x, y) takes value head x through the segment that starts at row y. S is saved after the last
// committed row. Speculative rows save their updates instead, and the next pass first replays those that were
// accepted, so a rejected draft needs no copy of S.
//
// In PREFILL, delta_scan has taken the committed rows, and this takes the rest, from `first_row` on.
template <bool SILU, bool PREFILL = false>
MR_DEVICE void step_segment(const mr_k_delta &a) {
    const int head = block_x(), first = PREFILL ? a.first_row : block_y();
    mr_k_row row = a.rows[first];
    if (row.before && !PREFILL)
        return;
    const int count = row.after + 1;
    float *updates = reinterpret_cast<float *>(row.state + a.updates) + head * MR_K_UPDATES;
    float *accepted = reinterpret_cast<float *>(shared_memory());
    float *tokens = accepted + MR_K_UPDATES; // each: q, k, v (later o), gates
    static_assert(MR_K_UPDATES <= 4 * MR_K_DELTA_THREADS, "a thread fetches 16 bytes");
    if (4 * thread_id() < row.accepted * MR_K_UPDATE_FLOATS)
        copy_async(accepted + 4 * thread_id(), updates + 4 * thread_id());
    copy_commit();

    StateSlice state(row.state + a.matrices, head);
    prefetch_inputs(a, row, head);
    await_previous_kernel();

    // Two warps prepare each token while S arrives.
    const int t = warp_id() / 2;
    const bool has_value = t < count && warp_id() % 2;
    float *own = tokens + t * MR_K_DELTA_FLOATS;
    row.before += t;
    row.after = count - 1 - t;
    Floats4 gate = {};
    if (has_value) {
        const Convolution values(a, row, first + t, 2 * a.key_heads + head);
        gate = output_gate<SILU>(a, first + t, head);
        const DeltaGates gates = delta_gates(a, first + t, head);
        store(own + 2 * HEAD + 4 * lane_id(), values.result(true));
        if (lane_id() == 0)
            store(own + 3 * HEAD, Floats2{{fast_exp(gates.log_decay), gates.beta}});
    } else if (t < count) {
        float product =
            make_keys(a, row, first + t, head % a.key_heads, head < (int)a.key_heads, own, own + HEAD);
        if (lane_id() == 0)
            own[3 * HEAD + 2] = product;
    }
    copy_wait<0>();
    sync_threads();

    state.replay(accepted, row.accepted);
    const int committed = count - row.speculative;
    MR_NO_UNROLL
    for (int i = 0; i < count; i++) {
        float *token = tokens + i * MR_K_DELTA_FLOATS, *v = token + 2 * HEAD + team_thread() / 8 * 2;
        const Floats4 gates = load<Floats4>(token + 3 * HEAD);
        Floats2 deltas = load<Floats2>(v);
        const Floats2 out = state.step(token, token + HEAD, deltas, gates, i < committed || i < count - 1);
        if (team_thread() % 8 == 0)
            store(v, out);
        if (i == committed - 1)
            state.save();
        else if (i >= committed)
            save_update(updates + (i - committed) * MR_K_UPDATE_FLOATS, token + HEAD, deltas, gates.v[0]);
    }
    sync_threads();

    if (!has_value)
        return;
    const Floats4 o = finish(a, own + 2 * HEAD, gate);
    if constexpr (PREFILL)
        store(a.x16 + ((size_t)(first + t) * a.value_heads + head) * HEAD + 4 * lane_id(),
              Words2{{pack_x16(o.v[0], o.v[1]), pack_x16(o.v[2], o.v[3])}});
    else
        store_activations(a.out, (first + t) * a.out.stride + head * HEAD + 4 * lane_id(), o.v);
}

MR_EARLY_KERNEL(delta_step, MR_K_DELTA_THREADS, 1, mr_k_delta) {
    step_segment<false>(a);
}
MR_EARLY_KERNEL(delta_step_silu, MR_K_DELTA_THREADS, 1, mr_k_delta) {
    step_segment<true>(a);
}

// These wait before they load S, which the kernel before them writes.
MR_KERNEL(delta_speculate, MR_K_DELTA_THREADS, 1, mr_k_delta) {
    step_segment<false, true>(a);
}
MR_KERNEL(delta_speculate_silu, MR_K_DELTA_THREADS, 1, mr_k_delta) {
    step_segment<true, true>(a);
}

// Applies the accepted updates before a prefill or a checkpoint. A block takes one head of one layer.
MR_KERNEL(delta_replay, MR_K_DELTA_THREADS, 1, mr_k_delta_replay) {
    StateSlice state(a.matrices, block_x());
    state.replay(a.updates + block_x() * MR_K_UPDATES, a.count);
    state.save();
}
