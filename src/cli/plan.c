/* moraine plan: what goes where, without loading. */
#include "base/numbers.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/report.h"
#include "cli/session.h"

static const char *const KV_NAMES[] = {[MORAINE_KV_F16] = "f16", [MORAINE_KV_INT8] = "int8"};

static void print_named(const char *label, const char *name) {
    printf("%-9s", label);
    mr_console_write(stdout, mr_text_of(name));
}

static void print_part(uint64_t bytes, const char *what) {
    if (bytes)
        printf("%12s  %s\n", mr_format_size(bytes).text, what);
}

static void print_experts(uint64_t bytes, uint32_t experts, const char *remark) {
    if (bytes)
        printf("%12s  %u experts%s\n", mr_format_size(bytes).text, experts, remark);
}

static moraine_status print_text(const moraine_model_info *model, const moraine_plan *plan,
                                 moraine_error *error) {
    print_named("Model", model->name);
    printf(", %s: %u layers of %u experts, %u used by a token\n", mr_format_size(model->file_bytes).text,
           model->layers, model->experts_per_layer, model->experts_used);
    print_named("GPU", plan->device ? plan->device : "none");
    printf("\nCPU      %s, %u thread%s\n", plan->cpu_kernels, plan->threads, plan->threads == 1 ? "" : "s");
    printf("Context  %u tokens with %s K/V, read in passes of up to %u\n", plan->max_context,
           KV_NAMES[plan->kv], plan->prefill);
    print_named("Drafts", plan->spec == 1     ? "none"
                          : model->draft_path ? model->draft_path
                                              : "from the context only");
    printf("\nAnswers  up to %u together\n", plan->batch);
    if (plan->device) {
        printf("\nVRAM, at most %s\n", mr_format_size(plan->vram_limit).text);
        print_part(plan->vram_driver, "driver, kernels and margin");
        print_part(plan->vram_dense, "dense weights");
        print_part(plan->vram_work, "buffers and tables");
        print_experts(plan->vram_pool, plan->experts_in_vram, ", in a pool that also lends what follows");
    }
    printf("\n%s\n", plan->device ? "Borrowed from that pool" : "Taken as needed");
    uint32_t held = plan->kv_resident ? MR_MIN(plan->kv_resident, plan->max_context) : plan->max_context;
    print_part(plan->sequence_base + plan->sequence_per_token * held,
               "a conversation that fills the context");
    print_part(plan->sequence_room, "all running conversations, at most");
    print_part(plan->prompt_loan, "buffers while a prompt is read");
    printf("\nRAM, at most %s\n", mr_format_size(plan->ram_limit).text);
    print_experts(plan->ram_experts, plan->experts_in_ram, "");
    print_part(plan->ram_sequences, "K/V of running conversations, at most");
    print_part(plan->ram_cache, "remembered conversations, at most");
    print_part(plan->ram_work, "buffers and tables");
    printf("\nRead from the files on demand\n");
    print_experts(plan->disk_experts, plan->experts_on_disk, "");
    print_part(plan->disk_table, "n-gram table");
    return mr_console_flush(error);
}

static moraine_status print_json(const moraine_model_info *model, const moraine_plan *plan,
                                 moraine_error *error) {
    mr_report report = {0};
#define FIELD(owner, name) mr_report_whole(&report, #name, (owner)->name)
    mr_report_open(&report, NULL, "{");
    mr_report_open(&report, "model", "{");
    mr_report_text(&report, "name", mr_text_of(model->name));
    FIELD(model, file_bytes);
    FIELD(model, layers);
    FIELD(model, experts_per_layer);
    FIELD(model, experts_used);
    FIELD(model, vocabulary);
    FIELD(model, context_length);
    mr_report_text(&report, "draft_path", mr_text_of(model->draft_path));
    mr_report_close(&report, "}");
    mr_report_text(&report, "device", mr_text_of(plan->device));
    mr_report_text(&report, "driver", mr_text_of(plan->driver));
    FIELD(plan, vram_total);
    mr_report_text(&report, "cpu_kernels", mr_text_of(plan->cpu_kernels));
    FIELD(plan, threads);
    FIELD(plan, max_context);
    FIELD(plan, prefill);
    FIELD(plan, vram_limit);
    FIELD(plan, vram_driver);
    FIELD(plan, vram_dense);
    FIELD(plan, vram_work);
    FIELD(plan, vram_pool);
    FIELD(plan, sequence_base);
    FIELD(plan, sequence_per_token);
    FIELD(plan, prompt_loan);
    FIELD(plan, ram_limit);
    FIELD(plan, ram_experts);
    FIELD(plan, ram_work);
    FIELD(plan, disk_experts);
    FIELD(plan, disk_table);
    FIELD(plan, experts);
    FIELD(plan, experts_in_vram);
    FIELD(plan, experts_in_ram);
    FIELD(plan, experts_on_disk);
    FIELD(plan, batch);
    FIELD(plan, spec);
    mr_report_text(&report, "kv", mr_text_of(KV_NAMES[plan->kv]));
    FIELD(plan, kv_resident);
    FIELD(plan, sequence_room);
    FIELD(plan, ram_sequences);
    FIELD(plan, ram_per_token);
    FIELD(plan, ram_cache);
    mr_report_close(&report, "}");
#undef FIELD
    return mr_report_print(&report, error);
}

static moraine_status run(const moraine_model *model, const mr_settings *settings, moraine_error *error) {
    moraine_options options = mr_session_options(settings);
    moraine_plan *plan = NULL;
    MR_TRY(moraine_plan_make(model, &options, &plan, error));
    moraine_status status =
        (settings->json ? print_json : print_text)(moraine_model_describe(model), plan, error);
    moraine_plan_free(plan);
    return status;
}

const mr_command mr_plan_command = {
    .name = "plan",
    .id = MR_COMMAND_PLAN,
    .synopsis = "[OPTIONS]",
    .summary = "show what would go to VRAM, RAM and disk",
    .details = "Shows what would go to VRAM, RAM and disk, without loading.",
    .run = run,
};
