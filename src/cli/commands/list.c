/* moraine list: the catalog of releases, and how each fits this PC. */
#include "base/numbers.h"
#include "base/os.h"
#include "base/os_disk.h"
#include "cli/commands/assume.h"
#include "cli/commands/handler.h"
#include "cli/io/console.h"
#include "cli/session/models.h"
#include "hub/fit.h"
#include "json/json.h"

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

static void report_release(mr_buffer *report, const listing *s, const mr_release *release, mr_fit fit) {
    static const char *const tiers[] = {[MR_FIT_VRAM] = "vram",
                                        [MR_FIT_RAM] = "ram",
                                        [MR_FIT_SSD] = "disk",
                                        [MR_FIT_NONE] = "none",
                                        [MR_FIT_UNKNOWN] = NULL};
    MR_PUT(report, ", {'name': ?, 'summary': ?, 'licence': ?", release->name, release->summary,
           release->licence);
    MR_PUT(report, ", 'state': ?, 'tier': ?, 'expert_bytes': ?", state_of(s, release), tiers[fit.tier],
           release->expert_bytes);
    MR_PUT(report, ", 'dense_bytes': ?, 'expert_bytes_in_vram': ?", release->dense_bytes, fit.in_vram);
    MR_PUT(report, ", 'expert_bytes_on_disk': ?, 'missing_bytes': ?", fit.on_ssd,
           mr_models_dir_missing_bytes(&s->models->dir, release));
    MR_PUT(report, ", 'disk_short_bytes': ?, 'files': [", fit.disk_short);
    for (const mr_hub_file *file = release->files; file < release->files + release->file_count; file++) {
        MR_PUT(report, ", {'repository': ?, 'revision': ?, 'path': ?", file->repository, file->revision,
               file->path);
        MR_PUT(report, ", 'size': ?, 'sha256': ?}", file->size, file->sha256);
    }
    mr_put(report, "]}");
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
