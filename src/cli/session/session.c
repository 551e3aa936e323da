/* Opens the model and its companion files, and converts the settings into moraine_options. */
#include "cli/session/session.h"

#include "base/os.h"
#include "cli/io/console.h"
#include "cli/io/files.h"
#include "cli/io/signals.h"
#include "cli/options/control_vectors.h"
#include "cli/options/paths.h"

#include <inttypes.h>

static bool on_progress(void *user, const char *stage, uint64_t done, uint64_t total) {
    (void)user;
    mr_progress_show(stage, done, total);
    return !mr_interrupted();
}

static void on_notice(void *user, const char *message) {
    (void)user;
    mr_console_note("moraine: %s", message);
}

static moraine_status add_mtp(const mr_settings *settings, moraine_model *model, moraine_error *error) {
    if (settings->mtp && !strcmp(settings->mtp, "off"))
        return MORAINE_OK;
    moraine_status status = moraine_model_add_draft(model, settings->mtp, error);
    if (status != MORAINE_OK && !settings->mtp) {
        mr_console_note("moraine: going on without an MTP layer: %s", error->message);
        return MORAINE_OK;
    }
    return status;
}

static bool wants_vision(const mr_settings *settings, mr_command_id command) {
    if (settings->vision.value == MR_VISION_OFF || (settings->mmproj && !strcmp(settings->mmproj, "off")))
        return false;
    const bool chats = !settings->prompt && !settings->prompt_file && !settings->tokens_file;
    return command & (MR_COMMAND_SERVE | MR_COMMAND_PLAN) ||
           (command == MR_COMMAND_RUN && (chats || settings->images.count));
}

static moraine_status add_vision(const mr_settings *settings, moraine_model *model, moraine_error *error) {
    const moraine_vision vision = {sizeof vision, settings->mmproj,
                                   (uint32_t)settings->image_min_tokens.value,
                                   (uint32_t)settings->image_max_tokens.value};
    const moraine_status status = moraine_model_add_vision(model, &vision, error);
    if (status != MORAINE_OK && (settings->mmproj || status == MORAINE_ERROR_ARGUMENT))
        return status;
    if (status != MORAINE_OK)
        mr_console_note("moraine: going on without images: %s", error->message);
    else if (settings->vision.value != MR_VISION_AUTO && !moraine_model_describe(model)->vision_path)
        mr_console_note("moraine: going on without images: no mmproj file beside the model fits it, so "
                        "name one with --mmproj");
    return MORAINE_OK;
}

static moraine_status add_strata_files(const mr_settings *settings, moraine_model *model,
                                       moraine_error *error) {
    if (settings->expert_profile)
        MR_TRY(moraine_model_add_expert_profile(model, settings->expert_profile, error));
    if (!settings->draft_vocabulary)
        return MORAINE_OK;
    MR_TRY(moraine_model_add_draft_vocabulary(model, settings->draft_vocabulary, error));
    if (!moraine_model_describe(model)->draft_path)
        mr_console_note("moraine: --mtp-draft-vocab: ignored; there is no MTP layer");
    return MORAINE_OK;
}

static moraine_status scale_rope(const mr_settings *settings, moraine_model *model, moraine_error *error) {
    moraine_rope_scaling scaling = MORAINE_ROPE_SCALING_INIT;
    scaling.type = (moraine_rope_type)settings->rope_scaling.value;
    scaling.factor = (float)settings->rope_scale.value;
    scaling.original_context = (uint32_t)settings->yarn_orig_ctx.value;
    return moraine_model_scale_rope(model, &scaling, error);
}

moraine_status mr_session_open_model(const mr_settings *settings, mr_command_id command,
                                     moraine_model **model, moraine_error *error) {
    MR_TRY(moraine_model_open(settings->model, model, error));
    moraine_status status = scale_rope(settings, *model, error);
    if (status == MORAINE_OK)
        status = add_mtp(settings, *model, error);
    if (status == MORAINE_OK && wants_vision(settings, command))
        status = add_vision(settings, *model, error);
    if (status == MORAINE_OK)
        status = mr_cvec_apply_settings(settings, *model, error);
    if (status == MORAINE_OK)
        status = add_strata_files(settings, *model, error);
    for (size_t i = 0; moraine_model_notice(*model, i); i++)
        mr_console_note("moraine: %s", moraine_model_notice(*model, i));
    if (status != MORAINE_OK) {
        moraine_model_close(*model);
        *model = NULL;
    }
    return status;
}

