/* Each stage is planned as if its layers were the model and its share of the RAM were all there is. The
 * layers are split by dynamic programming, for the least forecast time per token. */
#include "plan/multi_gpu.h"

#include "backend/stage.h"
#include "model/inputs.h"
#include "plan/forecast.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    /* The layers are split for the usual context, or if that does not fit, for the minimum. */
    USUAL_CONTEXT = 65536,
    MIN_CONTEXT = 1024,
    MIN_PREFILL = 64,
    /* Where no expert crosses PCIe, short micro-batches cost nothing, and keep all GPUs busy on shorter
     * prompts. */
    SHORT_PREFILL = 2048,
    UBATCHES_PER_STAGE = 2, /* in a pass, which then takes under three times as long as one GPU's */
    LONGEST_PASS = 32768,
};
#define TIE_SECONDS 1e-6 /* among equals, GPUs get layers in proportion to their VRAM */

typedef struct splitter {
    const mr_model *model;
    mr_hardware host;
    const mr_gpu_list *gpus;
    uint64_t ram_limit, ram_usable;         /* by the plans; and by them and the page cache */
    uint32_t bounds[MORAINE_MOST_GPUS + 1]; /* each stage's first layer, and the end */
    mr_layer *layers;                       /* of the stage that is being planned */
} splitter;

static uint64_t share_of_layers(uint64_t amount, uint32_t first, uint32_t end, uint32_t layers) {
    const uint64_t each = amount / layers, rest = amount % layers;
    return each * (end - first) + rest * end / layers - rest * first / layers;
}

uint64_t mr_stage_share(const mr_weights *weights, const moraine_plan *stage, uint64_t amount) {
    return share_of_layers(amount, stage->first_layer, stage->first_layer + stage->layers,
                           weights->dims.layers);
}

/* ---- One stage ---- */

/* A GPU with several stages gives each an equal part of its VRAM, and the first one its context too. */
static void share_gpu(const splitter *s, uint32_t stage, mr_device_info *gpu, moraine_options *options) {
    uint32_t sharing = 0;
    for (uint32_t other = 0; other < s->gpus->count; other++)
        sharing += s->gpus->indices[other] == s->gpus->indices[stage];
    if (sharing <= 1)
        return;
    mr_hardware hardware = s->host;
    hardware.gpu = gpu;
    const uint64_t limit = mr_plan_vram_limit(&hardware, options), context = MR_MIN(gpu->vram_context, limit);
    const bool first = mr_first_stage(s->gpus, stage) == stage;
    options->vram = MR_MAX((limit - context) / sharing + (first ? context : 0), 1);
    gpu->vram_context = first ? gpu->vram_context : 0;
}

/* Plans `stage` with the layers from `first` to before `end`, and `ram` bytes. */
static moraine_status plan_stage(const splitter *s, uint32_t stage, uint32_t first, uint32_t end,
                                 moraine_options options, uint64_t ram, moraine_plan *plan,
                                 moraine_error *error) {
    const uint32_t layers = s->model->weights.dims.layers;
    mr_model own = *s->model;
    own.weights = mr_stage_of(&s->model->weights, first, end - first, s->layers);
    mr_device_info gpu = s->gpus->gpus[stage];
    share_gpu(s, stage, &gpu, &options);
    mr_hardware hardware = s->host;
    hardware.gpu = &gpu;
    if (ram < mr_plan_ram_limit(&hardware, &options))
        options.ram = MR_MAX(ram, 1);
    hardware.ram_available -= (uint64_t)((double)s->ram_usable * (1 - (double)ram / (double)s->ram_limit));
    options.expert_cache = (uint32_t)share_of_layers(options.expert_cache, first, end, layers);
    if (options.cache_ram) {
        options.cache_ram = share_of_layers(options.cache_ram, first, end, layers);
        options.no_cache |= !options.cache_ram;
    }

    moraine_error reason;
    const moraine_status status = mr_plan_make(&own, &hardware, &options, plan, &reason);
    if (status != MORAINE_OK)
        return mr_fail(error, status, "on GPU %" PRIu32 ", with %" PRIu32 " of %" PRIu32 " layers, %s",
                       s->gpus->indices[stage], end - first, layers, reason.message);
    plan->device = s->gpus->gpus[stage].name;
    plan->driver = plan->driver ? s->gpus->gpus[stage].driver : NULL;
    plan->device_index = s->gpus->indices[stage];
    plan->first_layer = first;
    plan->layers = end - first;
    return MORAINE_OK;
}

