// The two ends of a decode pass's MoE: sharing out the experts between GPU and CPU, and adding up the
// results.
#include "top.h"

constexpr int PICK_WARPS = MR_K_PICKS / WARP;
constexpr uint64_t PATIENCE = 900 * 1000 * 1000; // nanoseconds: below any system's watchdog

// A set of picks, built by the warps that hold one pick in each lane.
struct PickSet {
    uint32_t words[PICK_WARPS];

    MR_MEMBER void vote(bool member) {
        uint32_t word = warp_votes(member);
        if (lane_id() == 0 && warp_id() < PICK_WARPS)
            words[warp_id()] = word;
    }

    MR_MEMBER int before(int pick) const {
        int count = 0;
        MR_UNROLL
        for (int i = 0; i < PICK_WARPS; i++) {
            int bits = pick - i * WARP;
            count += count_bits(bits >= WARP ? words[i] : bits > 0 ? words[i] & ((1u << bits) - 1) : 0);
        }
        return count;
    }

    MR_MEMBER int size() const { return before(MR_K_PICKS); }
};

struct RouteShared {
    uint32_t experts[MR_K_PICKS];
    PickSet cached, reachable, unreachable; // the first pick of each expert, by where the expert is
    PickSet missed, on_cpu;                 // all picks
    uint8_t cpu_leader[MR_K_PICKS];         // the first pick of the same expert, or MR_K_ON_GPU
};

static_assert(sizeof(RouteShared) <= MR_K_ROUTE_SHARED, "the host reserves too little");

// One block. A warp chooses for each row; then a thread looks after each pick, and an expert's first pick
// speaks for the others.
MR_KERNEL(route, MR_K_ROUTE_THREADS, 1, mr_k_moe) {
    if (only_draws_ahead(a.ahead, 1, MR_K_ROUTE_THREADS))
        return;
    RouteShared &shared = *reinterpret_cast<RouteShared *>(shared_memory());
    const int used = a.used, picks = a.rows * used, pick = thread_id();
    const int last = MR_K_ROUTE_THREADS - 1 - thread_id();
    if (last * 4 < (int)a.experts)
        prefetch_near(a.table + last * 4);
    if (last * 32 < (int)sizeof(mr_k_orders))
        prefetch_near(reinterpret_cast<const uint8_t *>(a.orders) + last * 32);

    if (warp_id() < (int)a.rows) {
        Choice choice = choose_experts(a.projected + warp_id() * a.projected_stride, a.experts, used);
        if (lane_id() < used) {
            int at = warp_id() * used + lane_id();
            shared.experts[at] = choice.expert;
            a.routing->weights[at] = choice.weight;
            a.picks[at] = (uint16_t)choice.expert;
        }
    }
    sync_block();

    const bool live = pick < picks;
    const uint32_t expert = live ? shared.experts[pick] : 0;
    const uint64_t entry = a.table[expert];
    mr_k_job job = {};
    if (live) {
        for (int row = 0; row < (int)a.rows; row++) {
            for (int other = row * used; other < (row + 1) * used; other++) {
                if (shared.experts[other] != expert)
                    continue;
                job.picks |= (uint64_t)other << 8 * job.count;
                job.rows |= (uint64_t)row << 8 * job.count++;
            }
        }
    }
    job.expert = reinterpret_cast<const uint8_t *>(entry & ~(uint64_t)MR_K_PLACE_MASK);
    const int place = (int)(entry & MR_K_PLACE_MASK), leader = (int)(job.picks & 255);
    const bool leads = live && leader == pick;
    shared.cached.vote(leads && place == MR_K_IN_VRAM);
    shared.reachable.vote(leads && place == MR_K_IN_RAM);
    shared.unreachable.vote(leads && place == MR_K_CPU_ONLY);
    shared.missed.vote(live && place != MR_K_IN_VRAM);
    sync_block();

    // The experts that cross PCIe come first among the jobs, because they take longest.
    const int reachable = shared.reachable.size(), misses = reachable + shared.unreachable.size();
    const int fetched = least(a.orders->on_gpu[misses], reachable);
    const int number =
        place == MR_K_IN_VRAM ? fetched + shared.cached.before(leader) : shared.reachable.before(leader);
    const bool on_cpu = live && (place == MR_K_CPU_ONLY || (place == MR_K_IN_RAM && number >= fetched));
    if (leads && !on_cpu)
        a.routing->jobs[number] = job;

    int cpu_picks = 0, cpu_row = MR_K_ON_GPU;
    if (misses > fetched) {
        shared.on_cpu.vote(on_cpu);
        if (live)
            shared.cpu_leader[pick] = on_cpu ? leader : MR_K_ON_GPU;
        sync_block();
        cpu_picks = shared.on_cpu.size();
        if (on_cpu) {
            cpu_row = 0;
            for (int other = 0; other < picks; other++)
                cpu_row += shared.cpu_leader[other] < leader + (other < pick);
            a.mailbox->choices[cpu_row] = expert * MR_DECODE_ROWS + pick / used;
        }
        if (thread_id() == 0)
            a.mailbox->picks = cpu_picks;
        for (int row = 0; row < (int)a.rows; row++) {
            if (shared.on_cpu.before((row + 1) * used) == shared.on_cpu.before(row * used))
                continue;
            for (int at = row * a.in.stride + 4 * thread_id(); at < (row + 1) * (int)a.in.stride;
                 at += 4 * MR_K_ROUTE_THREADS)
                store(a.cpu_in + at, load<Floats4>(a.in.values + at));
        }
        sync_block();
        if (thread_id() == 0)
            host_release(&a.mailbox->posted, a.orders->ticket + a.layer);
    }
    if (live)
        a.routing->cpu_row[pick] = (uint8_t)cpu_row;
    if (thread_id() == 0) {
        a.routing->job_count = fetched + shared.cached.size();
        a.routing->cpu_picks = cpu_picks;
        *a.record = {(uint32_t)nanoseconds(),
                     0,
                     0,
                     (uint8_t)fetched,
                     (uint8_t)(misses - fetched),
                     (uint8_t)shared.missed.size(),
                     (uint8_t)cpu_picks};
    }
}

