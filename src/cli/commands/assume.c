/* Parses --assume-vram and --assume-ram into a moraine_pc. */
#include "cli/commands/assume.h"

#include "cli/session/session.h"

static bool add_gpu(mr_text name, moraine_pc *pc) {
    char text[32];
    mr_optional_int size = {0};
    snprintf(text, sizeof text, "%.*s", (int)name.length, name.data);
    if (pc->gpu_count == MORAINE_MOST_GPUS || (!mr_text_is(name, "unified") && !mr_parse_size(text, &size)))
        return false;
    pc->vram[pc->gpu_count++] = size.value;
    return true;
}

static moraine_status describe(const mr_settings *settings, moraine_pc *pc, moraine_error *error) {
    const char *list = settings->assume_vram;
    *pc = (moraine_pc){.size = sizeof *pc, .ram = settings->assume_ram.value, .own_gpus = !list};
    if (!list || !strcmp(list, "none") || !strcmp(list, "0") || !strcmp(list, "0G"))
        return MORAINE_OK;
    for (const char *next = list;; next++) {
        const mr_text name = {next, strcspn(next, ",")};
        if (!add_gpu(name, pc))
            return mr_fail(
                error, MORAINE_ERROR_ARGUMENT,
                "--assume-vram takes none, or a size or `unified` for each of up to %d GPUs, as in "
                "12G or unified,32G, not '%s'",
                MORAINE_MOST_GPUS, list);
        next += name.length;
        if (!*next)
            return MORAINE_OK;
    }
}

moraine_status mr_assume_check(const mr_settings *settings, moraine_error *error) {
    return describe(settings, &(moraine_pc){0}, error);
}

moraine_status mr_assume_plan(const moraine_model *model, const mr_settings *settings, bool quiet,
                              moraine_plan **plan, moraine_error *error) {
    moraine_options options = mr_session_options(settings);
    if (quiet)
        options.notice = NULL;
    moraine_pc pc;
    MR_TRY(describe(settings, &pc, error));
    return moraine_plan_assess(model, &options, &pc, plan, error);
}
