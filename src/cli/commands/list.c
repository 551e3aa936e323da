/* moraine list: the catalog of releases, and how each fits this PC. */
#include "base/numbers.h"
#include "base/os.h"
#include "base/os_disk.h"
#include "cli/commands/assume.h"
#include "cli/commands/handler.h"
#include "cli/commands/plan_text.h"
#include "cli/io/console.h"
#include "cli/io/signals.h"
#include "cli/session/models.h"
#include "hub/fit.h"
#include "hub/tables.h"
#include "json/json.h"

#include <math.h>
#include <stdlib.h>

#define RAM_MARGIN (512 * MR_MIB) /* a download should still fit with one more browser window open */

/* Bytes that Moraine may use. */
typedef struct capacity {
    uint64_t vram; /* beyond the driver's share; 0 without a GPU */
    uint64_t ram, disk;
    bool unified; /* the VRAM is part of the RAM */
} capacity;

typedef struct listing {
    const mr_models *models;
    const char *device;
    capacity capacity;
    mr_fit *fits;
    const mr_release *recommended;
} listing;

/* ---- Planning ---- */

static void plan_fit(const moraine_model *model, const mr_settings *settings, mr_fit *fit) {
    moraine_plan *plan;
    const moraine_status status = mr_assume_plan(model, settings, true, &plan, &(moraine_error){0});
    fit->tier = plan ? MR_FIT_NONE : MR_FIT_UNKNOWN;
    if (plan && status == MORAINE_OK) {
        const mr_tier_counts counts = mr_count_tiers(plan);
        const double experts = MR_MAX(plan->experts, 1);
        fit->tier = counts.disk || plan->mode == MORAINE_MODE_DISK  ? MR_FIT_SSD
                    : plan->device && !plan->unified && !counts.ram ? MR_FIT_VRAM
                                                                    : MR_FIT_RAM;
        fit->on_gpu = plan->device;
        fit->integrated = plan->unified;
        fit->context = plan->max_context;
        fit->in_vram = plan->unified ? 0 : plan->experts ? counts.vram / experts : fit->on_gpu;
        fit->on_ssd = counts.disk / experts;
    }
    moraine_plan_free(plan);
}

/* Plans as `serve` would. Empty paths are looked for nearby. */
static void plan_release(const listing *s, const mr_release *release, const mr_stand_ins *files,
                         const mr_settings *settings, mr_fit *fit) {
    moraine_model *model;
    if (moraine_model_open(files->model.text, &model, &(moraine_error){0}) != MORAINE_OK)
        return;
    const moraine_vision vision = {.size = sizeof vision,
                                   .path = files->vision.text[0] ? files->vision.text : NULL};
    moraine_model_add_draft(model, files->mtp.text[0] ? files->mtp.text : NULL, &(moraine_error){0});
    moraine_model_add_vision(model, &vision, &(moraine_error){0});
    if (s->device || s->capacity.ram >= release->dense_bytes)
        plan_fit(model, settings, fit);
    else
        fit->tier = MR_FIT_NONE; /* it would start, but every token would read gigabytes from the disk */
    if (release->recommend != MR_RECOMMEND_NEVER && fit->tier < MR_FIT_NONE) {
        mr_settings tighter = *settings;
        tighter.ram = (mr_optional_int){true, MR_MAX(s->capacity.ram, 2 * RAM_MARGIN) - RAM_MARGIN};
        mr_fit then = {.on_ssd = 1};
        plan_fit(model, &tighter, &then);
        fit->ram_short = (uint64_t)(then.on_ssd * (double)release->expert_bytes) + (then.tier == MR_FIT_SSD);
    }
    moraine_model_close(model);
}

