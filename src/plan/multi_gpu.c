/* Each GPU is planned as if its section were the model and its share of the RAM were all there is. */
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
    /* The layers are dealt out for these, or if they do not fit, for the least. */
    USUAL_CONTEXT = 65536,
    LEAST_CONTEXT = 1024,
    LEAST_PREFILL = 64,
    /* Where no expert crosses PCIe, short pieces cost nothing, and keep all GPUs busy on shorter prompts. */
    SHORT_PREFILL = 2048,
    PIECES_A_CARD = 2, /* of a pass, which then takes under three times as long as one GPU's */
    LONGEST_PASS = 32768,
};
#define TIE_SECONDS 1e-6 /* among equals, GPUs get layers in proportion to their VRAM */

typedef struct dealer {
    const mr_model *model;
    mr_hardware host;
    const mr_gpu_list *lineup;
    uint64_t ram_limit, ram_usable;       /* by the plans; and by them and the page cache */
    uint32_t cuts[MORAINE_MOST_GPUS + 1]; /* each GPU's first layer, and the end */
    mr_layer *layers;                     /* of the section in hand */
} dealer;

static uint64_t share_of_layers(uint64_t amount, uint32_t first, uint32_t end, uint32_t layers) {
    const uint64_t each = amount / layers, rest = amount % layers;
    return each * (end - first) + rest * end / layers - rest * first / layers;
}

uint64_t mr_stage_share(const mr_weights *weights, const moraine_plan *card, uint64_t amount) {
    return share_of_layers(amount, card->first_layer, card->first_layer + card->layers, weights->dims.layers);
}

/* ---- One GPU ---- */

/* A GPU with several places gives each an equal part of its VRAM, and the first one its context too. */
static void share_with_itself(const dealer *d, uint32_t card, mr_device_info *gpu, moraine_options *options) {
    uint32_t places = 0;
    for (uint32_t other = 0; other < d->lineup->count; other++)
        places += d->lineup->indices[other] == d->lineup->indices[card];
    if (places <= 1)
        return;
    mr_hardware hardware = d->host;
    hardware.gpu = gpu;
    const uint64_t limit = mr_plan_vram_limit(&hardware, options), context = MR_MIN(gpu->vram_context, limit);
    const bool first = mr_first_stage(d->lineup, card) == card;
    options->vram = MR_MAX((limit - context) / places + (first ? context : 0), 1);
    gpu->vram_context = first ? gpu->vram_context : 0;
}

/* Layers `first` to before `end` on the GPU in place `card`, with `ram` bytes. */
static moraine_status plan_section(const dealer *d, uint32_t card, uint32_t first, uint32_t end,
                                   moraine_options options, uint64_t ram, moraine_plan *plan,
                                   moraine_error *error) {
    const uint32_t layers = d->model->weights.dims.layers;
    mr_model section = *d->model;
    section.weights = mr_stage_of(&d->model->weights, first, end - first, d->layers);
    mr_device_info gpu = d->lineup->gpus[card];
    share_with_itself(d, card, &gpu, &options);
    mr_hardware hardware = d->host;
    hardware.gpu = &gpu;
    if (ram < mr_plan_ram_limit(&hardware, &options))
        options.ram = MR_MAX(ram, 1);
    hardware.ram_available -= (uint64_t)((double)d->ram_usable * (1 - (double)ram / (double)d->ram_limit));
    options.expert_cache = (uint32_t)share_of_layers(options.expert_cache, first, end, layers);
    if (options.cache_ram) {
        options.cache_ram = share_of_layers(options.cache_ram, first, end, layers);
        options.no_cache |= !options.cache_ram;
    }

    moraine_error reason;
    const moraine_status status = mr_plan_make(&section, &hardware, &options, plan, &reason);
    if (status != MORAINE_OK)
        return mr_fail(error, status, "on GPU %" PRIu32 ", with %" PRIu32 " of %" PRIu32 " layers, %s",
                       d->lineup->indices[card], end - first, layers, reason.message);
    plan->device = d->lineup->gpus[card].name;
    plan->driver = plan->driver ? d->lineup->gpus[card].driver : NULL;
    plan->device_index = d->lineup->indices[card];
    plan->first_layer = first;
    plan->layers = end - first;
    return MORAINE_OK;
}

