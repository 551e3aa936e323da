/* moraine list: the catalog of releases, and how each fits this PC. */
#include "base/numbers.h"
#include "base/os.h"
#include "base/os_disk.h"
#include "cli/commands/assume.h"
#include "cli/commands/handler.h"
#include "cli/io/console.h"
#include "cli/io/report.h"
#include "cli/session/models.h"
#include "hub/fit.h"

#include <stdlib.h>

typedef struct listing {
    const mr_models *models;
    const char *device;
    mr_capacity capacity;
    mr_fit *fits;
    const mr_release *recommended;
} listing;

static const char *state_of(const listing *s, const mr_release *release) {
    const mr_models_dir *dir = &s->models->dir;
    mr_path folder = mr_models_dir_path(dir, release, "");
    return mr_models_dir_has(dir, release) ? "downloaded"
           : mr_is_folder(folder.text)     ? "incomplete"
                                           : "absent";
}

static void print_fit(const mr_release *release, mr_fit fit) {
    char text[64] = "";
    uint64_t experts = MR_MAX(release->expert_bytes, 1);
    if (fit.disk_short)
        snprintf(text, sizeof text, "disk %.0f GiB short", (double)mr_divide_up(fit.disk_short, MR_GIB));
    else if (fit.tier == MR_FIT_NONE)
        snprintf(text, sizeof text, "too little RAM");
    else if (fit.tier == MR_FIT_SSD)
        snprintf(text, sizeof text, "%d%% from the SSD", (int)mr_divide_up(100 * fit.on_ssd, experts));
    else if (fit.tier != MR_FIT_UNKNOWN && fit.on_gpu && !fit.in_vram)
        snprintf(text, sizeof text, "fits, on the GPU");
    else if (fit.tier != MR_FIT_UNKNOWN && fit.on_gpu)
        snprintf(text, sizeof text, "fits, %d%% in VRAM", (int)(100 * fit.in_vram / experts));
    else if (fit.tier != MR_FIT_UNKNOWN)
        snprintf(text, sizeof text, "fits, on the CPU");
    printf("%-20s", text);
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
    printf("\n\n  %-26s %10s  %-11s %-20s%s\n", "NAME", "SIZE", "STATE", "EXPERTS", "ABOUT");
    bool disk_short = false;
    for (size_t i = 0; i < s->models->catalog.count; i++) {
        const mr_release *release = &s->models->catalog.releases[i];
        disk_short |= s->fits[i].disk_short > 0;
        const char *state = state_of(s, release);
        printf("%c %-26s %10s  %-11s ", release == s->recommended ? '*' : ' ', release->name,
               mr_format_size(mr_release_bytes(release)).text, strcmp(state, "absent") ? state : "");
        print_fit(release, s->fits[i]);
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

static void report_release(mr_report *report, const listing *s, const mr_release *release, mr_fit fit) {
    static const char *const tiers[] = {[MR_FIT_VRAM] = "vram",
                                        [MR_FIT_RAM] = "ram",
                                        [MR_FIT_SSD] = "disk",
                                        [MR_FIT_NONE] = "none",
                                        [MR_FIT_UNKNOWN] = NULL};
    mr_report_open(report, NULL, "{");
    mr_report_text(report, "name", mr_text_of(release->name));
    mr_report_text(report, "summary", mr_text_of(release->summary));
    mr_report_text(report, "licence", mr_text_of(release->licence));
    mr_report_text(report, "state", mr_text_of(state_of(s, release)));
    mr_report_text(report, "tier", mr_text_of(tiers[fit.tier]));
    mr_report_whole(report, "expert_bytes", release->expert_bytes);
    mr_report_whole(report, "dense_bytes", release->dense_bytes);
    mr_report_whole(report, "expert_bytes_in_vram", fit.in_vram);
    mr_report_whole(report, "expert_bytes_on_disk", fit.on_ssd);
    mr_report_whole(report, "missing_bytes", mr_models_dir_missing_bytes(&s->models->dir, release));
    mr_report_whole(report, "disk_short_bytes", fit.disk_short);
    mr_report_open(report, "files", "[");
    for (const mr_hub_file *file = release->files; file < release->files + release->file_count; file++) {
        mr_report_open(report, NULL, "{");
        mr_report_text(report, "repository", mr_text_of(file->repository));
        mr_report_text(report, "revision", mr_text_of(file->revision));
        mr_report_text(report, "path", mr_text_of(file->path));
        mr_report_whole(report, "size", file->size);
        mr_report_text(report, "sha256", mr_text_of(file->sha256));
        mr_report_close(report, "}");
    }
    mr_report_close(report, "]");
    mr_report_close(report, "}");
}

static moraine_status print_json(const listing *s, moraine_error *error) {
    mr_report report = {0};
    mr_report_open(&report, NULL, "{");
    mr_report_whole(&report, "version", MR_CATALOG_VERSION);
    mr_report_text(&report, "folder", mr_text_of(s->models->dir.folder.text));
    mr_report_text(&report, "device", mr_text_of(s->device));
    mr_report_whole(&report, "vram_bytes", s->capacity.vram);
    mr_report_whole(&report, "ram_bytes", s->capacity.ram);
    mr_report_text(&report, "recommended", mr_text_of(s->recommended ? s->recommended->name : NULL));
    mr_report_open(&report, "releases", "[");
    for (size_t i = 0; i < s->models->catalog.count; i++)
        report_release(&report, s, &s->models->catalog.releases[i], s->fits[i]);
    mr_report_close(&report, "]");
    mr_report_close(&report, "}");
    return mr_report_print(&report, error);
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
    for (size_t i = 0; i < catalog->count; i++) {
        const mr_release *release = &catalog->releases[i];
        s.fits[i] = mr_fit_estimate(release, mr_models_dir_missing_bytes(&models->dir, release), s.capacity);
    }
    s.recommended = mr_fit_recommend(catalog, s.fits);
    moraine_status status = MORAINE_OK;
    if (settings->json)
        status = print_json(&s, error);
    else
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
        status = mr_assume_plan(model, settings, &limits, error);
    if (status == MORAINE_OK)
        status = list(&models, limits, settings, error);
    moraine_plan_free(limits);
    mr_models_close(&models);
    return status;
}

const mr_handler mr_list_handler = {.check = mr_assume_check, .run = run};