moraine_options mr_session_options(const mr_settings *settings) {
    moraine_options options = MORAINE_OPTIONS_INIT;
    options.devices = settings->devices;
    options.vram = settings->vram.value;
    options.ram = settings->ram.value;
    options.max_context = (uint32_t)settings->max_context.value;
    options.threads = (uint32_t)settings->threads.value;
    options.prefill = (uint32_t)settings->prefill.value;
    options.max_prefill = (uint32_t)settings->max_prefill.value;
    options.reserve_vram = settings->vram_reserve_mib.given;
    options.vram_reserve = settings->vram_reserve_mib.value << 20;
    options.mode = settings->resident_experts ? MORAINE_MODE_RESIDENT
                   : settings->mmap_experts   ? MORAINE_MODE_MAPPED
                                              : MORAINE_MODE_AUTO;
    options.limit_experts = settings->expert_cache.given;
    options.expert_cache = (uint32_t)settings->expert_cache.value;
    options.pin_pcie = settings->pcie_fraction.given;
    options.pcie_fraction = settings->pcie_fraction.value;
    options.batch = (uint32_t)settings->batch.value;
    options.spec = (uint32_t)settings->spec.value;
    options.spec_min_p = settings->spec_min_p.value;
    options.kv = (moraine_kv)settings->kv.value;
    options.kv_resident = (uint32_t)settings->kv_resident.value;
    options.no_cache = settings->cache.given && !settings->cache.value;
    options.cache_ram = settings->cache_ram.value;
    options.cache_directory = settings->cache_directory;
    options.cache_disk = settings->cache_disk.value;
    options.vision_on_cpu = settings->vision.value == MR_VISION_CPU;
    options.state_directory = mr_user_path(MR_USER_STATE);
    options.progress = on_progress;
    options.notice = on_notice;
    return options;
}

moraine_status mr_session_open(mr_session *session, const moraine_model *model,
                               const moraine_options *options, moraine_error *error) {
    *session = (mr_session){0};
    mr_signals_catch();
    MR_TRY(moraine_engine_open(model, options, &session->engine, error));
    const moraine_plan *plan = moraine_engine_plan(session->engine);
    const moraine_stats *stats = moraine_engine_stats(session->engine);
    const char *name = moraine_model_describe(model)->name;
    if (plan->device && !plan->experts)
        mr_console_note("Loaded %s in %.1f s: %s", name, stats->load_seconds, plan->device);
    else if (plan->device)
        mr_console_note("Loaded %s in %.1f s: %s, %u of %u experts in VRAM", name, stats->load_seconds,
                        plan->device, stats->experts_in_vram, plan->experts);
    else
        mr_console_note("Loaded %s in %.1f s: CPU (%s), %u thread%s", name, stats->load_seconds,
                        plan->cpu_kernels, plan->threads, plan->threads == 1 ? "" : "s");
    return MORAINE_OK;
}

void mr_session_close(mr_session *session) {
    mr_progress_end();
    moraine_sequence_free(session->sequence);
    moraine_engine_close(session->engine);
}

moraine_status mr_session_read_prompt(const mr_settings *settings, mr_buffer *prompt, moraine_error *error) {
    if (settings->prompt)
        return mr_input_after_piped(mr_text_of(settings->prompt), prompt, error);
    if (!settings->prompt_file)
        return mr_input_read("-", prompt, error);
    mr_buffer file = {0};
    moraine_status status = mr_input_read(settings->prompt_file, &file, error);
    if (status == MORAINE_OK)
        status = mr_input_after_piped(mr_buffer_text(&file), prompt, error);
    mr_buffer_free(&file);
    return status;
}

moraine_status mr_session_check_context(const moraine_model *model, const moraine_options *options,
                                        const char *what, uint64_t tokens, moraine_error *error) {
    uint32_t longest = moraine_model_describe(model)->context_length;
    if (tokens > longest)
        return mr_fail(error, MORAINE_ERROR_CONTEXT,
                       "%s needs %" PRIu64 " tokens, but the model's context is at most %u", what, tokens,
                       longest);
    if (options->max_context && tokens > options->max_context)
        return mr_fail(error, MORAINE_ERROR_CONTEXT,
                       "%s needs %" PRIu64 " tokens, but the context is %u: raise --max-context", what,
                       tokens, options->max_context);
    return MORAINE_OK;
}

bool mr_session_show_prefill(const char *stage, double started, size_t done, size_t total) {
    if (done == total)
        mr_progress_end();
    else if (mr_seconds() - started > 0.3)
        mr_progress_show(stage, done, total);
    return !mr_interrupted();
}
