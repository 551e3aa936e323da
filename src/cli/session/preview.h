/* A model that is not downloaded, known by its headers: enough to check it and to plan for it. */
#ifndef MR_CLI_SESSION_PREVIEW_H
#define MR_CLI_SESSION_PREVIEW_H

#include "cli/session/models.h"
#include "hub/repository.h"
#include "hub/stand_in.h"

/* Start from all zeros. Must not move. */
typedef struct mr_preview {
    mr_stand_ins stand_ins;
    mr_release release;
    /* With -hf, what `release` points into. */
    mr_repository_choice choice;
    mr_repository repository;
    mr_hub_file files[MR_RELEASE_MAX_FILES];
    char licence[128];
} mr_preview;

/* From the embedded tables if the release's sizes are known, and otherwise from the hub. */
moraine_status mr_preview_release(mr_preview *preview, const mr_release *release, const mr_settings *settings,
                                  moraine_error *error);
/* Chooses the files that -hf names. Fails if the model cannot run. */
moraine_status mr_preview_repository(mr_preview *preview, const mr_settings *settings, moraine_error *error);
/* As mr_session_open_model. Close the model before the preview. */
moraine_status mr_preview_open_model(const mr_preview *preview, const mr_settings *settings,
                                     mr_command_id command, moraine_model **model, moraine_error *error);
void mr_preview_close(mr_preview *preview);

#endif
