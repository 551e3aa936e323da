// The start of the MoE in decode. Block 0 takes the top-k of each row's router logits, looks the experts up
// in the expert cache's table, and assigns each to the GPU or the CPU. It writes the jobs of
// expert_matvec.cu, and posts the CPU's picks and their inputs to the mailbox. The other blocks meanwhile
// finish the shared expert: down (silu(gate) * up).
#include "matvec.h"
#include "top_k.h"

static_assert((int)MR_DECODE_ROWS <= MR_K_MATVEC_WARPS, "a warp routes each row");

// Numbers of experts by their location, and then of missed picks: a byte each, so that they add as one word.
struct Tally {
    static constexpr int MISSED_PICKS = MR_K_LOCATION_MASK;
    uint32_t bytes;

    MR_MEMBER int operator[](int kind) const { return bytes >> 8 * kind & 255; }
};

struct alignas(16) RouteShared {
    Tally tallies[MR_DECODE_ROWS];      // of each row's picks
    uint32_t needs_cpu[MR_DECODE_ROWS]; // whether the row has a pick on the CPU
    // Picks on the CPU and on the GPU. With one counter, NVIDIA's assembler would merge a warp's additions by
    // shuffles, which the portable kernel must not have.
    uint32_t picks[2];
};
static_assert(sizeof(RouteShared) <= MR_K_ROUTE_SHARED, "the host reserves too little");

// A row's shared memory: first for its top-k, and then a byte for each expert, its pick + 1 or 0.
MR_DEVICE uint8_t *row_scratch(int row) {
    return shared_memory() + MR_K_ROUTE_SHARED + row * sizeof(uint32_t[MR_K_TOP_K_WORDS]);
}

// The warp takes the top-k of its row, and lane i returns the job for choice i, as yet without picks. Its
// address has the location in its low bits, as in the table.
MR_DEVICE mr_k_job choose_experts(const mr_k_route &a, int pick) {
    uint8_t *scratch = row_scratch(warp_id());
    const Choice choice = top_k_experts(a.projected + warp_id() * a.projected_stride, a.experts, a.used,
                                        reinterpret_cast<uint32_t *>(scratch));
    const uint64_t entry = a.table[choice.expert];
    sync_warp();
    MR_UNROLL
    for (int at = 0; at < MR_MAX_EXPERTS; at += 16 * WARP)
        store(scratch + at + 16 * lane_id(), Words4{});
    sync_warp();
    if (lane_id() < (int)a.used) {
        scratch[choice.expert] = (uint8_t)(pick + 1);
        a.routing->weights[pick] = choice.weight;
        a.routing->cpu_row[pick] = MR_K_ON_GPU;
        a.routing->jobs[pick].count = 0;
        a.picks[pick] = (uint16_t)choice.expert;
    }
    return {reinterpret_cast<const uint8_t *>(entry), 0, 0, (uint16_t)choice.expert, 0, 0};
}

// Adds the picks of all rows that chose the job's expert.
MR_DEVICE void gather_picks(const mr_k_route &a, mr_k_job &job) {
    MR_UNROLL
    for (int row = MR_DECODE_ROWS - 1; row >= 0; row--) {
        if (const uint32_t found = row < (int)a.rows ? row_scratch(row)[job.index] : 0) {
            job.picks = job.picks << 8 | (found - 1);
            job.rows = job.rows << 8 | row;
            job.count++;
        }
    }
}

// Posts the picks of the leaders that are not `on_gpu`, and their rows' inputs. The order of the experts may
// vary, and no result depends on it.
MR_DEVICE void post_to_cpu(const mr_k_route &a, RouteShared &shared, const mr_k_job &job, bool leads,
                           bool on_gpu) {
    const uint32_t first = leads ? atomic_add(shared.picks + on_gpu, job.count) : 0;
    MR_NO_UNROLL
    for (uint32_t t = 0; leads && !on_gpu && t < job.count; t++) {
        a.routing->cpu_row[byte_of(job.picks, t)] = (uint8_t)(first + t);
        a.mailbox->choices[first + t] = job.index * MR_DECODE_ROWS + byte_of(job.rows, t);
        shared.needs_cpu[byte_of(job.rows, t)] = 1;
    }
    sync_threads();
    if (thread_id() == 0)
        a.mailbox->picks = shared.picks[0];
    MR_NO_UNROLL
    for (uint32_t row = 0; row < a.rows; row++)
        for (uint32_t at = 4 * thread_id(); shared.needs_cpu[row] && at < a.stride; at += 4 * MATVEC_THREADS)
            store(a.cpu_in + row * a.stride + at, load<Floats4>(a.in + row * a.stride + at));
    sync_threads();
    if (thread_id() == 0)
        host_release(&a.mailbox->posted, a.params->seq_no + a.layer);
}

