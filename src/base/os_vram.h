/* The operating system: how much of a GPU's memory this process may use. Windows sets each process a budget,
 * and beyond it moves memory to RAM without a word, which slows a pass several times over. */
#ifndef MR_BASE_OS_VRAM_H
#define MR_BASE_OS_VRAM_H

#include <stdbool.h>
#include <stdint.h>

typedef enum mr_pci_vendor { MR_PCI_AMD = 0x1002, MR_PCI_NVIDIA = 0x10de } mr_pci_vendor;

typedef struct mr_vram_account {
    uint64_t dedicated, shared; /* the GPU's own memory, and the most of the system's that it may use */
    uint64_t budget, used;      /* of this process, now */
} mr_vram_account;

/* `bus_id` is a PCI address, such as 0000:03:00.0. False where the system keeps no such account. */
bool mr_vram_account_read(mr_pci_vendor vendor, const char *bus_id, mr_vram_account *account);

#endif