/* Plans every stage, with ram[stage] bytes; if `ram` is NULL, as if each had all. */
static moraine_status plan_each(const splitter *s, moraine_options options, const uint64_t *ram,
                                moraine_plan *plans, moraine_error *error) {
    for (uint32_t stage = 0; stage < s->gpus->count; stage++)
        MR_TRY(plan_stage(s, stage, s->bounds[stage], s->bounds[stage + 1], options,
                          ram ? ram[stage] : s->ram_limit, &plans[stage], error));
    return MORAINE_OK;
}

/* ---- The layers ---- */

/* Infinite if they do not fit. */
static double cost_of(const splitter *s, uint32_t stage, uint32_t first, uint32_t end,
                      moraine_options options) {
    moraine_plan plan;
    if (plan_stage(s, stage, first, end, options, s->ram_limit, &plan, NULL) != MORAINE_OK)
        return INFINITY;
    return mr_forecast_token_seconds(&s->model->weights, &s->gpus->gpus[stage], &plan) +
           TIE_SECONDS * plan.layers * plan.layers * MR_GIB / (double)plan.vram_limit;
}

/* The quickest way for some GPUs to run the layers before a certain one. */
typedef struct split {
    double seconds;
    uint32_t first; /* layer of the last of those GPUs */
} split;

/* Sets the bounds that give the quickest token, if any fit. `splits` is [stages][layers + 1]. */
static bool find_split(splitter *s, moraine_options options, split *splits) {
    const uint32_t count = s->gpus->count, layers = s->model->weights.dims.layers, row = layers + 1;
    for (uint32_t stage = 0; stage < count; stage++) {
        const uint32_t latest = layers - (count - 1 - stage); /* every GPU has a layer */
        for (uint32_t end = stage + 1 == count ? layers : stage + 1; end <= latest; end++) {
            split *best = &splits[stage * row + end];
            *best = (split){.seconds = INFINITY};
            for (uint32_t first = stage; first < (stage ? end : 1); first++) {
                double seconds = stage ? splits[(stage - 1) * row + first].seconds : 0;
                if (seconds < best->seconds)
                    seconds += cost_of(s, stage, first, end, options);
                if (seconds < best->seconds)
                    *best = (split){seconds, first};
            }
        }
    }
    if (isinf(splits[(count - 1) * row + layers].seconds))
        return false;
    for (uint32_t stage = count; stage-- > 0;)
        s->bounds[stage] = splits[stage * row + s->bounds[stage + 1]].first;
    return true;
}

/* Where nothing fits, the bounds are left such that the refusal names a remedy that works. */
static void split_layers(splitter *s, const moraine_options *options, split *splits) {
    const mr_dims *dims = &s->model->weights.dims;
    for (uint32_t stage = 0; stage <= s->gpus->count; stage++)
        s->bounds[stage] = dims->layers * stage / s->gpus->count;
    const uint32_t context = options->max_context, prefill = options->prefill;
    const uint32_t usual = MR_MIN(USUAL_CONTEXT, dims->context), least = MR_MIN(MIN_CONTEXT, dims->context);
    const uint32_t tries[][2] = {
        {context ? context : usual, prefill ? prefill : SHORT_PREFILL},
        {context ? context : usual, prefill ? prefill : MIN_PREFILL},
        {context ? context : least, prefill ? prefill : MIN_PREFILL},
        {context ? MR_MIN(context, least) : least, prefill ? MR_MIN(prefill, MIN_PREFILL) : MIN_PREFILL},
    };
    moraine_options trial = *options;
    for (size_t i = 0; i < MR_COUNT(tries); i++) {
        trial.max_context = tries[i][0];
        trial.prefill = tries[i][1];
        if (find_split(s, trial, splits))
            return;
    }
}

/* ---- The context and the prefill ---- */

/* For a context or a prefill that was asked for and is too large: the refusal of the GPU that allows the
 * least of it, whose advice then holds for all. */
