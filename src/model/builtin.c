/* Embeds pico's GGUF files with the assembler's .incbin. */
#include "model/builtin.h"

#include "base/numbers.h"

#define SHARD(number) "pico-IQ3_S-0000" #number "-of-00002.gguf"
#define MTP "mtp-pico-shared-Q4_K_M.gguf"
#define VISION "mmproj-pico-BF16.gguf"

/* Aligned as a mapped file would be. */
#define EMBED(symbol, name)                                                                                  \
    __asm__(".pushsection .rodata\n"                                                                         \
            ".balign 4096\n" #symbol ":\n"                                                                   \
            ".incbin \"" MR_SOURCE_DIR "/models/pico/" name "\"\n" #symbol "_end:\n"                         \
            ".popsection\n");                                                                                \
    __attribute__((visibility("hidden"))) extern const uint8_t(symbol)[], symbol##_end[]

EMBED(mr_pico_first, SHARD(1));
EMBED(mr_pico_second, SHARD(2));
EMBED(mr_pico_mtp, MTP);
EMBED(mr_pico_vision, VISION);

#define IMAGE(symbol, name)                                                                                  \
    { "built-in " name, symbol, (uintptr_t)symbol##_end - (uintptr_t)(symbol) }

moraine_status mr_builtin_open(mr_gguf **gguf, moraine_error *error) {
    const mr_gguf_image shards[] = {IMAGE(mr_pico_first, SHARD(1)), IMAGE(mr_pico_second, SHARD(2))};
    return mr_gguf_open_memory(shards, MR_COUNT(shards), gguf, error);
}

moraine_status mr_builtin_open_mtp(mr_gguf **gguf, moraine_error *error) {
    const mr_gguf_image file = IMAGE(mr_pico_mtp, MTP);
    return mr_gguf_open_memory(&file, 1, gguf, error);
}

moraine_status mr_builtin_open_vision(mr_gguf **gguf, moraine_error *error) {
    const mr_gguf_image file = IMAGE(mr_pico_vision, VISION);
    return mr_gguf_open_memory(&file, 1, gguf, error);
}
