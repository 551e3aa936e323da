/* The kernels' device code, which the build compresses and embeds. */
#ifndef MR_DEVICE_KERNEL_IMAGES_H
#define MR_DEVICE_KERNEL_IMAGES_H

#include "base/error.h"

/* One kernel file, compiled for one target. */
typedef struct mr_image {
    const char *target;         /* such as "sm_86", "compute_80" or "gfx1100" */
    int capability;             /* the number in an NVIDIA `target`; 0 for AMD's */
    bool ptx;                   /* the driver compiles it, for that GPU or any later one */
    int cuda_version;           /* of nvcc, as 1000 * major + 10 * minor */
    const char *const *kernels; /* names, ending with NULL */
    const uint8_t *packed;      /* a Zstandard frame */
    size_t packed_bytes, bytes;
} mr_image;

/* Ends with an image whose `target` is NULL. The same generated file defines moraine_gpu_targets. */
extern const mr_image mr_images[];

/* The first of the images that suit an NVIDIA GPU best, or an error that says how to get one. The others
 * have the same `target`. `capability` is 10 * major + minor, and `driver_version` counts as `cuda_version`.
 */
moraine_status mr_image_choose(const mr_image *images, const char *gpu, int capability, int driver_version,
                               const mr_image **chosen, moraine_error *error);
/* Changes whenever the images of `target` do. Never 0. */
uint64_t mr_images_digest(const mr_image *images, const char *target);
/* The caller frees `*code`, which is followed by a zero byte because PTX is text. */
moraine_status mr_image_unpack(const mr_image *image, char **code, moraine_error *error);

#endif
