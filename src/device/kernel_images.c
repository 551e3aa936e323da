/* Choosing the embedded kernel images for a GPU, and decompressing them. */
#include "device/kernel_images.h"

#include "base/hash.h"

#include <stdlib.h>
#include <string.h>
#include <zstd.h>

enum { OLDEST_CAPABILITY = 75 };

/* Machine code runs on the later GPUs of its own generation, and PTX on all later GPUs. */
static bool suits_gpu(const mr_image *image, int capability) {
    return image->capability <= capability && (image->ptx || image->capability / 10 == capability / 10);
}

/* Machine code needs a driver of the compiler's major release, and PTX of its minor release too. */
static int driver_needed(const mr_image *image) {
    return image->ptx ? image->cuda_version : image->cuda_version / 1000 * 1000;
}

static bool is_better(const mr_image *image, const mr_image *than) {
    if (!than)
        return true;
    return image->ptx != than->ptx ? than->ptx : image->capability > than->capability;
}

moraine_status mr_image_choose(const mr_image *images, const char *gpu, int capability, int driver_version,
                               const mr_image **chosen, moraine_error *error) {
    *chosen = NULL;
    if (capability < OLDEST_CAPABILITY)
        return mr_fail(
            error, MORAINE_ERROR_DEVICE,
            "the %s (sm_%d) is too old: Moraine needs sm_%d, which is an RTX 20 or GTX 16, or later", gpu,
            capability, OLDEST_CAPABILITY);
    if (!images->target)
        return mr_fail(error, MORAINE_ERROR_DEVICE,
                       "this build has no GPU kernels, because it was made without nvcc or with "
                       "MORAINE_GPU_TARGETS=none: to use the %s, install the CUDA toolkit and build again",
                       gpu);

    for (const mr_image *image = images; image->target; image++)
        if (suits_gpu(image, capability) && is_better(image, *chosen))
            *chosen = image;
    if (!*chosen)
        return mr_fail(error, MORAINE_ERROR_DEVICE,
                       "this build has no kernels for the %s: build again with MORAINE_GPU_TARGETS=sm_%d",
                       gpu, capability);

    int needed = driver_needed(*chosen);
    if (driver_version < needed)
        return mr_fail(
            error, MORAINE_ERROR_DEVICE,
            "the NVIDIA driver supports CUDA %d.%d, and this build's %s kernels need %d.%d: update "
            "the driver, or build again with an older CUDA toolkit",
            driver_version / 1000, driver_version % 1000 / 10, (*chosen)->target, needed / 1000,
            needed % 1000 / 10);
    return MORAINE_OK;
}

uint64_t mr_images_digest(const mr_image *images, const char *target) {
    uint64_t digest = 0;
    for (const mr_image *image = images; image->target; image++)
        if (strcmp(image->target, target) == 0)
            digest = mr_random_at(digest, mr_hash_bytes(image->packed, image->packed_bytes));
    return digest | 1;
}

moraine_status mr_image_unpack(const mr_image *image, char **code, moraine_error *error) {
    *code = calloc(image->bytes + 1, 1);
    if (!*code)
        return mr_fail_memory(error, "the GPU's kernels");
    if (ZSTD_decompress(*code, image->bytes, image->packed, image->packed_bytes) == image->bytes)
        return MORAINE_OK;
    free(*code);
    *code = NULL;
    return mr_fail(error, MORAINE_ERROR_DEVICE, "the program's %s kernels are damaged: build it again",
                   image->target);
}