// Once one wait of a pass has given up, the others do not start.
MR_DEVICE void await_cpu(const mr_k_moe &a, uint64_t start) {
    const uint32_t ticket = a.orders->ticket + a.layer;
    if (*a.timed_out)
        return;
    while (host_acquire(&a.mailbox->answered) != ticket) {
        if (nanoseconds() - start > PATIENCE) {
            *a.timed_out = 1;
            return;
        }
    }
}

// A thread takes four columns of a row. Experts are added in routing order, wherever they were computed.
MR_KERNEL(combine, MR_K_COMBINE_THREADS, 1, mr_k_moe) {
    const int stride = a.in.stride, used = a.used, row = block_y();
    if (only_draws_ahead(a.ahead, (stride / 4 + MR_K_COMBINE_THREADS - 1) / MR_K_COMBINE_THREADS,
                         MR_K_COMBINE_THREADS))
        return;
    const int column = 4 * (block_x() * MR_K_COMBINE_THREADS + thread_id());
    const int at = least(column, stride - 4);
    const uint64_t start = nanoseconds();

    Floats4 results[MR_MAX_USED], streams[MR_STREAMS];
    float weights[MR_MAX_USED];
    MR_UNROLL
    for (int i = 0; i < MR_MAX_USED; i++) {
        int pick = row * used + least(i, used - 1);
        results[i] = load<Floats4>(a.results + pick * stride + at);
        weights[i] = a.routing->weights[pick];
    }
    MR_UNROLL
    for (int stream = 0; stream < MR_STREAMS; stream++)
        streams[stream] = load<Floats4>(a.streams + (row * MR_STREAMS + stream) * stride + at);
    const Floats4 shared = load<Floats4>(a.results + (a.rows * used + row) * stride + at);
    const Floats4 inject = load<Floats4>(a.inject + row * MR_STREAMS);
    const float shared_logit = a.projected[row * a.projected_stride + a.shared_router_column];

    const bool waits = a.routing->cpu_picks > 0;
    if (waits) {
        if (thread_id() == 0)
            await_cpu(a, start);
        sync_block();
    }
    if (block_x() == 0 && row == 0 && thread_id() == 0) {
        a.record->computed_at = (uint32_t)start;
        a.record->answered_at = (uint32_t)(waits ? nanoseconds() : start);
    }
    if (column >= stride)
        return;
    if (waits) {
        MR_UNROLL
        for (int i = 0; i < MR_MAX_USED; i++) {
            int cpu_row = i < used ? (int)a.routing->cpu_row[row * used + i] : (int)MR_K_ON_GPU;
            if (cpu_row != MR_K_ON_GPU)
                results[i] = host_load(reinterpret_cast<const Floats4 *>(a.cpu_out + cpu_row * stride + at));
        }
    }

    MR_UNROLL
    for (int j = 0; j < 4; j++) {
        float y = 0;
        MR_UNROLL
        for (int i = 0; i < MR_MAX_USED; i++)
            y = i < used ? fused(weights[i], results[i].v[j], y) : y;
        y = fused(sigmoid(shared_logit), shared.v[j], y);
        MR_UNROLL
        for (int stream = 0; stream < MR_STREAMS; stream++)
            streams[stream].v[j] = fused(inject.v[stream], y, streams[stream].v[j]);
    }
    MR_UNROLL
    for (int stream = 0; stream < MR_STREAMS; stream++)
        store(a.streams + (row * MR_STREAMS + stream) * stride + at, streams[stream]);
}
