/* Reading amdgpu's state from /dev, /proc and /sys. */
#include "device/driver_amdgpu.h"

#include "base/numbers.h"
#include "base/path.h"

#include <ctype.h>
#include <glob.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NODE "/sys/class/kfd/kfd/topology/nodes/%u"
#define PCI_DEVICE "/sys/bus/pci/devices/%s"

enum { TTM_PAGE = 4096 };

static const char *root = "";

void mr_amdgpu_set_root(const char *folder) {
    root = folder;
}

__attribute__((format(printf, 1, 2))) static mr_path path_of(const char *format, ...) {
    char tail[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(tail, sizeof tail, format, arguments);
    va_end(arguments);
    return mr_path_of("%s%s", root, tail);
}

static bool allows(mr_path file, int use) {
    return access(file.text, use) == 0;
}

moraine_status mr_amdgpu_check_access(moraine_error *error) {
    if (allows(path_of("/dev/kfd"), R_OK | W_OK) ||
        allows(path_of("/dev/dxg"), F_OK)) /* the second is WSL's */
        return MORAINE_OK;
    if (allows(path_of("/dev/kfd"), F_OK))
        return mr_fail(
            error, MORAINE_ERROR_DEVICE,
            "this user may not use the AMD GPU (/dev/kfd): run `sudo usermod -aG render,video $USER` "
            "and log in again");
    if (allows(path_of(NODE, 1U), F_OK))
        return mr_fail(error, MORAINE_ERROR_DEVICE,
                       "the AMD GPU is hidden (there is no /dev/kfd): give a container the options "
                       "--device /dev/kfd --device /dev/dri");
    return mr_fail(error, MORAINE_ERROR_DEVICE, "no AMD driver is loaded (there is no /dev/kfd)");
}

/* Whether a line starts with `label`. `*number` is what follows it on the first such line, or else 0. */
static bool find_line(const char *file_path, const char *label, uint64_t *number) {
    *number = 0;
    FILE *file = fopen(file_path, "re");
    if (!file)
        return false;
    char line[128];
    bool found = false;
    while (!found && fgets(line, sizeof line, file))
        found = strncmp(line, label, strlen(label)) == 0;
    fclose(file);
    if (found)
        *number = strtoull(line + strlen(label), NULL, 10);
    return found;
}

static uint64_t number_in(mr_path file, const char *label) {
    uint64_t number;
    find_line(file.text, label, &number);
    return number;
}

static bool any_output_is_on(const char *bus_id) {
    glob_t outputs = {0};
    bool on = false;
    if (glob(path_of(PCI_DEVICE "/drm/card*/card*-*/enabled", bus_id).text, GLOB_NOSORT, NULL, &outputs) == 0)
        for (size_t i = 0; i < outputs.gl_pathc && !on; i++)
            on = find_line(outputs.gl_pathv[i], "enabled", &(uint64_t){0});
    globfree(&outputs);
    return on;
}

/* The compute driver lists processors and GPUs as nodes, numbered without gaps. */
static void read_node(const char *bus_id, mr_amdgpu_reading *reading) {
    for (unsigned node = 0; allows(path_of(NODE, node), F_OK); node++) {
        const mr_path properties = path_of(NODE "/properties", node);
        unsigned location = (unsigned)number_in(properties, "location_id ");
        unsigned version = (unsigned)number_in(properties, "gfx_target_version "); /* 110501 is gfx1151 */
        char address[32];
        snprintf(address, sizeof address, "%04x:%02x:%02x.%x", (unsigned)number_in(properties, "domain "),
                 location >> 8, location >> 3 & 31, location & 7);
        if (!version || strcmp(address, bus_id) != 0)
            continue;
        snprintf(reading->target, sizeof reading->target, "gfx%u%x%x", version / 10000, version / 100 % 100,
                 version % 100);
        uint64_t id = number_in(path_of(NODE "/gpu_id", node), "");
        reading->own = number_in(path_of("/sys/class/kfd/kfd/proc/%d/vram_%" PRIu64, (int)getpid(), id), "");
        return;
    }
}

/* AMD's DKMS driver has its own copy of the module. The kernel's may be loaded beside it, for another GPU.
 */
static uint64_t ttm_pages(void) {
    const uint64_t pages = number_in(path_of("/sys/module/amdttm/parameters/pages_limit"), "");
    return pages ? pages : number_in(path_of("/sys/module/ttm/parameters/pages_limit"), "");
}

void mr_amdgpu_read(const char *bus_id, mr_amdgpu_reading *reading) {
    *reading = (mr_amdgpu_reading){0};
    char address[32] = "";
    for (size_t i = 0; bus_id[i] && i + 1 < sizeof address; i++)
        address[i] = (char)tolower((unsigned char)bus_id[i]);
    reading->total = number_in(path_of(PCI_DEVICE "/mem_info_vram_total", address), "");
    uint64_t used = number_in(path_of(PCI_DEVICE "/mem_info_vram_used", address), "");
    reading->free = reading->total - MR_MIN(used, reading->total);
    const uint64_t table = number_in(path_of(PCI_DEVICE "/mem_info_gtt_total", address), "");
    const uint64_t pages = ttm_pages() * TTM_PAGE;
    reading->shared_limit = table && pages ? MR_MIN(table, pages) : MR_MAX(table, pages);
    reading->shared_used = number_in(path_of(PCI_DEVICE "/mem_info_gtt_used", address), "");
    reading->drives_display = any_output_is_on(address);
    /* Under WSL, Windows pins. */
    reading->registration =
        allows(path_of("/dev/kfd"), F_OK) ? MR_REGISTRATION_USERPTR : MR_REGISTRATION_PINS;
    reading->has_swap = number_in(path_of("/proc/meminfo"), "SwapTotal:") > 0;
    read_node(address, reading);
}
