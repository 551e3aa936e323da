/* moraine plan: prints the memory plan without loading the model. */
#include "cli/commands/assume.h"
#include "cli/commands/handler.h"
#include "cli/commands/plan_text.h"
#include "cli/io/console.h"
#include "cli/session/preview.h"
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

static moraine_status print(const moraine_model *model, const moraine_model_info *info,
                            const mr_settings *settings, moraine_error *error) {
    moraine_plan *plan = NULL;
    moraine_status status = mr_assume_plan(model, settings, false, &plan, error);
    if (status == MORAINE_OK)
        status = settings->json ? print_json(info, plan, NULL, error) : mr_plan_print(info, plan, error);
    else if (plan && settings->json)
        print_json(info, plan, error->message, NULL);
    moraine_plan_free(plan);
    return status;
}

/* Where a stand-in's file will be once it is downloaded. */
static const char *real_path(const mr_models *models, const mr_preview *preview, const char *path,
                             mr_path *real) {
    if (!path || !mr_text_starts(mr_text_of(path), mr_text_of(preview->stand_ins.folder.text)))
        return path;
    const bool is_model = !strcmp(path, preview->stand_ins.model.text);
    *real =
        mr_models_dir_path(&models->dir, &preview->release, is_model ? preview->release.files[0].path : path);
    return real->text;
}

static moraine_status print_absent(const mr_models *models, mr_preview *preview, const mr_settings *settings,
                                   moraine_error *error) {
    const mr_release *release;
    MR_TRY(mr_models_find(models, settings, &release, NULL) == MORAINE_OK
               ? mr_preview_release(preview, release, settings, error)
               : mr_preview_repository(preview, settings, error));
    moraine_model *model;
    MR_TRY(mr_preview_open_model(preview, settings, MR_COMMAND_PLAN, &model, error));
    moraine_model_info info = *moraine_model_describe(model);
    mr_path paths[4];
    info.name = real_path(models, preview, info.name, &paths[0]);
    info.path = real_path(models, preview, info.path, &paths[1]);
    info.draft_path = real_path(models, preview, info.draft_path, &paths[2]);
    info.vision_path = real_path(models, preview, info.vision_path, &paths[3]);
    const moraine_status status = print(model, &info, settings, error);
    moraine_model_close(model);
    return status;
}

static moraine_status run(const moraine_model *model, const mr_settings *settings, moraine_error *error) {
    if (model)
        return print(model, moraine_model_describe(model), settings, error);
    mr_models models;
    mr_preview preview = {0};
    moraine_status status = mr_models_open(&models, settings, error);
    if (status == MORAINE_OK)
        status = print_absent(&models, &preview, settings, error);
    mr_preview_close(&preview);
    mr_models_close(&models);
    return status;
}

static bool needs_model(const mr_settings *settings) {
    return !mr_models_names_absent(settings);
}

const mr_handler mr_plan_handler = {.check = mr_assume_check, .needs_model = needs_model, .run = run};
