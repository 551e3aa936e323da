/* The targets under libFuzzer, for tools/fuzz.sh:  fuzzer --TARGET [libFuzzer's arguments]
 *
 * It writes the target's seeds into ./corpus/, and ends at the soft limit of its CPU time. */
#include "fuzz.h"
#include "support/scratch.h"

#include <signal.h>
#include <stdio.h>

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room);

static const fuzz_target *target;
static fuzz_seeds seeds;

static void end_gracefully(int number) {
    (void)number;
    raise(SIGUSR1);
}

int LLVMFuzzerInitialize(const int *count, char ***arguments) {
    for (size_t i = 0; *count > 1 && fuzz_targets[i]; i++)
        if (!strncmp((*arguments)[1], "--", 2) && !strcmp((*arguments)[1] + 2, fuzz_targets[i]->name))
            target = fuzz_targets[i];
    require(target && !scratch_create(NULL));
    seeds = seeds_of(target);
    for (size_t i = 0; i < seeds.count; i++) {
        char path[64];
        snprintf(path, sizeof path, "corpus/seed-%zu", i);
        FILE *file = fopen(path, "wb");
        require(file && fwrite(seeds.items[i].data, seeds.items[i].length, 1, file) == 1 && !fclose(file));
    }
    signal(SIGXCPU, end_gracefully);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_run(target, (mr_text){(const char *)data, size});
    return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned random) {
    if (random % 2)
        return LLVMFuzzerMutate(data, size, room);
    mr_buffer input = {0};
    mr_buffer_append(&input, (mr_text){(const char *)data, size});
    mutate(&input, &seeds, random);
    size = MR_MIN(input.length, room);
    memcpy(data, input.data, size);
    mr_buffer_free(&input);
    return size;
}

/* Most comparisons of 64 bits are the sanitizer's own checks of pointers, and tracing them would take two
 * thirds of the time. The linker puts these in the place of libFuzzer's. */
void skip_comparison(void) __asm__("__wrap___sanitizer_cov_trace_cmp8");
void skip_constant(void) __asm__("__wrap___sanitizer_cov_trace_const_cmp8");

__attribute__((no_sanitize("coverage"))) void skip_comparison(void) {}
__attribute__((no_sanitize("coverage"))) void skip_constant(void) {}
