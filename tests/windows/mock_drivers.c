/* Makes the mocks of tests/device into libraries for Windows, and adds DXGI with the same GPU in it.
 * The test defines CAPABILITY, and BUDGET_MIB for DXGI. */
#include "device/mock.h"

#define COBJMACROS
#define CONST_VTABLE
#include <dxgi1_4.h>

#define TOTAL (24ULL << 30)

__attribute__((constructor)) static void plug_in(void) {
    mock =
        (mock_gpu){.driver_version = 99000, .capability = CAPABILITY, .total = TOTAL, .others = 2ULL << 30};
}

/* Only the methods that Moraine calls are there. */

static ULONG release_adapter(IDXGIAdapter3 *self) {
    return self != NULL;
}

static HRESULT query_adapter(IDXGIAdapter3 *self, REFIID id, void **result) {
    (void)id;
    *result = self;
    return S_OK;
}

static HRESULT describe(IDXGIAdapter3 *self, DXGI_ADAPTER_DESC1 *about) {
    (void)self;
    *about = (DXGI_ADAPTER_DESC1){.VendorId = 0x10de, .DedicatedVideoMemory = TOTAL};
    return S_OK;
}

static HRESULT account(IDXGIAdapter3 *self, UINT node, DXGI_MEMORY_SEGMENT_GROUP group,
                       DXGI_QUERY_VIDEO_MEMORY_INFO *memory) {
    (void)self;
    *memory = (DXGI_QUERY_VIDEO_MEMORY_INFO){.Budget = (UINT64)BUDGET_MIB << 20};
    return node == 0 && group == DXGI_MEMORY_SEGMENT_GROUP_LOCAL ? S_OK : E_INVALIDARG;
}

static const IDXGIAdapter3Vtbl adapter_methods = {.QueryInterface = query_adapter,
                                                  .Release = release_adapter,
                                                  .GetDesc1 = describe,
                                                  .QueryVideoMemoryInfo = account};
static IDXGIAdapter3 adapter = {&adapter_methods};

static ULONG release_factory(IDXGIFactory1 *self) {
    return self != NULL;
}

static HRESULT list(IDXGIFactory1 *self, UINT index, IDXGIAdapter1 **result) {
    (void)self;
    *result = (IDXGIAdapter1 *)&adapter;
    return index == 0 ? S_OK : DXGI_ERROR_NOT_FOUND;
}

static const IDXGIFactory1Vtbl factory_methods = {.Release = release_factory, .EnumAdapters1 = list};
static IDXGIFactory1 factory = {&factory_methods};

HRESULT CreateDXGIFactory1(REFIID riid, void **factory_out) { /* NOLINT(readability-inconsistent-*) */
    (void)riid;
    *factory_out = &factory;
    return S_OK;
}
