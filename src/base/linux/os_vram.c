/* A process's VRAM budget on Linux. */
#include "base/os_vram.h"

/* On Linux, only the vendors' drivers know. */
bool mr_vram_account_read(mr_pci_vendor vendor, const char *bus_id, mr_vram_account *account) {
    (void)vendor, (void)bus_id, (void)account;
    return false;
}