/* Every GPU's own layers, with ram[card] bytes; if `ram` is NULL, as if it had all. */
static moraine_status plan_each(const dealer *d, moraine_options options, const uint64_t *ram,
                                moraine_plan *plans, moraine_error *error) {
    for (uint32_t card = 0; card < d->lineup->count; card++)
        MR_TRY(plan_section(d, card, d->cuts[card], d->cuts[card + 1], options,
                            ram ? ram[card] : d->ram_limit, &plans[card], error));
    return MORAINE_OK;
}

/* ---- The layers ---- */

/* Infinite if they do not fit. */
static double cost_of(const dealer *d, uint32_t card, uint32_t first, uint32_t end, moraine_options options) {
    moraine_plan plan;
    if (plan_section(d, card, first, end, options, d->ram_limit, &plan, NULL) != MORAINE_OK)
        return INFINITY;
    return mr_forecast_token_seconds(&d->model->weights, &d->lineup->gpus[card], &plan) +
           TIE_SECONDS * plan.layers * plan.layers * MR_GIB / (double)plan.vram_limit;
}

/* The quickest way for some GPUs to run the layers before a certain one. */
typedef struct route {
    double seconds;
    uint32_t first; /* layer of the last of those GPUs */
} route;

/* Sets the cuts that give the quickest token, if any fit. `routes` is [GPUs][layers + 1]. */
static bool cut_layers(dealer *d, moraine_options options, route *routes) {
    const uint32_t count = d->lineup->count, layers = d->model->weights.dims.layers, row = layers + 1;
    for (uint32_t card = 0; card < count; card++) {
        const uint32_t latest = layers - (count - 1 - card); /* every GPU has a layer */
        for (uint32_t end = card + 1 == count ? layers : card + 1; end <= latest; end++) {
            route *best = &routes[card * row + end];
            *best = (route){.seconds = INFINITY};
            for (uint32_t first = card; first < (card ? end : 1); first++) {
                double seconds = card ? routes[(card - 1) * row + first].seconds : 0;
                if (seconds < best->seconds)
                    seconds += cost_of(d, card, first, end, options);
                if (seconds < best->seconds)
                    *best = (route){seconds, first};
            }
        }
    }
    if (isinf(routes[(count - 1) * row + layers].seconds))
        return false;
    for (uint32_t card = count; card-- > 0;)
        d->cuts[card] = routes[card * row + d->cuts[card + 1]].first;
    return true;
}

/* Where nothing fits, the cuts are left such that the refusal names a remedy that works. */
static void deal_layers(dealer *d, const moraine_options *options, route *routes) {
    const mr_dims *dims = &d->model->weights.dims;
    for (uint32_t card = 0; card <= d->lineup->count; card++)
        d->cuts[card] = dims->layers * card / d->lineup->count;
    const uint32_t context = options->max_context, prefill = options->prefill;
    const uint32_t usual = MR_MIN(USUAL_CONTEXT, dims->context), least = MR_MIN(LEAST_CONTEXT, dims->context);
    const uint32_t tries[][2] = {
        {context ? context : usual, prefill ? prefill : SHORT_PREFILL},
        {context ? context : usual, prefill ? prefill : LEAST_PREFILL},
        {context ? context : least, prefill ? prefill : LEAST_PREFILL},
        {context ? MR_MIN(context, least) : least, prefill ? MR_MIN(prefill, LEAST_PREFILL) : LEAST_PREFILL},
    };
    moraine_options trial = *options;
    for (size_t i = 0; i < MR_COUNT(tries); i++) {
        trial.max_context = tries[i][0];
        trial.prefill = tries[i][1];
        if (cut_layers(d, trial, routes))
            return;
    }
}

/* ---- The context and the prefill ---- */

/* For a context or a prefill that was asked for and is too large: the refusal of the GPU that allows the
 * least of it, whose advice then holds for all. */
