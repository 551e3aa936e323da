/* Loading entry points and kernel modules, and reporting errors, for both vendors. */
#include "device/driver_vendor.h"

#include "base/os_library.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct mr_module {
    void *handle;
    char *code; /* if the library goes on reading it */
};

moraine_status mr_vendor_check(const mr_vendor *vendor, mr_result result, const char *action,
                               moraine_error *error) {
    if (result == MR_RESULT_OK)
        return MORAINE_OK;
    return mr_fail(error, MORAINE_ERROR_DEVICE, "%s cannot %s: %s%s", vendor->title, action,
                   vendor->table.explain(result),
                   result == MR_RESULT_OUT_OF_MEMORY ? ". Close other programs that use the GPU" : "");
}

/* The library reads the size of the arguments from the kernel. */
mr_result mr_vendor_launch(const mr_vendor *vendor, void *stream, void *function, mr_grid grid,
                           uint32_t threads, uint32_t shared_bytes, const void *arguments) {
    void *parameters[] = {(void *)arguments};
    return vendor->launch(function, grid.x, grid.y, grid.z, threads, 1, 1, shared_bytes, stream, parameters,
                          NULL);
}

const char *mr_symbols_find(void *library, const mr_symbol *symbols, size_t count, void *calls) {
    for (size_t i = 0; i < count; i++) {
        void *address = mr_library_symbol(library, symbols[i].name);
        if (!address)
            return symbols[i].name;
        memcpy((char *)calls + symbols[i].offset, &address, sizeof address);
    }
    return NULL;
}

/* ---- Modules ---- */

static moraine_status load_module(const mr_vendor *vendor, const mr_image *image, struct mr_module *module,
                                  moraine_error *error) {
    char *code = NULL;
    MR_TRY(mr_image_unpack(image, &code, error));
    mr_result result = vendor->module_load(&module->handle, code);
    if (result == MR_RESULT_OK && vendor->keeps_code)
        module->code = code;
    else
        free(code);
    return mr_vendor_check(vendor, result, image->ptx ? "compile the kernels" : "load the kernels", error);
}

/* Asking for a function is what loads it, and doing so later would stall a pass and take unplanned VRAM. */
static moraine_status load_kernel(const mr_vendor *vendor, void *module, mr_loaded_kernel *kernel,
                                  moraine_error *error) {
    char action[160];
    snprintf(action, sizeof action, "load kernel %s", kernel->name);
    return mr_vendor_check(vendor, vendor->module_function(&kernel->function, module, kernel->name), action,
                           error);
}

moraine_status mr_modules_load(mr_modules *loaded, const mr_vendor *vendor, const char *target,
                               moraine_error *error) {
    size_t images = 1, kernels = 1; /* over all targets, and never zero */
    for (const mr_image *image = mr_images; image->target; image++, images++)
        for (const char *const *name = image->kernels; *name; name++)
            kernels++;
    loaded->modules = calloc(images, sizeof *loaded->modules);
    loaded->kernels = calloc(kernels, sizeof *loaded->kernels);
    if (!loaded->modules || !loaded->kernels)
        return mr_fail_memory(error, "the GPU's kernels");

    for (const mr_image *image = mr_images; image->target; image++) {
        if (strcmp(image->target, target) != 0)
            continue;
        struct mr_module *module = &loaded->modules[loaded->module_count];
        MR_TRY(load_module(vendor, image, module, error));
        loaded->module_count++;
        for (const char *const *name = image->kernels; *name; name++) {
            mr_loaded_kernel *kernel = &loaded->kernels[loaded->kernel_count++];
            kernel->name = *name;
            MR_TRY(load_kernel(vendor, module->handle, kernel, error));
        }
    }
    return MORAINE_OK;
}

void mr_modules_unload(mr_modules *loaded, const mr_vendor *vendor) {
    for (size_t i = 0; i < loaded->module_count; i++) {
        vendor->module_unload(loaded->modules[i].handle);
        free(loaded->modules[i].code);
    }
    free(loaded->modules);
    free(loaded->kernels);
}

void *mr_modules_find(const mr_modules *loaded, const char *name) {
    for (size_t i = 0; i < loaded->kernel_count; i++)
        if (strcmp(loaded->kernels[i].name, name) == 0)
            return loaded->kernels[i].function;
    return NULL;
}
