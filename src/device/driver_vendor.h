/* What the drivers of the two vendors share. */
#ifndef MR_DEVICE_DRIVER_VENDOR_H
#define MR_DEVICE_DRIVER_VENDOR_H

#include "device/driver.h"
#include "device/kernel_images.h"

typedef struct mr_vendor {
    mr_driver table;   /* which numbers the vendor's own GPUs from 0 */
    const char *title; /* the subject of its errors */
    bool keeps_code;   /* the library goes on reading an image until its module is unloaded */
    /* Loads the library, and counts one GPU or more. The error says why there is none. */
    moraine_status (*count)(uint32_t *gpus, moraine_error *error);

    /* More entry points that both libraries have. */
    mr_result (*init)(unsigned flags);
    mr_result (*version)(int *version);
    mr_result (*device_count)(int *count);
    mr_result (*device_bus_id)(char *id, int bytes, int device);
    mr_result (*memory_info)(size_t *free, size_t *total);
    mr_result (*module_load)(void **module, const void *image);
    mr_result (*module_unload)(void *module);
    mr_result (*module_function)(void **function, void *module, const char *name);
    mr_result (*launch)(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream,
                        void **parameters, void **extra);
} mr_vendor;

const mr_vendor *mr_vendor_nvidia(void);
const mr_vendor *mr_vendor_amd(void);

/* Turns a failure into the error "`title` cannot `action`", with the library's reason. */
moraine_status mr_vendor_check(const mr_vendor *vendor, mr_result result, const char *action,
                               moraine_error *error);
mr_result mr_vendor_launch(const mr_vendor *vendor, void *stream, void *function, mr_grid grid,
                           uint32_t threads, uint32_t shared_bytes, const void *arguments);

/* An entry point, and where its address goes in a structure of calls. */
typedef struct mr_symbol {
    const char *name;
    size_t offset;
} mr_symbol;

/* Fills `calls` from a loaded library. Returns the first name that the library lacks, or NULL. */
const char *mr_symbols_find(void *library, const mr_symbol *symbols, size_t count, void *calls);

typedef struct mr_loaded_kernel {
    const char *name;
    void *function;
} mr_loaded_kernel;

/* Every kernel of one target, on one GPU. Start from all zeros. */
typedef struct mr_modules {
    struct mr_module *modules;
    mr_loaded_kernel *kernels;
    size_t module_count, kernel_count;
} mr_modules;

/* Loads onto the thread's GPU. Call mr_modules_unload after a failure too. */
moraine_status mr_modules_load(mr_modules *loaded, const mr_vendor *vendor, const char *target,
                               moraine_error *error);
void mr_modules_unload(mr_modules *loaded, const mr_vendor *vendor);
/* NULL if there is no kernel of that name. */
void *mr_modules_find(const mr_modules *loaded, const char *name);

#endif
