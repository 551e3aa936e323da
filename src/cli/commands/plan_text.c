#include "cli/commands/plan_text.h"

#include "base/numbers.h"
#include "cli/io/console.h"

enum { BAR = 40 };

static const struct {
    const char *name, *meaning;
} MODES[] = {
    [MORAINE_MODE_VRAM] = {"vram", "VRAM holds all the weights that every token may need"},
    [MORAINE_MODE_RAM] = {"ram", "RAM holds all experts, and no answer waits for the disk"},
    [MORAINE_MODE_RESIDENT] = {"resident",
                               "RAM holds the experts that VRAM lacks, and no answer waits for the disk"},
    [MORAINE_MODE_DISK] = {"disk",
                           "the busiest experts stay in memory, and the disk holds those that do not fit"},
    [MORAINE_MODE_MAPPED] = {"mapped",
                             "experts are read from the files, of which the system caches what it can"},
};

const char *mr_mode_name(moraine_mode mode) {
    return MODES[mode].name;
}

const char *mr_kv_name(moraine_kv kv) {
    return kv == MORAINE_KV_INT8 ? "int8" : "f16";
}

mr_tier_counts mr_count_tiers(const moraine_plan *plan) {
    return (mr_tier_counts){plan->experts_in_vram,
                            plan->experts - plan->experts_in_vram - plan->experts_on_disk,
                            plan->experts_on_disk};
}

static void print_named(const char *label, const char *name) {
    printf("%-9s", label);
    mr_console_write(stdout, mr_text_of(name));
}

static void print_part(uint64_t bytes, const char *what) {
    if (bytes)
        printf("%12s  %s\n", mr_format_size(bytes).text, what);
}

static void print_bar(const char *tier, uint32_t count, uint32_t total) {
    char bar[BAR + 1] = "";
    memset(bar, '.', BAR);
    memset(bar, '#', mr_divide_up((uint64_t)count * BAR, total));
    printf("  %-5s  %s %6u  %3.0f%%\n", tier, bar, count, 100.0 * count / total);
}

static void print_tiers(const moraine_plan *plan) {
    printf("Mode     %s: %s\n", MODES[plan->mode].name,
           plan->mode == MORAINE_MODE_DISK && !plan->experts_on_disk
               ? "memory holds all experts, until long conversations or prompts push some to the disk"
               : MODES[plan->mode].meaning);
    if (!plan->experts)
        return;
    const mr_tier_counts counts = mr_count_tiers(plan);
    printf("\nExperts%s\n", plan->device && !plan->integrated && plan->mode != MORAINE_MODE_VRAM
                                ? ", while no conversation borrows VRAM from them"
                                : "");
    if (plan->device && !plan->unified)
        print_bar("VRAM", counts.vram, plan->experts);
    print_bar("RAM", counts.ram, plan->experts);
    print_bar("Disk", counts.disk, plan->experts);
}

static void print_sequences(const moraine_plan *plan, const char *remark) {
    const uint32_t held =
        plan->kv_resident ? MR_MIN(plan->kv_resident, plan->max_context) : plan->max_context;
    printf("%12s  running conversations, at most%s; one that fills the context takes %s\n",
           mr_format_size(plan->sequence_room).text, remark,
           mr_format_size(plan->sequence_base + plan->sequence_per_token * held).text);
}

static void print_vram(const moraine_plan *card, bool is_one_of_several) {
    printf("\n%s", card->unified ? "RAM for the GPU" : "VRAM");
    if (is_one_of_several)
        printf(" (GPU %u, layers %u to %u)", card->device_index, card->first_layer,
               card->first_layer + card->layers - 1);
    printf(": %s", mr_format_size(card->vram_bytes).text);
    if (!card->unified)
        printf(" of at most %s", mr_format_size(card->vram_limit).text);
    putchar('\n');
    const bool lends = !card->integrated && card->experts_in_vram && card->mode != MORAINE_MODE_VRAM;
    print_part(card->vram_driver, "driver, kernels and margin");
    print_part(card->vram_dense, "dense weights");
    print_part(card->vram_work, "buffers and tables");
    print_part(card->vram_spare, "experts");
    print_part(card->prompt_loan,
               lends ? "buffers for prompts, and experts in between" : "buffers for prompts");
    print_sequences(card, lends ? ", and experts until then" : "");
}

static void print_ram(const moraine_plan *plan) {
    uint64_t for_gpus = plan->unified && !plan->card_count ? plan->vram_bytes : 0;
    for (uint32_t i = 0; i < plan->card_count; i++)
        for_gpus += plan->cards[i]->unified ? plan->cards[i]->vram_bytes : 0;
    printf("\nRAM: %s of at most %s\n", mr_format_size(plan->ram_bytes + for_gpus).text,
           mr_format_size(plan->ram_limit).text);
    print_part(for_gpus, "for the GPU, as above");
    print_part(plan->ram_dense, "dense weights");
    print_part(plan->ram_pinned, plan->integrated ? "experts, which the GPU computes in place" : "experts");
    print_part(plan->ram_experts - plan->ram_pinned, "experts beyond what the GPU may use (ttm.pages_limit)");
    print_part(plan->ram_sequences, "K/V of running conversations, at most");
    if (!plan->device)
        print_sequences(plan, "");
    print_part(plan->ram_cache, "remembered conversations, at most");
    print_part(plan->ram_work - plan->ram_vision, "buffers and tables");
    print_part(plan->ram_vision, "buffers for pictures");
}

moraine_status mr_plan_print(const moraine_model_info *model, const moraine_plan *plan,
                             moraine_error *error) {
    print_named("Model", model->name);
    printf(", %s: %u layers", mr_format_size(model->file_bytes).text, model->layers);
    if (model->experts_per_layer)
        printf(" of %u experts, %u used by a token", model->experts_per_layer, model->experts_used);
    print_named("\nGPU      ", plan->device ? plan->device : "none");
    printf("\nCPU      %s, %u thread%s\n", plan->cpu_kernels, plan->threads, plan->threads == 1 ? "" : "s");
    printf("Context  %u tokens with %s K/V, read in passes of up to %u\n", plan->max_context,
           mr_kv_name(plan->kv), plan->prefill);
    print_named("Drafts", plan->spec == 1     ? "none"
                          : model->draft_path ? model->draft_path
                                              : "from the context only, without a draft layer (--mtp)");
    putchar('\n');
    print_named("Pictures",
                model->vision_path ? model->vision_path : "none, without a vision encoder (--mmproj)");
    if (model->vision_path)
        printf(", on the %s, up to %u tokens each", plan->vision_on_gpu ? "GPU" : "CPU",
               model->picture_tokens);
    printf("\nAnswers  up to %u together\n", plan->batch);
    print_tiers(plan);
    if (plan->device && !plan->card_count)
        print_vram(plan, false);
    for (uint32_t i = 0; i < plan->card_count; i++)
        print_vram(plan->cards[i], true);
    print_ram(plan);
    if (plan->page_cache || plan->disk_experts || plan->disk_table)
        printf("\nRead from the files on demand\n");
    print_part(plan->page_cache, "weights that the system has room to cache in RAM");
    print_part(plan->disk_experts, "experts that stay on the disk");
    print_part(plan->disk_table, "n-gram table");
    return mr_console_flush(error);
}
