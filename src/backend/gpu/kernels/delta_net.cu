// Gated DeltaNet, the linear attention of most layers. For each token and value head, with a state S of [128
// keys][128 values]:
//
//   q, k, v = silu(causal conv of the projection, 4 taps);  q = l2norm(q) / sqrt(128),  k = l2norm(k)
//   decay   = exp(A softplus(alpha + dt_bias));             beta = sigmoid(projected beta)
//   delta   = beta (v - decay S^T k)
//   S       = decay S + k delta^T
//   out     = rmsnorm(S^T q) * sigmoid(gate)                silu(gate) in the Qwen3.5 family
//
// Value head h uses the q and k of key head h % key_heads. S lives in the registers of MR_K_DELTA_THREADS
// threads: a team of eight shares two value columns, and each member has 16 of their keys. Decode does all of
// this in delta_step. Prefill runs delta_prepare, delta_scan and delta_finish. Its scan is the same
// recurrence, token by token, and since columns are independent it spreads them over blocks.
#include "common.h"

constexpr int HEAD = MR_DELTA_HEAD, BACK = MR_CONV_TAPS - 1;

// A thread's part of S.
struct StateSlice {
    float s[2][16];
    Floats4 *global;

    static MR_MEMBER Floats4 *find(void *matrices, int head, int thread) {
        return static_cast<Floats4 *>(matrices) + head * (HEAD * HEAD / 4) + thread;
    }

    static MR_MEMBER void prefetch_state(void *matrices, int head, int thread) {
        MR_UNROLL
        for (int i = 0; i < 8; i++)
            prefetch(find(matrices, head, thread) + i * MR_K_DELTA_THREADS);
    }

