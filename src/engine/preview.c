/* The plan for this machine, without loading anything or creating a GPU context. */
#include "engine/devices.h"
#include "engine/handles.h"

#include <stdlib.h>

typedef struct preview {
    moraine_plan plan; /* first, so that freeing it frees the whole */
    mr_lineup lineup;  /* the plan points into these two */
    mr_card_plans cards;
    const mr_model *model;
} preview;

static moraine_status plan_on(void *context, const moraine_options *options, mr_hardware host,
                              const mr_lineup *lineup, moraine_error *error) {
    preview *p = context;
    p->lineup = *lineup;
    for (uint32_t place = 0; place < lineup->count; place++)
        MR_TRY(mr_device_probe(lineup->indices[place], &p->lineup.gpus[place], error));
    MR_TRY(mr_plan_cards(p->model, host, &p->lineup, options, &p->cards, &p->plan, error));
    mr_plan_warn(p->model, &p->plan, options);
    return MORAINE_OK;
}

moraine_status moraine_plan_make(const moraine_model *model, const moraine_options *options,
                                 moraine_plan **plan, moraine_error *error) {
    *plan = NULL;
    preview *p = calloc(1, sizeof *p);
    if (!p)
        return mr_fail_memory(error, "the plan");
    p->model = model->files;
    moraine_status status = mr_devices_try(p->model, options, plan_on, p, error);
    if (status == MORAINE_OK)
        *plan = &p->plan;
    else
        free(p);
    return status;
}

void moraine_plan_free(moraine_plan *plan) {
    free(plan);
}
