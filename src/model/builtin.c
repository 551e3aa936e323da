#include "model/builtin.h"

#include "base/numbers.h"

#define SHARD(number) "pico-IQ3_S-0000" #number "-of-00002.gguf"

/* Aligned as a mapped file would be. */
#define EMBED(symbol, name)                                                                                  \
    __asm__(".pushsection .rodata\n"                                                                         \
            ".balign 4096\n" #symbol ":\n"                                                                   \
            ".incbin \"" MR_SOURCE_DIR "/models/pico/" name "\"\n" #symbol "_end:\n"                         \
            ".popsection\n");                                                                                \
    __attribute__((visibility("hidden"))) extern const uint8_t(symbol)[], symbol##_end[]

EMBED(mr_pico_first, SHARD(1));
EMBED(mr_pico_second, SHARD(2));

moraine_status mr_builtin_open(mr_gguf **gguf, moraine_error *error) {
    const mr_gguf_image shards[] = {
        {"built-in " SHARD(1), mr_pico_first, (uintptr_t)mr_pico_first_end - (uintptr_t)mr_pico_first},
        {"built-in " SHARD(2), mr_pico_second, (uintptr_t)mr_pico_second_end - (uintptr_t)mr_pico_second},
    };
    return mr_gguf_open_memory(shards, MR_COUNT(shards), gguf, error);
}