static void refuse_on_tightest(const dealer *d, moraine_options asked, moraine_status status,
                               moraine_plan *plans, moraine_error *error) {
    moraine_options trial = asked;
    uint32_t *size = status == MORAINE_ERROR_CONTEXT ? &trial.max_context : &trial.prefill;
    trial.prefill = status == MORAINE_ERROR_CONTEXT ? MR_MIN(asked.prefill, LEAST_PREFILL) : asked.prefill;
    uint32_t fitting = 0, too_large = *size;
    while (too_large - fitting > 1) {
        *size = fitting + (too_large - fitting) / 2;
        *(plan_each(d, trial, NULL, plans, NULL) == MORAINE_OK ? &fitting : &too_large) = *size;
    }
    *size = too_large;
    for (uint32_t card = 0; card < d->lineup->count; card++) {
        const uint32_t first = d->cuts[card], end = d->cuts[card + 1];
        moraine_error reason;
        if (plan_section(d, card, first, end, trial, d->ram_limit, plans, NULL) != MORAINE_OK &&
            plan_section(d, card, first, end, asked, d->ram_limit, plans, &reason) == status)
            mr_error_set(error, status, "%s", reason.message);
    }
}

/* Fixes in `options` the largest that every GPU would choose. */
static moraine_status agree_on_sizes(const dealer *d, moraine_options *options, moraine_plan *plans,
                                     moraine_error *error) {
    const uint32_t count = d->lineup->count;
    const moraine_status status = plan_each(d, *options, NULL, plans, error);
    if (status == MORAINE_ERROR_CONTEXT || status == MORAINE_ERROR_ARGUMENT)
        refuse_on_tightest(d, *options, status, plans, error);
    if (status != MORAINE_OK)
        return status;
    options->max_context = plans[0].max_context;
    for (uint32_t card = 1; card < count; card++)
        options->max_context = MR_MIN(options->max_context, plans[card].max_context);
    MR_TRY(plan_each(d, *options, NULL, plans, error));
    moraine_options shorter = *options;
    const bool chooses = !options->prefill;
    options->prefill = plans[0].prefill;
    for (uint32_t card = 1; card < count; card++)
        options->prefill = MR_MIN(options->prefill, plans[card].prefill);

    shorter.prefill = MR_MIN(options->prefill, SHORT_PREFILL);
    bool shortens = chooses && plan_each(d, shorter, NULL, plans, NULL) == MORAINE_OK;
    for (uint32_t card = 0; card < count; card++)
        shortens = shortens && plans[card].mode == MORAINE_MODE_VRAM;
    if (shortens)
        *options = shorter;
    return MORAINE_OK;
}

/* The rows of a pass that the GPUs take in pieces. A decode pass is never cut. */
static uint32_t pass_rows(const dealer *d, const moraine_options *options) {
    const uint64_t piece = options->prefill, pieces = (uint64_t)PIECES_A_CARD * d->lineup->count;
    if (piece <= MR_DECODE_ROWS)
        return options->prefill;
    return (uint32_t)MR_MIN(piece * MR_MAX(MR_MIN(pieces, LONGEST_PASS / piece), 1), options->max_context);
}

/* ---- The RAM ---- */

/* The cards' plans count the inputs of one piece. */
static uint64_t ram_of_pass(const dealer *d, const moraine_options *options) {
    return mr_inputs_measure(d->model, pass_rows(d, options)) - mr_inputs_measure(d->model, options->prefill);
}

static bool reads_files(const moraine_plan *plan, const moraine_options *options) {
    return options->mode == MORAINE_MODE_MAPPED ? plan->experts_on_disk > 0 : plan->mode >= MORAINE_MODE_DISK;
}

/* The least RAM, to a MiB, with which a GPU's plan holds, and perhaps keeps its experts off the disk. It does
 * hold with all the RAM, which is the answer if nothing less will do. */
static uint64_t least_ram(const dealer *d, uint32_t card, moraine_options options, bool off_disk) {
    uint64_t short_of = 0, enough = d->ram_limit;
    while (enough - short_of > MR_MIB) {
        const uint64_t middle = short_of + (enough - short_of) / 2;
        moraine_plan plan;
        const bool holds = plan_section(d, card, d->cuts[card], d->cuts[card + 1], options, middle, &plan,
                                        NULL) == MORAINE_OK &&
                           !(off_disk && reads_files(&plan, &options));
        *(holds ? &enough : &short_of) = middle;
    }
    return enough;
}