    MR_MEMBER StateSlice(void *matrices, int head, int thread) : global(find(matrices, head, thread)) {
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
    // overwrites `v` with their deltas. Both dot products use the old S, so that they run side by side:
    //   new S^T q = decay S^T q + (q . k) delta
    MR_MEMBER Floats2 step(const float *q, const float *k, Floats2 &v, Floats4 gates) {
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
            MR_UNROLL
            for (int i = 0; i < 16; i++)
                s[c][i] = fma_f32(keys[i], delta, decay * s[c][i]);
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

MR_DEVICE int channel_count(const mr_k_delta &a) {
    return (2 * a.key_heads + a.value_heads) * HEAD;
}
MR_DEVICE const float *projected_row(const mr_k_delta &a, int row) {
    return a.projected + (size_t)row * a.projected_stride;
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

MR_DEVICE float warp_dot(const Floats4 &x, const Floats4 &y) {
    return warp_reduce_sum(fma_f32(x.v[0], y.v[0], x.v[1] * y.v[1]) +
                           fma_f32(x.v[2], y.v[2], x.v[3] * y.v[3]));
}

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

MR_DEVICE float softplus(float x) {
    if (x > 20)
        return x;
    float e = fast_exp(x); // where 1 + e would lose e's digits, a series takes over
    return e < 0.0625f ? e * fma_f32(e, fma_f32(e, fma_f32(e, -0.25f, 1.0f / 3), -0.5f), 1) : fast_log(1 + e);
}

// The decay and beta of a value head.
MR_DEVICE Floats2 make_gates(const mr_k_delta &a, int index, int head) {
    const float *projected = projected_row(a, index);
    return {{fast_exp(a.decay[head] * softplus(projected[a.alpha_column + head] + a.dt_bias[head])),
             sigmoid(projected[a.beta_column + head])}};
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

// Decode: block (x, y) takes value head x through the segment that starts at row y. S is saved after the last
// committed row. Speculative rows save their updates instead, and the next pass first replays those that were
// accepted, so a rejected draft needs no copy of S.
template <bool SILU>
MR_DEVICE void step_segment(const mr_k_delta &a) {
    const int head = block_x(), first = block_y();
    mr_k_row row = a.rows[first];
    if (row.before)
        return;
    const int count = row.after + 1;
    float *updates = reinterpret_cast<float *>(row.state + a.updates) + head * MR_K_UPDATES;
    float *accepted = reinterpret_cast<float *>(shared_memory());
    float *tokens = accepted + MR_K_UPDATES; // each: q, k, v (later o), gates
    static_assert(MR_K_UPDATES <= 4 * MR_K_DELTA_THREADS, "a thread fetches 16 bytes");
    if (4 * thread_id() < row.accepted * MR_K_UPDATE_FLOATS)
        copy_async(accepted + 4 * thread_id(), updates + 4 * thread_id());
    copy_commit();

    if (lane_id() % 4 == 0)
        StateSlice::prefetch_state(row.state + a.matrices, head, thread_id());
    await_previous_kernel();

    // Two warps prepare each token while S arrives.
    const int t = warp_id() / 2;
    const bool has_value = t < count && warp_id() % 2;
    float *own = tokens + t * MR_K_DELTA_FLOATS;
    row.before = t;
    row.after = count - 1 - t;
    Floats4 gate = {};
    if (has_value) {
        const Convolution values(a, row, first + t, 2 * a.key_heads + head);
        gate = output_gate<SILU>(a, first + t, head);
        Floats2 gates = make_gates(a, first + t, head);
        store(own + 2 * HEAD + 4 * lane_id(), values.result(true));
        if (lane_id() == 0)
            store(own + 3 * HEAD, gates);
    } else if (t < count) {
        float product =
            make_keys(a, row, first + t, head % a.key_heads, head < (int)a.key_heads, own, own + HEAD);
        if (lane_id() == 0)
            own[3 * HEAD + 2] = product;
    }
    StateSlice state(row.state + a.matrices, head, team_thread());
    copy_wait<0>();
    sync_threads();

    state.replay(accepted, row.accepted);
    const int committed = count - row.speculative;
    MR_NO_UNROLL
    for (int i = 0; i < count; i++) {
        float *token = tokens + i * MR_K_DELTA_FLOATS, *v = token + 2 * HEAD + team_thread() / 8 * 2;
        const Floats4 gates = load<Floats4>(token + 3 * HEAD);
        Floats2 deltas = load<Floats2>(v);
        const Floats2 out = state.step(token, token + HEAD, deltas, gates);
        if (team_thread() % 8 == 0)
            store(v, out);
        if (i == committed - 1)
            state.save();
        else if (i >= committed)
            save_update(updates + (i - committed) * MR_K_UPDATE_FLOATS, token + HEAD, deltas, gates.v[0]);
    }
    sync_threads();

    if (has_value)
        store_activations(a.out, (first + t) * a.out.stride + head * HEAD + 4 * lane_id(),
                          finish(a, own + 2 * HEAD, gate).v);
}

MR_EARLY_KERNEL(delta_step, MR_K_DELTA_THREADS, 1, mr_k_delta) {
    step_segment<false>(a);
}
MR_EARLY_KERNEL(delta_step_silu, MR_K_DELTA_THREADS, 1, mr_k_delta) {
    step_segment<true>(a);
}

// Applies the accepted updates before a prefill or a checkpoint. A block takes one head of one layer.
MR_KERNEL(delta_replay, MR_K_DELTA_THREADS, 1, mr_k_delta_replay) {
    StateSlice state(a.matrices, block_x(), team_thread());
    state.replay(a.updates + block_x() * MR_K_UPDATES, a.count);
    state.save();
}

// Prefill, step 1: the convolution, the norms of q and k, and the gates. A warp takes a key head or a value
// head of row x.
MR_KERNEL(delta_prepare, MR_K_BLOCK_THREADS, 3, mr_k_delta) {
    const int index = block_x(), unit = block_y() * (MR_K_BLOCK_THREADS / WARP) + warp_id();
    const int key_heads = a.key_heads, value_heads = a.value_heads;
    const mr_k_row row = a.rows[index];
    float *mixed = a.mixed + (size_t)index * channel_count(a);
    if (unit < key_heads) {
        float product =
            make_keys(a, row, index, unit, true, mixed + unit * HEAD, mixed + (key_heads + unit) * HEAD);
        for (int head = unit + lane_id() * key_heads; head < value_heads; head += WARP * key_heads) {
            Floats2 gates = make_gates(a, index, head);
            store(a.gates + ((size_t)index * value_heads + head) * 4,
                  Floats4{{gates.v[0], gates.v[1], product, 0}});
        }
    } else if (unit < key_heads + value_heads) {
        store(mixed + (key_heads + unit) * HEAD + 4 * lane_id(),
              Convolution(a, row, index, key_heads + unit).result(true));
    }
}

// Prefill, step 2: the recurrence. Block (x, y) takes quarter y of head x's columns through one segment, and
// overwrites v with S^T q. Tokens are double-buffered in shared memory.
MR_KERNEL(delta_scan, MR_K_SCAN_THREADS, 2, mr_k_delta) {
    constexpr int COLUMNS = MR_K_SCAN_THREADS / 4, VECTORS = MR_K_SCAN_FLOATS / 4;
    constexpr int STAGE = MR_K_SCAN_TOKENS * MR_K_SCAN_FLOATS;
    const int head = block_x(), key_head = head % a.key_heads, channels = channel_count(a);
    const mr_k_row row = a.rows[a.first_row];
    const int count = row.after + 1;
    StateSlice state(row.state + a.matrices, head, block_y() * MR_K_SCAN_THREADS + team_thread());
    float *stages = reinterpret_cast<float *>(shared_memory());
    float *mixed = a.mixed + (size_t)a.first_row * channels;
    float *values = mixed + (2 * a.key_heads + head) * HEAD + block_y() * COLUMNS;

    // Thread i fetches the i-th 16 bytes of every token: q, k, v, gates.
    const int at = 4 * thread_id();
    const bool has_gates = at == 2 * HEAD + COLUMNS;
    const float *source = at < HEAD       ? mixed + key_head * HEAD + at
                          : at < 2 * HEAD ? mixed + (a.key_heads + key_head) * HEAD + at - HEAD
                          : has_gates     ? a.gates + ((size_t)a.first_row * a.value_heads + head) * 4
                                          : values + at - 2 * HEAD;
    const size_t source_stride = has_gates ? 4 * a.value_heads : channels;
    auto fetch = [&](int start) {
        float *stage = stages + start / MR_K_SCAN_TOKENS % 2 * STAGE + at;
        MR_UNROLL
        for (int t = 0; t < MR_K_SCAN_TOKENS; t++)
            if (thread_id() < VECTORS && start + t < count)
                copy_async(stage + t * MR_K_SCAN_FLOATS, source + (start + t) * source_stride);
        copy_commit();
    };

    fetch(0);
    MR_NO_UNROLL
    for (int start = 0; start < count; start += MR_K_SCAN_TOKENS) {
        copy_wait<0>();
        sync_threads();
        fetch(start + MR_K_SCAN_TOKENS);
        const float *stage = stages + start / MR_K_SCAN_TOKENS % 2 * STAGE;
        const int column = team_thread() / 8 * 2;
        auto advance = [&](int t) {
            const float *token = stage + t * MR_K_SCAN_FLOATS;
            Floats2 v = load<Floats2>(token + 2 * HEAD + column);
            Floats2 out = state.step(token, token + HEAD, v, load<Floats4>(token + 2 * HEAD + COLUMNS));
            if (team_thread() % 8 == 0)
                store(values + (size_t)(start + t) * channels + column, out);
        };
        // Four at a time, so that a token's loads overlap the arithmetic of the one before.
        const int tokens = imin(MR_K_SCAN_TOKENS, count - start);
        int t = 0;
        MR_NO_UNROLL
        for (; t + 4 <= tokens; t += 4) {
            MR_UNROLL
            for (int i = 0; i < 4; i++)
                advance(t + i);
        }
        MR_NO_UNROLL
        for (; t < tokens; t++)
            advance(t);
    }
    state.save();
}

// Prefill, step 3: the output norm and gate. A warp takes a value head of row x.
template <bool SILU>
MR_DEVICE void finish_head(const mr_k_delta &a) {
    const int index = block_x(), head = block_y() * (MR_K_BLOCK_THREADS / WARP) + warp_id();
    if (head >= (int)a.value_heads)
        return;
    const float *o = a.mixed + (size_t)index * channel_count(a) + (2 * a.key_heads + head) * HEAD;
    Floats4 out = finish(a, o, output_gate<SILU>(a, index, head));
    store(a.x16 + ((size_t)index * a.value_heads + head) * HEAD + 4 * lane_id(),
          Words2{{pack_x16(out.v[0], out.v[1]), pack_x16(out.v[2], out.v[3])}});
}

MR_KERNEL(delta_finish, MR_K_BLOCK_THREADS, 4, mr_k_delta) {
    finish_head<false>(a);
}
MR_KERNEL(delta_finish_silu, MR_K_BLOCK_THREADS, 4, mr_k_delta) {
    finish_head<true>(a);
}
