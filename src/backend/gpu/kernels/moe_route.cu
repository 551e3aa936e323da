// The start of the MoE in decode. Block 0 takes the top-k of each row's router logits, looks the experts up
// in the expert cache's table, and assigns each to the GPU or the CPU. It writes the jobs of
// expert_matvec.cu, and posts the CPU's picks and their inputs to the mailbox. The other blocks meanwhile
// finish the shared expert: down (silu(gate) * up).
#include "matvec.h"
#include "top_k.h"

// A set of the picks of the first WARPS warps, which hold one in each lane.
template <int WARPS>
struct PickSet {
    uint32_t words[WARPS];

    // `scratch` has a word for each warp. All threads of assign_experts call this together.
    MR_MEMBER PickSet(bool member, uint32_t *scratch) {
        words[0] = warp_ballot(member);
        if constexpr (WARPS > 1) {
            if (lane_id() == 0 && warp_id() < WARPS)
                scratch[warp_id()] = words[0];
            sync_threads();
            MR_UNROLL
            for (int i = 0; i < WARPS; i++)
                words[i] = scratch[i];
        }
    }

    MR_MEMBER int before(int pick) const {
        int count = 0;
        MR_UNROLL
        for (int i = 0; i < WARPS; i++) {
            int bits = pick - i * WARP;
            count += popcount(bits >= WARP ? words[i] : bits > 0 ? words[i] & ((1u << bits) - 1) : 0);
        }
        return count;
    }

    MR_MEMBER int size() const { return before(MR_K_PICKS); }
};

struct RouteShared {
    uint32_t experts[MR_K_PICKS];
    uint32_t votes[5][MR_K_PICKS / WARP];
    uint8_t cpu_leader[MR_K_PICKS]; // the first pick of the same expert, or MR_K_ON_GPU
    uint32_t cpu_rows;              // a bit for each row that the CPU needs
};
static_assert(sizeof(RouteShared) <= MR_K_ROUTE_SHARED, "the host reserves too little");

// The picks of all rows that chose `expert`.
MR_DEVICE mr_k_job gather_picks(const mr_k_route &a, const RouteShared &shared, uint32_t expert) {
    mr_k_job job = {};
    MR_NO_UNROLL
    for (int row = 0; row < (int)a.rows; row++) {
        int found = -1;
        MR_UNROLL
        for (int i = 0; i < MR_MAX_USED; i++)
            found = i < (int)a.used && shared.experts[row * a.used + i] == expert ? row * a.used + i : found;
        if (found >= 0) {
            job.picks |= (uint64_t)found << 8 * job.count;
            job.rows |= (uint64_t)row << 8 * job.count++;
        }
    }
    return job;
}

// A thread takes each pick, and an expert's first pick, its leader, acts for the others. Cached experts go to
// the GPU, and so do as many misses as the host allows, which are read across PCIe. A single row needs only
// the warp that routed it.
template <int WARPS>
MR_DEVICE void assign_experts(const mr_k_route &a, RouteShared &shared, uint32_t chosen) {
    const int used = a.used, picks = a.rows * used, pick = thread_id();
    const bool live = pick < picks;
    const uint32_t expert = WARPS == 1 ? chosen : live ? shared.experts[pick] : 0;
    const uint64_t entry = a.table[expert];
    mr_k_job job =
        WARPS == 1 || !live ? mr_k_job{nullptr, 1, 0, 0, (uint64_t)pick, 0} : gather_picks(a, shared, expert);
    job.expert = reinterpret_cast<const uint8_t *>(entry & ~(uint64_t)MR_K_LOCATION_MASK);
    const int location = (int)(entry & MR_K_LOCATION_MASK), leader = (int)(job.picks & 255);
    job.in_ram = location == MR_K_IN_RAM;
    job.index = (uint16_t)expert;
    const bool leads = live && leader == pick;
    const PickSet<WARPS> cached(leads && location == MR_K_IN_VRAM, shared.votes[0]);
    const PickSet<WARPS> reachable(leads && location == MR_K_IN_RAM, shared.votes[1]);
    const PickSet<WARPS> unreachable(leads && location == MR_K_CPU_ONLY, shared.votes[2]);
    const PickSet<WARPS> missed(live && location != MR_K_IN_VRAM, shared.votes[3]);

    // The experts that cross PCIe come first among the jobs, because they take longest.
    const int misses = reachable.size() + unreachable.size();
    const int fetched = misses ? imin(a.params->on_gpu[misses], reachable.size()) : 0;
    const int number = location == MR_K_IN_VRAM ? fetched + cached.before(leader) : reachable.before(leader);
    const bool to_cpu = live && (location == MR_K_CPU_ONLY || (location == MR_K_IN_RAM && number >= fetched));
    if (leads && !to_cpu)
        a.routing->jobs[number] = job;
    if (leads && !to_cpu && number == 0)
        a.stats->first_fetched = expert;
    if (live && pick >= fetched + cached.size())
        a.routing->jobs[pick].count = 0;

    int cpu_picks = 0, cpu_row = MR_K_ON_GPU;
    uint32_t cpu_rows = 0;
    if (misses > fetched) {
        if (live)
            shared.cpu_leader[pick] = to_cpu ? leader : MR_K_ON_GPU;
        const PickSet<WARPS> on_cpu(to_cpu, shared.votes[4]);
        cpu_picks = on_cpu.size();
        if (to_cpu) {
            cpu_row = WARPS == 1 ? on_cpu.before(pick) : 0;
            for (int other = 0; WARPS > 1 && other < picks; other++)
                cpu_row += shared.cpu_leader[other] < leader + (other < pick);
            a.mailbox->choices[cpu_row] = expert * MR_DECODE_ROWS + (WARPS == 1 ? 0 : pick / used);
        }
        if (pick == 0)
            a.mailbox->picks = cpu_picks;
        MR_NO_UNROLL
        for (int row = 0; row < (int)a.rows; row++)
            cpu_rows |= (uint32_t)(on_cpu.before((row + 1) * used) > on_cpu.before(row * used)) << row;
    }
    if (live)
        a.routing->cpu_row[pick] = (uint8_t)cpu_row;
    if (pick == 0) {
        shared.cpu_rows = cpu_rows;
        a.routing->cpu_picks = cpu_picks;
        a.stats->routed_at = (uint32_t)nanoseconds();
        a.stats->on_gpu = (uint8_t)fetched;
        a.stats->on_cpu = (uint8_t)(misses - fetched);
        a.stats->missed_picks = (uint8_t)missed.size();
        a.stats->cpu_picks = (uint8_t)cpu_picks;
    }
}

