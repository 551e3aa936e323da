/* The mixture of experts (MoE): top-k routing, the shared expert, and their weighted sum. For a token's input
 * u, with FFN(u) = down . (silu(gate . u) * (up . u)):
 *
 *   z = router . u                                    [experts]
 *   p = softmax of the experts_used largest z         [experts_used]
 *   y = sigmoid(shared_router . u) * FFN_shared(u) + sum over those experts e of p[e] * FFN_e(u)
 *
 * A model without routed experts has y = FFN_shared(u). experts.c runs the routed ones. */
#include "backend/cpu/pass.h"

/* The `wanted` highest scores, best first. Of equal ones, the lower index wins. */
static void top_k(const float *scores, uint32_t count, uint32_t wanted, uint32_t *chosen) {
    for (uint32_t expert = 0; expert < count; expert++) {
        uint32_t at = MR_MIN(expert, wanted);
        for (; at > 0 && scores[expert] > scores[chosen[at - 1]]; at--)
            if (at < wanted)
                chosen[at] = chosen[at - 1];
        if (at < wanted)
            chosen[at] = expert;
    }
}

static void route_row(void *context, uint32_t row, uint32_t thread) {
    (void)thread;
    const mr_cpu *cpu = context;
    uint32_t used = cpu->dims.experts_used, experts = cpu->layer->moe.router.rows;
    const float *scores = cpu->moe.scores + (size_t)row * experts;
    uint32_t *chosen = cpu->experts + (size_t)row * used;
    float *weights = cpu->expert_weights + (size_t)row * used;
    if (!cpu->experts_given)
        top_k(scores, experts, used, chosen);

    float max_score = -INFINITY;
    float total = 0;
    for (size_t i = 0; i < used; i++)
        max_score = MR_MAX(max_score, scores[chosen[i]]);
    for (size_t i = 0; i < used; i++) {
        weights[i] = expf(scores[chosen[i]] - max_score);
        total += weights[i];
    }
    mr_scale(weights, 1 / total, used);
}

static void activate_shared_row(void *context, uint32_t row, uint32_t thread) {
    (void)thread;
    const mr_cpu *cpu = context;
    size_t width = cpu->dims.shared_width;
    mr_swiglu(&cpu->kernels, cpu->moe.shared_gate + row * width, cpu->moe.shared_up + row * width, width);
}

/* Sorts the picks by expert, and returns the number of experts that have any. */
static uint32_t make_tasks(const mr_cpu *cpu) {
    const mr_moe *moe = &cpu->layer->moe;
    uint32_t used = cpu->dims.experts_used;
    uint32_t choices = cpu->batch->rows * used;
    uint32_t next[MR_MAX_EXPERTS] = {0};
    for (uint32_t i = 0; i < choices; i++)
        next[cpu->experts[i]]++;

    uint32_t tasks = 0;
    for (uint32_t expert = 0, first = 0; expert < moe->router.rows; expert++) {
        uint32_t count = next[expert];
        if (count == 0)
            continue;
        mr_expert_task *task = &cpu->moe.tasks[tasks++];
        *task = (mr_expert_task){.first = first, .count = count, .index = expert};
        for (int part = 0; part < MR_PARTS; part++)
            task->parts[part] = moe->routed[part].data + expert * moe->stride[part];
        next[expert] = first;
        first += count;
    }

    for (uint32_t i = 0; i < choices; i++) {
        uint32_t pick = next[cpu->experts[i]]++;
        cpu->moe.picks[i] = pick;
        cpu->moe.pick_rows[pick] = i / used;
    }
    return tasks;
}

/* The output holds the shared expert's. The routed ones are added in routing order. */
static void sum_row(void *context, uint32_t row, uint32_t thread) {
    (void)thread;
    const mr_cpu *cpu = context;
    size_t hidden_size = cpu->dims.hidden_size;
    size_t used = cpu->dims.experts_used;
    float *out = cpu->output + row * hidden_size;
    mr_scale(out, mr_sigmoid(cpu->moe.shared_score[row]), hidden_size);
    for (size_t i = row * used; i < (row + 1) * used; i++)
        mr_add_scaled(out, cpu->expert_weights[i], cpu->moe.pick_out + cpu->moe.picks[i] * hidden_size,
                      hidden_size);
}

void mr_cpu_moe(mr_cpu *cpu) {
    const mr_moe *moe = &cpu->layer->moe;
    const mr_moe_buffers *buffers = &cpu->moe;
    uint32_t rows = cpu->batch->rows;
    mr_cpu_projection projections[] = {{&moe->router, buffers->scores},
                                       {&moe->shared_router, buffers->shared_score},
                                       {&moe->shared[MR_GATE], buffers->shared_gate},
                                       {&moe->shared[MR_UP], buffers->shared_up}};
    mr_cpu_project(cpu, cpu->input, rows, projections, MR_COUNT(projections));
    mr_cpu_each_row(cpu, activate_shared_row);
    mr_cpu_project(cpu, buffers->shared_gate, rows, &(mr_cpu_projection){&moe->shared[MR_DOWN], cpu->output},
                   1);
    if (!cpu->dims.experts)
        return;

    mr_cpu_each_row(cpu, route_row);
    cpu->experts_given = false;
    mr_cpu_experts_run(cpu->routed, moe, buffers->tasks, make_tasks(cpu), buffers->pick_rows, cpu->input,
                       cpu->dims.hidden_size, buffers->pick_out);
    mr_cpu_each_row(cpu, sum_row);
}