static moraine_status find_fit(const listing *s, const mr_release *release, const mr_settings *settings,
                               mr_fit *fit, moraine_error *error) {
    const mr_models_dir *dir = &s->models->dir;
    const uint64_t missing = mr_models_dir_missing_bytes(dir, release);
    *fit = (mr_fit){.tier = MR_FIT_UNKNOWN, .disk_short = missing - MR_MIN(missing, s->capacity.disk)};
    mr_stand_ins files = {0};
    moraine_status status = MORAINE_OK;
    if (mr_models_dir_has(dir, release))
        files.model = mr_models_dir_path(dir, release, release->files[0].path);
    else if (release->expert_bytes)
        status = mr_tables_write(release, &files, &(bool){false}, error);
    if (status == MORAINE_OK && files.model.text[0])
        plan_release(s, release, &files, settings, fit);
    mr_stand_ins_remove(&files);
    return mr_interrupted() ? mr_fail(error, MORAINE_CANCELLED, "interrupted") : status;
}

/* ---- Printing ---- */

static const char *state_of(const listing *s, const mr_release *release) {
    const mr_models_dir *dir = &s->models->dir;
    mr_path folder = mr_models_dir_path(dir, release, "");
    return mr_models_dir_has(dir, release) ? "downloaded"
           : mr_is_folder(folder.text)     ? "incomplete"
                                           : "absent";
}

static void print_fit(mr_fit fit) {
    char text[64] = "";
    if (fit.disk_short)
        snprintf(text, sizeof text, "disk %.0f GiB short", (double)mr_divide_up(fit.disk_short, MR_GIB));
    else if (fit.tier == MR_FIT_NONE)
        snprintf(text, sizeof text, "too little RAM");
    else if (fit.tier == MR_FIT_SSD && fit.on_ssd == 0)
        snprintf(text, sizeof text, "SSD in long chats");
    else if (fit.tier == MR_FIT_SSD)
        snprintf(text, sizeof text, "%d%% from the SSD", (int)ceil(100 * fit.on_ssd));
    else if (fit.tier != MR_FIT_UNKNOWN && fit.integrated)
        snprintf(text, sizeof text, "fits, on the GPU");
    else if (fit.tier != MR_FIT_UNKNOWN && fit.on_gpu)
        snprintf(text, sizeof text, "fits, %d%% in VRAM", (int)(100 * fit.in_vram));
    else if (fit.tier != MR_FIT_UNKNOWN)
        snprintf(text, sizeof text, "fits, on the CPU");
    printf("%-20s", text);
    if (fit.context)
        printf("%7u  ", fit.context);
    else
        printf("%9s", "");
}

static void print_text(const listing *s) {
    printf("Free for Moraine: %s of RAM, ", mr_format_size(s->capacity.ram).text);
    if (s->capacity.disk != UINT64_MAX)
        printf("%s of disk, ", mr_format_size(s->capacity.disk).text);
    if (s->capacity.unified)
        printf("and no more for ");
    else if (s->device)
        printf("%s of VRAM on ", mr_format_size(s->capacity.vram).text);
    mr_console_write(stdout, mr_text_of(s->device ? s->device : "no GPU"));
    printf("\n\n  %-26s %10s  %-11s %-20s%7s  %s\n", "NAME", "SIZE", "STATE", "EXPERTS", "CONTEXT", "ABOUT");
    bool disk_short = false;
    for (size_t i = 0; i < s->models->catalog.count; i++) {
        const mr_release *release = &s->models->catalog.releases[i];
        disk_short |= s->fits[i].disk_short > 0;
        const char *state = state_of(s, release);
        printf("%c %-26s %10s  %-11s ", release == s->recommended ? '*' : ' ', release->name,
               mr_format_size(mr_release_bytes(release)).text, strcmp(state, "absent") ? state : "");
        print_fit(s->fits[i]);
        mr_console_write(stdout, mr_text_of(release->summary));
        putchar('\n');
    }
    if (s->recommended)
        printf("\n* Recommended: `moraine run %s` %sstarts a chat.\n", s->recommended->name,
               mr_models_dir_has(&s->models->dir, s->recommended) ? "" : "offers to download it, and ");
    else
        printf("\nNone can be recommended: free some RAM or disk.\n");
    if (disk_short)
        printf("--models-dir keeps the downloads on another disk.\n");
}