MR_DEVICE void route_rows(const mr_k_route &a) {
    RouteShared &shared = *reinterpret_cast<RouteShared *>(shared_memory());
    Choice choice = {};
    if (warp_id() < (int)a.rows) {
        uint32_t *keys =
            reinterpret_cast<uint32_t *>(shared_memory() + MR_K_ROUTE_SHARED) + warp_id() * MR_K_TOP_K_WORDS;
        choice = top_k_experts(a.projected + warp_id() * a.projected_stride, a.experts, a.used, keys);
        if (lane_id() < (int)a.used) {
            int at = warp_id() * a.used + lane_id();
            shared.experts[at] = choice.expert;
            a.routing->weights[at] = choice.weight;
            a.picks[at] = (uint16_t)choice.expert;
        }
    } else if (warp_id() == MR_K_MATVEC_WARPS - 1) {
        // An idle warp prefetches the expert table.
        MR_NO_UNROLL
        for (int at = 4 * lane_id(); at < (int)a.experts; at += 4 * WARP)
            prefetch(a.table + at);
    }
    if (a.rows > 1) {
        sync_threads();
        assign_experts<MR_K_PICKS / WARP>(a, shared, 0);
    } else if (warp_id() == 0) {
        assign_experts<1>(a, shared, choice.expert);
    }
    sync_threads();

    if (!shared.cpu_rows)
        return;
    MR_NO_UNROLL
    for (uint32_t row = 0; row < a.rows; row++)
        for (uint32_t at = 4 * thread_id(); shared.cpu_rows >> row & 1 && at < a.stride;
             at += 4 * MATVEC_THREADS)
            store(a.cpu_in + row * a.stride + at, load<Floats4>(a.in + row * a.stride + at));
    sync_threads();
    if (thread_id() == 0)
        host_release(&a.mailbox->posted, a.params->seq_no + a.layer);
}

MR_KERNEL(moe_route, MATVEC_THREADS, 2, mr_k_route) {
    if (block_x() == 0)
        return route_rows(a);
    const mr_k_matvec_part &down = a.shared_down;
    const int block = block_x() - 1;
    const mr_k_activations in = swiglu_to_shared<MATVEC_THREADS>(
        shared_memory() + MR_K_MATVEC_SHARED, down.matrix.cols, a.rows, is_float(down.matrix.type), false,
        a.up_column - a.gate_column,
        [&](int t) { return a.projected + t * a.projected_stride + a.gate_column; });
    sync_threads();
    matvec_tiles<MR_DECODE_ROWS, 2, false>(
        down, block, in, a.rows, 0, reinterpret_cast<float *>(shared_memory()),
        [&](int input, int row, int) {
            return Target{a.shared_results + input * a.stride + row, 0, 1};
        },
        [] {});
}