/* Every GPU gets what it cannot do without, then what keeps its experts off the disk, then all that it would
 * take if it were alone. Where the RAM ends, each has the same part of that step. */
static moraine_status share_ram(const dealer *d, const moraine_options *options, moraine_plan *plans,
                                moraine_error *error) {
    const uint32_t count = d->lineup->count;
    const uint64_t own = ram_of_pass(d, options), ram = d->ram_limit - MR_MIN(own, d->ram_limit);
    uint64_t least[MORAINE_MOST_GPUS], enough[MORAINE_MOST_GPUS], ample[MORAINE_MOST_GPUS];
    MR_TRY(plan_each(d, *options, NULL, plans, error));
    uint64_t all_ample = 0;
    for (uint32_t card = 0; card < count; card++)
        all_ample += ample[card] = mr_plan_ram_taken(&plans[card]) + plans[card].page_cache;
    if (all_ample <= ram)
        return MORAINE_OK;

    uint64_t all_least = 0, all_enough = 0;
    for (uint32_t card = 0; card < count; card++) {
        least[card] = least_ram(d, card, *options, false);
        enough[card] = MR_MIN(least_ram(d, card, *options, true), ample[card]);
        enough[card] = MR_MAX(enough[card], least[card]);
        ample[card] = MR_MAX(ample[card], enough[card]);
        all_least += least[card];
        all_enough += enough[card];
    }
    if (all_least > ram)
        return mr_fail(error, MORAINE_ERROR_MEMORY,
                       "on %" PRIu32
                       " GPUs the model needs at least %.2f GiB of RAM and may use %.2f GiB: %s",
                       count, (double)(all_least + own) / MR_GIB, (double)d->ram_limit / MR_GIB,
                       options->cache_ram             ? "lower --cache-ram"
                       : options->ram == d->ram_limit ? "raise --ram"
                                                      : "close other programs");
    const bool suffices = all_enough <= ram;
    const uint64_t *low = suffices ? enough : least, *high = suffices ? ample : enough;
    uint64_t left = ram - (suffices ? all_enough : all_least), step = 0, shares[MORAINE_MOST_GPUS];
    for (uint32_t card = 0; card < count; card++)
        step += high[card] - low[card];
    const double part = (double)left / (double)MR_MAX(step, 1);
    for (uint32_t card = 0; card < count; card++) {
        const uint64_t more = MR_MIN((uint64_t)(part * (double)(high[card] - low[card])), left);
        shares[card] = low[card] + more;
        left -= more;
    }
    return plan_each(d, *options, shares, plans, error);
}

/* ---- The whole ---- */

static void add_card(moraine_plan *sum, const moraine_plan *card) {
#define ADD(field) sum->field += card->field
    ADD(vram_limit), ADD(vram_driver), ADD(vram_dense), ADD(vram_work), ADD(vram_pool);
    ADD(vram_bytes), ADD(vram_spare);
    ADD(sequence_base), ADD(sequence_per_token), ADD(sequence_room), ADD(prompt_loan);
    ADD(ram_experts), ADD(ram_work), ADD(ram_cache), ADD(ram_sequences), ADD(ram_per_token);
    ADD(ram_bytes), ADD(ram_pinned);
    ADD(disk_experts), ADD(disk_table), ADD(page_cache);
    ADD(experts), ADD(experts_in_vram), ADD(experts_in_ram), ADD(experts_on_disk), ADD(layers);
#undef ADD
    sum->kv_resident = MR_MAX(sum->kv_resident, card->kv_resident);
    sum->mode = MR_MAX(sum->mode, card->mode);
    sum->integrated &= card->integrated;
    sum->unified &= card->unified;
}