static void report_release(mr_buffer *report, const listing *s, const mr_release *release, mr_fit fit) {
    static const char *const tiers[] = {[MR_FIT_VRAM] = "vram",
                                        [MR_FIT_RAM] = "ram",
                                        [MR_FIT_SSD] = "disk",
                                        [MR_FIT_NONE] = "none",
                                        [MR_FIT_UNKNOWN] = NULL};
    mr_put(report, ", {");
    mr_release_write(report, release);
    MR_PUT(report, ", 'state': ?, 'tier': ?, 'expert_bytes': ?", state_of(s, release), tiers[fit.tier],
           release->expert_bytes);
    MR_PUT(report, ", 'dense_bytes': ?, 'expert_bytes_in_vram': ?", release->dense_bytes,
           (uint64_t)(fit.in_vram * (double)release->expert_bytes));
    MR_PUT(report, ", 'expert_bytes_on_disk': ?, 'missing_bytes': ?",
           (uint64_t)(fit.on_ssd * (double)release->expert_bytes),
           mr_models_dir_missing_bytes(&s->models->dir, release));
    MR_PUT(report, ", 'disk_short_bytes': ?, 'max_context': ?}", fit.disk_short, fit.context);
}

static moraine_status print_json(const listing *s, moraine_error *error) {
    mr_buffer report = {0};
    MR_PUT(&report, "{'version': ?, 'folder': ?, 'device': ?", MR_CATALOG_VERSION, s->models->dir.folder.text,
           s->device);
    MR_PUT(&report, ", 'vram_bytes': ?, 'ram_bytes': ?, 'recommended': ?", s->capacity.vram, s->capacity.ram,
           s->recommended ? s->recommended->name : NULL);
    mr_put(&report, ", 'releases': [");
    for (size_t i = 0; i < s->models->catalog.count; i++)
        report_release(&report, s, &s->models->catalog.releases[i], s->fits[i]);
    mr_put(&report, "]}");
    return mr_console_print_json(&report, error);
}

static moraine_status list(const mr_models *models, const moraine_plan *limits, const mr_settings *settings,
                           moraine_error *error) {
    const mr_catalog *catalog = &models->catalog;
    const bool other_pc = settings->assume_vram && settings->assume_ram.given; /* whose disk is unknown */
    listing s = {.models = models,
                 .device = limits->device,
                 .capacity = {.vram = limits->vram_limit - MR_MIN(limits->vram_limit, limits->vram_driver),
                              .ram = limits->ram_limit,
                              .unified = limits->unified,
                              .disk = other_pc ? UINT64_MAX : mr_disk_free_bytes(models->dir.folder.text)},
                 .fits = calloc(catalog->count, sizeof(mr_fit))};
    if (!s.fits)
        return mr_fail_memory(error, "the list");
    moraine_status status = MORAINE_OK;
    mr_signals_catch(); /* so that no stand-in is left behind */
    for (size_t i = 0; i < catalog->count && status == MORAINE_OK; i++)
        status = find_fit(&s, &catalog->releases[i], settings, &s.fits[i], error);
    s.recommended = mr_fit_recommend(catalog, s.fits);
    if (status == MORAINE_OK && settings->json)
        status = print_json(&s, error);
    else if (status == MORAINE_OK)
        print_text(&s);
    free(s.fits);
    return status;
}

/* `model` is the built-in one: only the plan's memory limits are used, and they do not depend on the
 * model. */
static moraine_status run(const moraine_model *model, const mr_settings *settings, moraine_error *error) {
    moraine_plan *limits = NULL;
    mr_models models;
    moraine_status status = mr_models_open(&models, settings, error);
    if (status == MORAINE_OK)
        status = mr_assume_plan(model, settings, false, &limits, error);
    if (status == MORAINE_OK)
        status = list(&models, limits, settings, error);
    moraine_plan_free(limits);
    mr_models_close(&models);
    return status;
}

const mr_handler mr_list_handler = {.check = mr_assume_check, .run = run};
