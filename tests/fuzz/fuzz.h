/* The fuzz targets. fuzzer.c drives them with libFuzzer, and test_properties.c with fixed mutations.
 *
 * An input's first byte picks one of its target's entries, from '0'. Zero bytes part the rest into fields. */
#ifndef MR_TESTS_FUZZ_FUZZ_H
#define MR_TESTS_FUZZ_FUZZ_H

#include "base/numbers.h"
#include "base/text.h"

#include <stdlib.h>

typedef struct fuzz_seeds {
    mr_buffer *items;
    size_t count;
} fuzz_seeds;

typedef struct fuzz_target {
    const char *name;
    void (*entries[10])(mr_text input);  /* ended by NULL */
    void (*generate)(fuzz_seeds *seeds); /* those that seeds/NAME.txt does not list; may be NULL */
    uint32_t mutations;                  /* that the test tries */
} fuzz_target;

extern const fuzz_target gguf_target, tokenizer_target, request_target, answer_target, schema_target,
    cache_target, records_target, config_target;
/* Ended by NULL. */
extern const fuzz_target *const fuzz_targets[];

/* ---- For the drivers ---- */

fuzz_seeds seeds_of(const fuzz_target *target);
void seeds_add(fuzz_seeds *seeds, char entry, mr_text rest);
void seeds_free(fuzz_seeds *seeds);
void fuzz_run(const fuzz_target *target, mr_text input);
/* Changes a few bytes, numbers or JSON values of `input`, or brings them in from the seeds. */
void mutate(mr_buffer *input, const fuzz_seeds *seeds, uint64_t random);

/* ---- For the targets ---- */

/* Shows the cause, and the input as a line for seeds/, and aborts. */
_Noreturn void fuzz_fail(const char *file, int line, const char *cause);
#define require(property) ((property) ? (void)0 : fuzz_fail(__FILE__, __LINE__, #property))

/* `call` may use a moraine_error named `error`. */
#define require_ok(call)                                                                                     \
    do {                                                                                                     \
        moraine_error error = {MORAINE_OK, ""};                                                              \
        if ((call) != MORAINE_OK)                                                                            \
            fuzz_fail(__FILE__, __LINE__, error.message);                                                    \
    } while (0)

/* Whether `status` is a success. A failure must have left its message in `error`, which is then cleared. */
bool accepted(moraine_status status, moraine_error *error);

/* These move `input` on, and give 0 or the empty text at its end. */
uint8_t take_byte(mr_text *input);
mr_text take_until(mr_text *input, char separator);
/* A copy without a byte to spare, so that reading past it shows. Release it with free. */
void *exact_copy(mr_text text);
/* The same with a zero byte after it. */
char *string_of(mr_text text);
bool is_utf8(mr_text text);
/* Writes a file in the scratch folder, and returns its path as scratch_path does. */
const char *write_file(const char *name, mr_text bytes);
/* Appends all of a file, which must exist. */
void read_file(const char *path, mr_buffer *bytes);
/* Little-endian. */
void put_number(mr_buffer *out, uint64_t value, size_t bytes);
/* The built-in model, with its MTP layer and its vision encoder. */
const moraine_model *pico(void);

#endif