// A warp takes each row, and a lane each of its picks. An expert's first pick, its leader, acts for the
// others. Cached experts go to the GPU, and so do as many misses as the host allows, which are read across
// PCIe.
MR_DEVICE void route_rows(const mr_k_route &a) {
    RouteShared &shared = *reinterpret_cast<RouteShared *>(shared_memory());
    if (thread_id() < (int)(sizeof shared / sizeof(uint32_t)))
        reinterpret_cast<uint32_t *>(&shared)[thread_id()] = 0;
    MR_NO_UNROLL
    for (int at = 4 * thread_id(); at < (int)a.experts; at += 4 * MATVEC_THREADS)
        prefetch(a.table + at);
    if (thread_id() < (int)sizeof a.params->on_gpu)
        prefetch(a.params->on_gpu + thread_id());
    await_previous_kernel();

    const int row = warp_id(), pick = row * a.used + lane_id();
    const bool routes = row < (int)a.rows, live = routes && lane_id() < (int)a.used;
    mr_k_job job = routes ? choose_experts(a, pick) : mr_k_job{};
    sync_threads();
    gather_picks(a, job);
    const uintptr_t entry = reinterpret_cast<uintptr_t>(job.expert);
    const int location = (int)(entry & MR_K_LOCATION_MASK);
    const bool leads = live && byte_of(job.picks, 0) == pick;
    job.expert = reinterpret_cast<const uint8_t *>(entry - location);
    job.in_ram = location == MR_K_IN_RAM;

    Tally own = {(uint32_t)popcount(warp_ballot(live && location != MR_K_IN_VRAM))
                 << 8 * Tally::MISSED_PICKS};
    Tally before = {}, all = {};
    MR_UNROLL
    for (int kind = 0; kind < Tally::MISSED_PICKS; kind++) {
        const uint32_t votes = warp_ballot(leads && location == kind);
        own.bytes += popcount(votes) << 8 * kind;
        before.bytes += popcount(votes & ((1u << lane_id()) - 1)) << 8 * kind;
    }
    if (routes && lane_id() == 0)
        shared.tallies[row] = own;
    sync_threads();
    MR_UNROLL
    for (int other = 0; other < MR_DECODE_ROWS; other++) {
        all.bytes += shared.tallies[other].bytes;
        before.bytes += other < row ? shared.tallies[other].bytes : 0;
    }

    // The experts that cross PCIe come first among the jobs, because they take longest.
    const int misses = all[MR_K_IN_RAM] + all[MR_K_CPU_ONLY];
    const int fetched = misses ? imin(a.params->on_gpu[misses], all[MR_K_IN_RAM]) : 0;
    const int number = before[location] + (location == MR_K_IN_VRAM ? fetched : 0);
    const bool on_gpu = location == MR_K_IN_VRAM || (location == MR_K_IN_RAM && number < fetched);
    if (leads && on_gpu)
        a.routing->jobs[number] = job;
    if (leads && on_gpu && number == 0)
        a.stats->first_fetched = job.index;
    if (thread_id() == MATVEC_THREADS - 1) {
        a.stats->routed_at = (uint32_t)nanoseconds();
        a.stats->on_gpu = (uint8_t)fetched;
        a.stats->on_cpu = (uint8_t)(misses - fetched);
        a.stats->missed_picks = (uint8_t)all[Tally::MISSED_PICKS];
    }
    if (misses > fetched)
        post_to_cpu(a, shared, job, leads, on_gpu);
    if (thread_id() == MATVEC_THREADS - 1) {
        a.routing->cpu_picks = shared.picks[0];
        a.stats->cpu_picks = (uint8_t)shared.picks[0];
    }
}

MR_EARLY_KERNEL(moe_route, MATVEC_THREADS, 2, mr_k_route) {
    if (block_x() == 0)
        return route_rows(a);
    const mr_k_matvec_part &down = a.shared_down;
    const int block = block_x() - 1;
    if (down.matrix.layout == MR_K_PACKED) {
        const uint32_t bytes = down.tiles * down.matrix.row_bytes;
        prefetch_share<MATVEC_THREADS>({down.matrix.data + block * bytes, bytes}, 0, 1);
    }
    await_previous_kernel();
    const mr_k_activations in =
        swiglu_to_shared<MATVEC_THREADS>(shared_memory() + MR_K_MATVEC_SHARED, down.matrix.cols, a.rows,
                                         is_float(down.matrix.type), a.up_column - a.gate_column, [&](int t) {
                                             return a.projected + t * a.projected_stride + a.gate_column;
                                         });
    sync_threads();
    matvec_tiles<MR_DECODE_ROWS, MR_K_FEW_ROWS, false>(
        down, block, in, a.rows, 0, reinterpret_cast<float *>(shared_memory()),
        [&](int input, int row, int) {
            return Target{a.shared_results + input * a.stride + row, 0, 1};
        },
        [] {});
}
