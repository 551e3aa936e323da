/* Prints the memory plan: settings, experts by tier, then VRAM, RAM and disk by use. */
#include "cli/commands/plan_text.h"

#include "base/numbers.h"
#include "cli/io/console.h"

enum { BAR = 40 };

static const struct {
    const char *name, *meaning;
} MODES[] = {
    [MORAINE_MODE_VRAM] = {"vram", "VRAM holds all the weights that every token may need"},
    [MORAINE_MODE_RAM] = {"ram", "RAM holds all experts, and decode never reads experts from disk"},
    [MORAINE_MODE_RESIDENT] =
        {"resident", "RAM holds the experts that VRAM lacks, and decode never reads experts from disk"},
    [MORAINE_MODE_DISK] = {"disk",
                           "the most used experts stay in memory, and the disk holds those that do not fit"},
    [MORAINE_MODE_MAPPED] = {"mapped", "experts are memory-mapped, and the page cache holds what it can"},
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
               ? "memory holds all experts, until a long KV cache or a prefill evicts some to the disk"
               : MODES[plan->mode].meaning);
    if (!plan->experts)
        return;
    const mr_tier_counts counts = mr_count_tiers(plan);
    printf("\nExperts%s\n", plan->device && !plan->integrated && plan->mode != MORAINE_MODE_VRAM
                                ? ", before the KV cache and prefill evict any from VRAM"
                                : "");
    if (plan->device && !plan->unified)
        print_bar("VRAM", counts.vram, plan->experts);
    print_bar("RAM", counts.ram, plan->experts);
    print_bar("Disk", counts.disk, plan->experts);
}

static void print_sequences(const moraine_plan *plan, const char *suffix) {
    const uint32_t resident_tokens =
        plan->kv_resident ? MR_MIN(plan->kv_resident, plan->max_context) : plan->max_context;
    printf("%12s  KV cache and state of running sequences, at most%s; a full context takes %s\n",
           mr_format_size(plan->sequence_room).text, suffix,
           mr_format_size(plan->sequence_base + plan->sequence_per_token * resident_tokens).text);
}

static void print_vram(const moraine_plan *gpu, bool is_one_of_several) {
    printf("\n%s", gpu->unified ? "RAM for the GPU" : "VRAM");
    if (is_one_of_several)
        printf(" (GPU %u, layers %u to %u)", gpu->device_index, gpu->first_layer,
               gpu->first_layer + gpu->layers - 1);
    printf(": %s", mr_format_size(gpu->vram_bytes).text);
    if (!gpu->unified)
        printf(" of at most %s", mr_format_size(gpu->vram_limit).text);
    putchar('\n');
    const bool shares_pool = !gpu->integrated && gpu->experts_in_vram && gpu->mode != MORAINE_MODE_VRAM;
    print_part(gpu->vram_driver, "driver, kernels and margin");
    print_part(gpu->vram_dense, "dense weights");
    print_part(gpu->vram_work, "buffers and tables");
    print_part(gpu->vram_spare, "expert cache");
    print_part(gpu->prompt_loan,
               shares_pool ? "prefill workspace (expert cache while unused)" : "prefill workspace");
    print_sequences(gpu, shares_pool ? " (expert cache while unused)" : "");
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
    print_part(plan->ram_sequences, "KV cache of running sequences, at most");
    if (!plan->device)
        print_sequences(plan, "");
    print_part(plan->ram_cache, "prefix cache, at most");
    print_part(plan->ram_work - plan->ram_vision, "buffers and tables");
    print_part(plan->ram_vision, "vision encoder workspace");
}

static void print_speculation(const moraine_model_info *model, const moraine_plan *plan) {
    if (plan->spec == 1)
        print_named("Drafts", "none: speculative decoding is off");
    else if (!model->draft_path)
        print_named("Drafts", "speculative decoding by prompt lookup only, without an MTP layer (--mtp)");
    else
        print_named("Drafts   speculative decoding by prompt lookup and MTP: ", model->draft_path);
    putchar('\n');
}

moraine_status mr_plan_print(const moraine_model_info *model, const moraine_plan *plan,
                             moraine_error *error) {
    print_named("Model", model->name);
    printf(", %s: %u layers", mr_format_size(model->file_bytes).text, model->layers);
    if (model->experts_per_layer)
        printf(" of %u experts, %u used by a token", model->experts_per_layer, model->experts_used);
    print_named("\nGPU      ", plan->device ? plan->device : "none");
    printf("\nCPU      %s, %u thread%s\n", plan->cpu_kernels, plan->threads, plan->threads == 1 ? "" : "s");
    printf("Context  %u tokens with an %s KV cache, prefill chunks of up to %u\n", plan->max_context,
           mr_kv_name(plan->kv), plan->prefill);
    print_speculation(model, plan);
    print_named("Images",
                model->vision_path ? model->vision_path : "none, without a vision encoder (--mmproj)");
    if (model->vision_path)
        printf(", on the %s, up to %u tokens each", plan->vision_on_gpu ? "GPU" : "CPU",
               model->picture_tokens);
    printf("\nBatch    up to %u requests at once\n", plan->batch);
    print_tiers(plan);
    if (plan->device && !plan->card_count)
        print_vram(plan, false);
    for (uint32_t i = 0; i < plan->card_count; i++)
        print_vram(plan->cards[i], true);
    print_ram(plan);
    if (plan->page_cache || plan->disk_experts || plan->disk_table)
        printf("\nRead from the files on demand\n");
    print_part(plan->page_cache, "weights that fit in the page cache");
    print_part(plan->disk_experts, "experts that stay on the disk");
    print_part(plan->disk_table, "n-gram table");
    return mr_console_flush(error);
}
