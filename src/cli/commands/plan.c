/* moraine plan: prints the memory plan without loading the model. */
#include "cli/commands/assume.h"
#include "cli/commands/handler.h"
#include "cli/commands/plan_text.h"
#include "cli/io/console.h"
#include "json/json.h"

#define FIELD(owner, name) MR_PUT(report, ", '" #name "': ?", (owner)->name)

static void report_model(mr_buffer *report, const moraine_model_info *model) {
    MR_PUT(report, ", 'model': {'name': ?, 'architecture': ?", model->name, model->architecture);
    FIELD(model, file_bytes);
    FIELD(model, layers);
    FIELD(model, experts_per_layer);
    FIELD(model, experts_used);
    FIELD(model, vocabulary);
    FIELD(model, context_length);
    MR_PUT(report, ", 'draft_path': ?, 'vision_path': ?", model->draft_path, model->vision_path);
    FIELD(model, picture_tokens);
    mr_put(report, "}");
}

/* The fields that the whole plan and each GPU of a multi-GPU plan have in common. */
static void report_memory(mr_buffer *report, const moraine_plan *plan) {
    MR_PUT(report, ", 'mode': ?", mr_mode_name(plan->mode));
    FIELD(plan, vram_bytes);
    FIELD(plan, ram_bytes);
    const mr_tier_counts counts = mr_count_tiers(plan);
    MR_PUT(report, ", 'experts': {'total': ?", plan->experts);
    FIELD(&counts, vram);
    FIELD(&counts, ram);
    FIELD(&counts, disk);
    MR_PUT(report, "}, 'device': ?, 'driver': ?, 'unified': ?", plan->device, plan->driver, plan->unified);
    FIELD(plan, vram_total);
    FIELD(plan, vram_limit);
    FIELD(plan, vram_driver);
    FIELD(plan, vram_dense);
    FIELD(plan, vram_work);
    FIELD(plan, vram_pool);
    FIELD(plan, vram_spare);
    FIELD(plan, sequence_base);
    FIELD(plan, sequence_per_token);
    FIELD(plan, sequence_room);
    FIELD(plan, prompt_loan);
    FIELD(plan, vision_loan);
    FIELD(plan, ram_vision);
    FIELD(plan, ram_dense);
    FIELD(plan, ram_limit);
    FIELD(plan, ram_experts);
    FIELD(plan, ram_pinned);
    FIELD(plan, ram_work);
    FIELD(plan, ram_sequences);
    FIELD(plan, ram_per_token);
    FIELD(plan, ram_cache);
    FIELD(plan, page_cache);
    FIELD(plan, disk_experts);
    FIELD(plan, disk_table);
}

/* `refusal` is NULL if the plan fits. */
static moraine_status print_json(const moraine_model_info *model, const moraine_plan *plan,
                                 const char *refusal, moraine_error *error) {
    mr_buffer *report = &(mr_buffer){0};
    MR_PUT(report, "{'fits': ?, 'refusal': ?", (bool)!refusal, refusal);
    report_memory(report, plan);
    report_model(report, model);
    MR_PUT(report, ", 'cpu_kernels': ?", plan->cpu_kernels);
    FIELD(plan, threads);
    FIELD(plan, max_context);
    FIELD(plan, prefill);
    FIELD(plan, batch);
    FIELD(plan, spec);
    MR_PUT(report, ", 'kv': ?", mr_kv_name(plan->kv));
    FIELD(plan, kv_resident);
    mr_put(report, ", 'cards': [");
    for (uint32_t i = 0; i < plan->card_count; i++) {
        mr_put(report, ", {");
        FIELD(plan->cards[i], device_index);
        FIELD(plan->cards[i], first_layer);
        FIELD(plan->cards[i], layers);
        report_memory(report, plan->cards[i]);
        mr_put(report, "}");
    }
    mr_put(report, "]}");
    return mr_console_print_json(report, error);
}

static moraine_status run(const moraine_model *model, const mr_settings *settings, moraine_error *error) {
    const moraine_model_info *info = moraine_model_describe(model);
    moraine_plan *plan = NULL;
    moraine_status status = mr_assume_plan(model, settings, &plan, error);
    if (status == MORAINE_OK)
        status = settings->json ? print_json(info, plan, NULL, error) : mr_plan_print(info, plan, error);
    else if (plan && settings->json)
        print_json(info, plan, error->message, NULL);
    moraine_plan_free(plan);
    return status;
}

const mr_handler mr_plan_handler = {.check = mr_assume_check, .run = run};