static void refuse_on_tightest(const splitter *s, moraine_options asked, moraine_status status,
                               moraine_plan *plans, moraine_error *error) {
    moraine_options trial = asked;
    uint32_t *size = status == MORAINE_ERROR_CONTEXT ? &trial.max_context : &trial.prefill;
    trial.prefill = status == MORAINE_ERROR_CONTEXT ? MR_MIN(asked.prefill, MIN_PREFILL) : asked.prefill;
    uint32_t fitting = 0, too_large = *size;
    while (too_large - fitting > 1) {
        *size = fitting + (too_large - fitting) / 2;
        *(plan_each(s, trial, NULL, plans, NULL) == MORAINE_OK ? &fitting : &too_large) = *size;
    }
    *size = too_large;
    for (uint32_t stage = 0; stage < s->gpus->count; stage++) {
        const uint32_t first = s->bounds[stage], end = s->bounds[stage + 1];
        moraine_error reason;
        if (plan_stage(s, stage, first, end, trial, s->ram_limit, plans, NULL) != MORAINE_OK &&
            plan_stage(s, stage, first, end, asked, s->ram_limit, plans, &reason) == status)
            mr_error_set(error, status, "%s", reason.message);
    }
}

/* Fixes in `options` the largest that every GPU would choose. */
static moraine_status agree_on_sizes(const splitter *s, moraine_options *options, moraine_plan *plans,
                                     moraine_error *error) {
    const uint32_t count = s->gpus->count;
    const moraine_status status = plan_each(s, *options, NULL, plans, error);
    if (status == MORAINE_ERROR_CONTEXT || status == MORAINE_ERROR_ARGUMENT)
        refuse_on_tightest(s, *options, status, plans, error);
    if (status != MORAINE_OK)
        return status;
    options->max_context = plans[0].max_context;
    for (uint32_t stage = 1; stage < count; stage++)
        options->max_context = MR_MIN(options->max_context, plans[stage].max_context);
    MR_TRY(plan_each(s, *options, NULL, plans, error));
    moraine_options shorter = *options;
    const bool chooses = !options->prefill;
    options->prefill = plans[0].prefill;
    for (uint32_t stage = 1; stage < count; stage++)
        options->prefill = MR_MIN(options->prefill, plans[stage].prefill);

    shorter.prefill = MR_MIN(options->prefill, SHORT_PREFILL);
    bool shortens = chooses && plan_each(s, shorter, NULL, plans, NULL) == MORAINE_OK;
    for (uint32_t stage = 0; stage < count; stage++)
        shortens = shortens && plans[stage].mode == MORAINE_MODE_VRAM;
    if (shortens)
        *options = shorter;
    return MORAINE_OK;
}

/* The rows of a whole pass, which the pipeline cuts into micro-batches. A decode pass is never cut. */
static uint32_t pass_rows(const splitter *s, const moraine_options *options) {
    const uint64_t ubatch = options->prefill, ubatches = (uint64_t)UBATCHES_PER_STAGE * s->gpus->count;
    if (ubatch <= MR_DECODE_ROWS)
        return options->prefill;
    return (uint32_t)MR_MIN(ubatch * MR_MAX(MR_MIN(ubatches, LONGEST_PASS / ubatch), 1),
                            options->max_context);
}

/* ---- The RAM ---- */

/* The stages' plans count the inputs of one micro-batch; this is the rest. */
static uint64_t ram_of_pass(const splitter *s, const moraine_options *options) {
    return mr_inputs_measure(s->model, pass_rows(s, options)) - mr_inputs_measure(s->model, options->prefill);
}

static bool reads_files(const moraine_plan *plan, const moraine_options *options) {
    return options->mode == MORAINE_MODE_MAPPED ? plan->experts_on_disk > 0 : plan->mode >= MORAINE_MODE_DISK;
}

/* The least RAM, to a MiB, with which a GPU's plan holds, and perhaps keeps its experts off the disk. It does
 * hold with all the RAM, which is the answer if nothing less will do. */
static uint64_t min_ram(const splitter *s, uint32_t stage, moraine_options options, bool off_disk) {
    uint64_t short_of = 0, enough = s->ram_limit;
    while (enough - short_of > MR_MIB) {
        const uint64_t middle = short_of + (enough - short_of) / 2;
        moraine_plan plan;
        const bool holds = plan_stage(s, stage, s->bounds[stage], s->bounds[stage + 1], options, middle,
                                      &plan, NULL) == MORAINE_OK &&
                           !(off_disk && reads_files(&plan, &options));
        *(holds ? &enough : &short_of) = middle;
    }
    return enough;
}

