/* Any repository on the Hub as a release: USER/REPO[:QUANT], as llama.cpp's -hf takes it. */
#ifndef MR_HUB_REPOSITORY_H
#define MR_HUB_REPOSITORY_H

#include "hub/catalog.h"
#include "hub/source.h"

typedef struct mr_repository_choice {
    char repository[200], quant[64];
    const char *file; /* chooses the model in place of `quant`; may be NULL */
    char name[201];   /* of the release, and so of its folder */
} mr_repository_choice;

moraine_status mr_repository_parse(const char *text, const char *file, mr_repository_choice *choice,
                                   moraine_error *error);

/* A repository's GGUF files, at the head of its main branch. */
typedef struct mr_repository {
    struct json_object *entries; /* holds the texts of `files` */
    char revision[65];
    mr_hub_file *files;
    size_t count;
} mr_repository;

/* `choice` must outlive the result, which must not move. Free it even after a failure. */
moraine_status mr_repository_list(const mr_repository_choice *choice, const mr_hub_source *source,
                                  const moraine_options *callbacks, mr_repository *repository,
                                  moraine_error *error);
void mr_repository_free(mr_repository *repository);

/* Stores the chosen model's shards in order. There is room for two more files after them. */
moraine_status mr_repository_find_model(const mr_repository *repository, const mr_repository_choice *choice,
                                        mr_hub_file files[static MR_RELEASE_MAX_FILES], size_t *count,
                                        moraine_error *error);

typedef enum mr_companion { MR_COMPANION_MTP, MR_COMPANION_VISION } mr_companion;

/* The files that, by name, place and size, may be the MTP layer or the vision encoder of `model`: the best if
 * `previous` is NULL, or else the next best. NULL after the last. Only a header can confirm one. */
const mr_hub_file *mr_repository_next_companion(const mr_repository *repository, const mr_release *model,
                                                mr_companion kind, const mr_hub_file *previous);

#endif
