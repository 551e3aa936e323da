/* A model's files from a few lines of text, so that a small change gives other files that are still
 * consistent. The tensors are holes, which read as zeros and take no room.
 *
 *     = W 32                  sets a variable, which is a letter. Any number may be a sum of products: 2W+1
 *     F 3 qwen35.             starts file number 3 of `names` in recipe.c; a ~ in its keys stands for the
 * rest K ~block_count 4 L      a key, its GGUF type, and its value; with more values, or a [ first, an array
 *     V 12                    a vocabulary, with this many tokens beyond the bytes
 *     @ 0 2 L                 the following tensors are repeated, with # from 0 in steps of 2 to below L
 *     T blk.#.name 0 W 4W     a tensor, its type and its sizes
 *     P 100 255               overwrites a byte of the header */
#ifndef MR_TESTS_FUZZ_RECIPE_H
#define MR_TESTS_FUZZ_RECIPE_H

#include "fuzz.h"

#define RECIPE_FOLDER "model"
#define RECIPE_VECTOR RECIPE_FOLDER "/vector"

typedef struct recipe {
    uint64_t variables[128];
    uint64_t bytes; /* of all files */
} recipe;

/* Replaces the files in the scratch folder's RECIPE_FOLDER. False if they would take too long to open. */
bool recipe_follow(recipe *r, mr_text lines);

#endif
