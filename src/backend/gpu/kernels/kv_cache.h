// Addressing the paged KV cache, and the indexer's block keys. mr_k_attention gives the layout of a page.
#ifndef MR_KERNELS_KV_CACHE_H
#define MR_KERNELS_KV_CACHE_H

#include "common.h"

constexpr int PAGE_BLOCKS = MR_K_PAGE / MR_INDEX_BLOCK;

MR_DEVICE uint8_t *page_of(const mr_k_row &row, int token) {
    return reinterpret_cast<uint8_t *const *>(row.state)[token / MR_K_PAGE];
}

// Bytes of one layer's keys and values in a page.
MR_DEVICE uint32_t layer_bytes(const mr_k_attention &a) {
    return MR_K_PAGE * a.kv_heads * a.kv_bytes;
}

// The key and value of one token and KV head.
MR_DEVICE uint8_t *kv_of(const mr_k_attention &a, const mr_k_row &row, uint32_t token, int kv_head) {
    uint8_t *layer = a.staged ? a.staged + (size_t)(token / MR_K_PAGE) * layer_bytes(a)
                              : page_of(row, token) + a.kv_offset;
    return layer + (token % MR_K_PAGE * a.kv_heads + kv_head) * a.kv_bytes;
}

MR_DEVICE uint16_t *block_key(const mr_k_attention &a, const mr_k_row &row, int block) {
    uint8_t *page = a.page_keys ? row.state + (size_t)(block / PAGE_BLOCKS) * a.page_keys
                                : page_of(row, block * MR_INDEX_BLOCK);
    return reinterpret_cast<uint16_t *>(page + a.block_keys) + block % PAGE_BLOCKS * MR_INDEX_HEAD;
}

MR_DEVICE int complete_blocks(const mr_k_row &row) {
    return (row.position + 1) / MR_INDEX_BLOCK;
}

// Whether the row attends sparsely: it has more complete blocks than the indexer selects.
MR_DEVICE bool selects(const mr_k_attention &a, const mr_k_row &row) {
    return a.index_heads && complete_blocks(row) > (int)a.index_blocks;
}

#endif