static moraine_plan add_up(const dealer *d, const moraine_options *options, mr_stage_plans *cards) {
    moraine_plan sum = cards->plans[0];
    sum.ram_work += ram_of_pass(d, options);
    sum.ram_bytes += ram_of_pass(d, options);
    uint64_t taken = ram_of_pass(d, options);
    size_t named = 0;
    for (uint32_t place = 0; place < d->lineup->count; place++) {
        const moraine_plan *card = cards->list[place] = &cards->plans[place];
        taken += mr_plan_ram_taken(card);
        named += (size_t)snprintf(cards->names + named, sizeof cards->names - named, "%s%s",
                                  place ? " + " : "", card->device);
        if (place > 0)
            add_card(&sum, card);
        if (place > 0 && mr_first_stage(d->lineup, place) == place)
            sum.vram_total += card->vram_total;
    }
    sum.device = cards->names;
    sum.prefill = pass_rows(d, options);
    sum.ram_limit = d->ram_limit;
    sum.page_cache = MR_MIN(sum.page_cache, d->ram_usable - taken);
    sum.card_count = d->lineup->count;
    sum.cards = cards->list;
    return sum;
}

static moraine_status plan_sized(const dealer *d, const moraine_options *options, mr_stage_plans *cards,
                                 moraine_plan *plan, moraine_error *error) {
    MR_TRY(share_ram(d, options, cards->plans, error));
    *plan = add_up(d, options, cards);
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
static moraine_status plan_all(dealer *d, const moraine_options *asked, route *routes, mr_stage_plans *cards,
                               moraine_plan *plan, moraine_error *error) {
    deal_layers(d, asked, routes);
    moraine_options options = *asked;
    MR_TRY(agree_on_sizes(d, &options, cards->plans, error));
    moraine_status status;
    while ((status = plan_sized(d, &options, cards, plan, error)) != MORAINE_OK)
        if (!lower(&options, asked, USUAL_CONTEXT, LEAST_PREFILL) &&
            !lower(&options, asked, LEAST_CONTEXT, LEAST_PREFILL))
            return status;
    for (moraine_options thrifty = options; status == MORAINE_OK && reads_files(plan, asked);) {
        if (!lower(&thrifty, asked, USUAL_CONTEXT, SHORT_PREFILL))
            break;
        status = plan_sized(d, &thrifty, cards, plan, NULL);
    }
    return status == MORAINE_OK && !reads_files(plan, asked) ? MORAINE_OK
                                                             : plan_sized(d, &options, cards, plan, error);
}

moraine_status mr_plan_stages(const mr_model *model, mr_hardware host, const mr_gpu_list *lineup,
                              const moraine_options *options, mr_stage_plans *cards, moraine_plan *plan,
                              moraine_error *error) {
    const uint32_t layers = model->weights.dims.layers;
    if (lineup->count <= 1 || options->max_context > model->weights.dims.context) {
        host.gpu = lineup->count ? &lineup->gpus[0] : NULL;
        const moraine_status status = mr_plan_make(model, &host, options, plan, error);
        plan->device_index = lineup->indices[0];
        return status;
    }
    *plan = (moraine_plan){0};
    if (lineup->count > layers)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "%" PRIu32 " GPUs cannot share %" PRIu32 " layers: name fewer in --devices",
                       lineup->count, layers);

    dealer d = {
        .model = model, .host = host, .lineup = lineup, .ram_limit = UINT64_MAX, .ram_usable = UINT64_MAX};
    for (uint32_t card = 0; card < lineup->count; card++) {
        host.gpu = &lineup->gpus[card];
        const uint64_t limit = mr_plan_ram_limit(&host, options);
        const uint64_t usual = mr_plan_ram_limit(&host, &(moraine_options){0});
        d.ram_limit = MR_MIN(d.ram_limit, MR_MAX(limit, 1));
        d.ram_usable = MR_MIN(d.ram_usable, MR_MAX(limit, usual));
    }
    d.layers = calloc(layers + 1, sizeof *d.layers);
    route *routes = calloc((size_t)lineup->count * (layers + 1), sizeof *routes);
    const moraine_status status = d.layers && routes ? plan_all(&d, options, routes, cards, plan, error)
                                                     : mr_fail_memory(error, "the plan");
    free(d.layers);
    free(routes);
    return status;
}