/* Every stage gets its minimum, then what keeps its experts off the disk, then all that it would take if it
 * were alone. In the step where the RAM runs out, each gets the same fraction. */
static moraine_status share_ram(const splitter *s, const moraine_options *options, moraine_plan *plans,
                                moraine_error *error) {
    const uint32_t count = s->gpus->count;
    const uint64_t own = ram_of_pass(s, options), ram = s->ram_limit - MR_MIN(own, s->ram_limit);
    uint64_t least[MORAINE_MOST_GPUS], enough[MORAINE_MOST_GPUS], ample[MORAINE_MOST_GPUS];
    MR_TRY(plan_each(s, *options, NULL, plans, error));
    uint64_t all_ample = 0;
    for (uint32_t stage = 0; stage < count; stage++)
        all_ample += ample[stage] = mr_plan_ram_taken(&plans[stage]) + plans[stage].page_cache;
    if (all_ample <= ram)
        return MORAINE_OK;

    uint64_t all_least = 0, all_enough = 0;
    for (uint32_t stage = 0; stage < count; stage++) {
        least[stage] = min_ram(s, stage, *options, false);
        enough[stage] = MR_MIN(min_ram(s, stage, *options, true), ample[stage]);
        enough[stage] = MR_MAX(enough[stage], least[stage]);
        ample[stage] = MR_MAX(ample[stage], enough[stage]);
        all_least += least[stage];
        all_enough += enough[stage];
    }
    if (all_least > ram)
        return mr_fail(error, MORAINE_ERROR_MEMORY,
                       "on %" PRIu32
                       " GPUs the model needs at least %.2f GiB of RAM and may use %.2f GiB: %s",
                       count, (double)(all_least + own) / MR_GIB, (double)s->ram_limit / MR_GIB,
                       options->cache_ram             ? "lower --cache-ram"
                       : options->ram == s->ram_limit ? "raise --ram"
                                                      : "close other programs");
    const bool suffices = all_enough <= ram;
    const uint64_t *low = suffices ? enough : least, *high = suffices ? ample : enough;
    uint64_t left = ram - (suffices ? all_enough : all_least), step = 0, shares[MORAINE_MOST_GPUS];
    for (uint32_t stage = 0; stage < count; stage++)
        step += high[stage] - low[stage];
    const double part = (double)left / (double)MR_MAX(step, 1);
    for (uint32_t stage = 0; stage < count; stage++) {
        const uint64_t more = MR_MIN((uint64_t)(part * (double)(high[stage] - low[stage])), left);
        shares[stage] = low[stage] + more;
        left -= more;
    }
    return plan_each(s, *options, shares, plans, error);
}

/* ---- The whole ---- */

static void add_stage(moraine_plan *sum, const moraine_plan *stage) {
#define ADD(field) sum->field += stage->field
    ADD(vram_limit), ADD(vram_driver), ADD(vram_dense), ADD(vram_work), ADD(vram_pool);
    ADD(vram_bytes), ADD(vram_spare);
    ADD(sequence_base), ADD(sequence_per_token), ADD(sequence_room), ADD(prompt_loan);
    ADD(ram_experts), ADD(ram_work), ADD(ram_cache), ADD(ram_sequences), ADD(ram_per_token);
    ADD(ram_bytes), ADD(ram_pinned);
    ADD(disk_experts), ADD(disk_table), ADD(page_cache);
    ADD(experts), ADD(experts_in_vram), ADD(experts_in_ram), ADD(experts_on_disk), ADD(layers);
#undef ADD
    sum->kv_resident = MR_MAX(sum->kv_resident, stage->kv_resident);
    sum->mode = MR_MAX(sum->mode, stage->mode);
    sum->integrated &= stage->integrated;
    sum->unified &= stage->unified;
}

static moraine_plan add_up(const splitter *s, const moraine_options *options, mr_stage_plans *stages) {
    moraine_plan sum = stages->plans[0];
    sum.ram_work += ram_of_pass(s, options);
    sum.ram_bytes += ram_of_pass(s, options);
    uint64_t taken = ram_of_pass(s, options);
    size_t named = 0;
    for (uint32_t i = 0; i < s->gpus->count; i++) {
        const moraine_plan *stage = stages->list[i] = &stages->plans[i];
        taken += mr_plan_ram_taken(stage);
        named += (size_t)snprintf(stages->names + named, sizeof stages->names - named, "%s%s", i ? " + " : "",
                                  stage->device);
        if (i > 0)
            add_stage(&sum, stage);
        if (i > 0 && mr_first_stage(s->gpus, i) == i)
            sum.vram_total += stage->vram_total;
    }
    sum.device = stages->names;
    sum.prefill = pass_rows(s, options);
    sum.ram_limit = s->ram_limit;
    sum.page_cache = MR_MIN(sum.page_cache, s->ram_usable - taken);
    sum.card_count = s->gpus->count;
    sum.cards = stages->list;
    return sum;
}

