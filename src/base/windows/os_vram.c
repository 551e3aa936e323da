/* DXGI has the accounts, and the display kernel tells which adapter has which PCI address. */
#include "base/os_vram.h"

#include "base/os_library.h"
#include "base/windows/win32.h"

#define COBJMACROS
#include <initguid.h>

#include <dxgi1_4.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

enum { MOST_ADAPTERS = 16, QUERY_ADDRESS = 6 };

typedef struct adapter {
    IDXGIAdapter3 *handle; /* kept for good */
    DXGI_ADAPTER_DESC1 about;
    char place[16]; /* bus:device.function; empty if unknown */
} adapter;

static adapter adapters[MOST_ADAPTERS];
static size_t adapter_count;

/* The structures are those of d3dkmthk.h, which mingw-w64 lacks. */
static void find_place(adapter *a) {
    void *gdi = mr_library_open("gdi32.dll");
    LONG(WINAPI * open)(void *) = gdi ? mr_library_symbol(gdi, "D3DKMTOpenAdapterFromLuid") : NULL;
    LONG(WINAPI * query)(void *) = gdi ? mr_library_symbol(gdi, "D3DKMTQueryAdapterInfo") : NULL;
    LONG(WINAPI * close)(void *) = gdi ? mr_library_symbol(gdi, "D3DKMTCloseAdapter") : NULL;
    struct {
        LUID luid;
        UINT handle;
    } opened = {a->about.AdapterLuid, 0};
    if (!open || !query || !close || open(&opened) != 0)
        return;
    UINT address[3] = {0};
    struct {
        UINT handle, question;
        void *answer;
        UINT size;
    } request = {opened.handle, QUERY_ADDRESS, address, sizeof address};
    if (query(&request) == 0)
        snprintf(a->place, sizeof a->place, "%02x:%02x.%x", address[0], address[1], address[2]);
    close(&opened.handle);
}

static void list_adapters(void) {
    void *dxgi = mr_library_open("dxgi.dll");
    HRESULT(WINAPI * create)(REFIID, void **) = dxgi ? mr_library_symbol(dxgi, "CreateDXGIFactory1") : NULL;
    IDXGIFactory1 *factory = NULL;
    if (!create || FAILED(create(&IID_IDXGIFactory1, (void **)&factory)))
        return;
    IDXGIAdapter1 *listed;
    for (UINT i = 0; i < MOST_ADAPTERS && IDXGIFactory1_EnumAdapters1(factory, i, &listed) == S_OK; i++) {
        adapter *a = &adapters[adapter_count];
        if (SUCCEEDED(IDXGIAdapter1_GetDesc1(listed, &a->about)) &&
            SUCCEEDED(IDXGIAdapter1_QueryInterface(listed, &IID_IDXGIAdapter3, (void **)&a->handle))) {
            find_place(a);
            adapter_count++;
        }
        IDXGIAdapter1_Release(listed);
    }
    IDXGIFactory1_Release(factory);
}

/* An adapter without a known address will do if it is its vendor's only one. */
static const adapter *find_adapter(mr_pci_vendor vendor, const char *bus_id) {
    const char *after_domain = strchr(bus_id, ':');
    const adapter *last = NULL;
    size_t count = 0;
    for (const adapter *a = adapters; a < adapters + adapter_count; a++) {
        if (a->about.VendorId != (UINT)vendor)
            continue;
        if (after_domain && !strcasecmp(after_domain + 1, a->place))
            return a;
        last = a;
        count++;
    }
    return count == 1 && (!last->place[0] || !after_domain) ? last : NULL;
}

bool mr_vram_account_read(mr_pci_vendor vendor, const char *bus_id, mr_vram_account *account) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, list_adapters);
    const adapter *a = find_adapter(vendor, bus_id);
    DXGI_QUERY_VIDEO_MEMORY_INFO memory;
    if (!a ||
        FAILED(IDXGIAdapter3_QueryVideoMemoryInfo(a->handle, 0, DXGI_MEMORY_SEGMENT_GROUP_LOCAL, &memory)))
        return false;
    *account = (mr_vram_account){a->about.DedicatedVideoMemory, a->about.SharedSystemMemory, memory.Budget,
                                 memory.CurrentUsage};
    return memory.Budget > 0;
}