static moraine_status plan_sized(const splitter *s, const moraine_options *options, mr_stage_plans *stages,
                                 moraine_plan *plan, moraine_error *error) {
    MR_TRY(share_ram(s, options, stages->plans, error));
    *plan = add_up(s, options, stages);
    return MORAINE_OK;
}

/* Halves a size that was not asked for and is above its floor: the context, or else the prefill. */
static bool lower(moraine_options *options, const moraine_options *asked, uint32_t context,
                  uint32_t prefill) {
    if (!asked->max_context && options->max_context > context)
        options->max_context = MR_MAX(options->max_context / 2, context);
    else if (!asked->prefill && options->prefill > prefill)
        options->prefill = MR_MAX(options->prefill / 2, prefill);
    else
        return false;
    options->prefill = MR_MIN(options->prefill, options->max_context);
    return true;
}

/* What each GPU could afford alone may be too much for all together, or send experts to the disk. */
static moraine_status plan_all(splitter *s, const moraine_options *asked, split *splits,
                               mr_stage_plans *stages, moraine_plan *plan, moraine_error *error) {
    split_layers(s, asked, splits);
    moraine_options options = *asked;
    MR_TRY(agree_on_sizes(s, &options, stages->plans, error));
    moraine_status status;
    while ((status = plan_sized(s, &options, stages, plan, error)) != MORAINE_OK)
        if (!lower(&options, asked, USUAL_CONTEXT, MIN_PREFILL) &&
            !lower(&options, asked, MIN_CONTEXT, MIN_PREFILL))
            return status;
    for (moraine_options reduced = options; status == MORAINE_OK && reads_files(plan, asked);) {
        if (!lower(&reduced, asked, USUAL_CONTEXT, SHORT_PREFILL))
            break;
        status = plan_sized(s, &reduced, stages, plan, NULL);
    }
    return status == MORAINE_OK && !reads_files(plan, asked) ? MORAINE_OK
                                                             : plan_sized(s, &options, stages, plan, error);
}

moraine_status mr_plan_stages(const mr_model *model, mr_hardware host, const mr_gpu_list *gpus,
                              const moraine_options *options, mr_stage_plans *stages, moraine_plan *plan,
                              moraine_error *error) {
    const uint32_t layers = model->weights.dims.layers;
    if (gpus->count <= 1 || options->max_context > model->weights.dims.context) {
        host.gpu = gpus->count ? &gpus->gpus[0] : NULL;
        const moraine_status status = mr_plan_make(model, &host, options, plan, error);
        plan->device_index = gpus->indices[0];
        return status;
    }
    *plan = (moraine_plan){0};
    if (gpus->count > layers)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "%" PRIu32 " GPUs cannot share %" PRIu32 " layers: name fewer in --devices",
                       gpus->count, layers);

    splitter s = {
        .model = model, .host = host, .gpus = gpus, .ram_limit = UINT64_MAX, .ram_usable = UINT64_MAX};
    for (uint32_t stage = 0; stage < gpus->count; stage++) {
        host.gpu = &gpus->gpus[stage];
        const uint64_t limit = mr_plan_ram_limit(&host, options);
        const uint64_t usual = mr_plan_ram_limit(&host, &(moraine_options){0});
        s.ram_limit = MR_MIN(s.ram_limit, MR_MAX(limit, 1));
        s.ram_usable = MR_MIN(s.ram_usable, MR_MAX(limit, usual));
    }
    s.layers = calloc(layers + 1, sizeof *s.layers);
    split *splits = calloc((size_t)gpus->count * (layers + 1), sizeof *splits);
    const moraine_status status = s.layers && splits ? plan_all(&s, options, splits, stages, plan, error)
                                                     : mr_fail_memory(error, "the plan");
    free(s.layers);
    free(splits);
    return status;
}
