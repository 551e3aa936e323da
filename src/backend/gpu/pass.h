/* The inside of the GPU back end, for the files of this folder. */
#ifndef MR_BACKEND_GPU_PASS_H
#define MR_BACKEND_GPU_PASS_H

#include "backend/gpu/kernels/vision_args.h"
#include "backend/gpu/layout.h"

/* X(name, threads in a block) */
// clang-format off
#define MR_KERNELS(X) \
    X(copy_buffer, MR_K_BLOCK_THREADS)       X(store_word, 32)                     X(store_time, 32) \
    X(dequantize_rows, MR_K_BLOCK_THREADS)       X(ngram_gate, MR_K_BLOCK_THREADS)      X(ngram_convolve, MR_K_BLOCK_THREADS) \
    X(matvec_one, 32 * MR_K_MATVEC_WARPS) X(matvec_few, 32 * MR_K_MATVEC_WARPS) \
     X(matvec_any, 32 * MR_K_MATVEC_WARPS) \
    X(hc_down_bf16, MR_K_HC_DOWN_THREADS)     X(hc_down_any, MR_K_HC_DOWN_THREADS) \
    X(hc_up_bf16, MR_K_HC_UP_THREADS)         X(hc_up_any, MR_K_HC_UP_THREADS) \
    X(delta_step, MR_K_DELTA_THREADS)       X(delta_prepare, MR_K_BLOCK_THREADS) \
    X(delta_scan, MR_K_SCAN_THREADS)        X(delta_finish, MR_K_BLOCK_THREADS) \
    X(delta_replay, MR_K_DELTA_THREADS) \
    X(mtp_input_hc, MR_K_MTP_THREADS)       X(mtp_save_hidden, MR_K_MTP_THREADS) \
    X(rope_store_kv, MR_K_BLOCK_THREADS) X(stage_kv, MR_K_BLOCK_THREADS)     X(attention_merge, MR_HEAD) \
    X(attention_f16, MR_K_ATTEND_THREADS)      X(attention_int8, MR_K_ATTEND_THREADS) \
    X(indexer_score, MR_K_ATTEND_THREADS)    X(indexer_top_k, MR_K_SELECT_THREADS) \
    X(moe_route, 32 * MR_K_MATVEC_WARPS)       X(moe_combine, MR_K_COMBINE_THREADS) \
    X(dequantize, MR_K_BLOCK_THREADS)            X(gemm_wide, 256) X(gemm_narrow, 128) X(gemm_hc_up, 128) \
    X(hc_post_norm, MR_K_HC_POST_THREADS)    X(hc_activate, MR_K_BLOCK_THREADS)    X(swiglu_prefill, MR_K_BLOCK_THREADS) \
    X(moe_top_k, MR_K_BLOCK_THREADS)      X(moe_sort, MR_K_BLOCK_THREADS) \
    X(rms_norm, MR_K_ROW_THREADS)          X(control_vector, MR_K_ROW_THREADS)            X(swiglu_decode, MR_K_BLOCK_THREADS) \
    X(delta_step_silu, MR_K_DELTA_THREADS)  X(delta_finish_silu, MR_K_BLOCK_THREADS) \
    X(moe_combine_single, MR_K_COMBINE_THREADS)    X(residual_add, MR_K_BLOCK_THREADS)    X(mtp_input_single, MR_K_MTP_THREADS) \
    X(attention_dense_f16, MR_K_DENSE_THREADS) X(attention_dense_int8, MR_K_DENSE_THREADS) \
    X(send_rows, MR_K_BLOCK_THREADS)         X(receive_rows, MR_K_BLOCK_THREADS) \
    X(vision_add, MR_K_VISION_THREADS)      X(vision_gelu, MR_K_VISION_THREADS) \
    X(vision_rope, MR_K_VISION_THREADS)    X(vision_attention, MR_K_VISION_THREADS)
// clang-format on

typedef enum mr_kernel_id {
#define MR_KERNEL_ID(name, threads) MR_KERNEL_##name,
    MR_KERNELS(MR_KERNEL_ID)
#undef MR_KERNEL_ID
        MR_KERNEL_COUNT
} mr_kernel_id;

typedef struct mr_gpu_kernel {
    mr_kernel *handle;
    uint32_t threads;
    uint32_t extra_shared; /* bytes that each launch adds to what the kernel's caller asks for */
} mr_gpu_kernel;

/* The kernels that suit the types of one layer's routed experts. */
typedef struct mr_expert_kernels {
    mr_gpu_kernel in, out;
    mr_gpu_kernel tile_in[2], tile_out[2]; /* by whether the patch is thin */
    bool q2_0_in, q2_0_out;                /* whether those two are the ones for Q2_0 */
    bool any_in;                           /* whether `in` is the one for any type */
} mr_expert_kernels;

/* Pinned RAM for the cells of a page. */
typedef struct mr_host_page {
    uint8_t *host;
    mr_address mapped;
} mr_host_page;

/* A frame is VRAM for a page. Page i is in frame i, unless K/V is kept in RAM: then the first page has the
 * first frame, and the other pages take turns in the other frames. */
typedef struct mr_gpu_page {
    mr_address vram_page;   /* frame i, and */
    uint32_t occupant;      /* the page that it holds */
    mr_host_page host_page; /* of page i; out of date while that is in a frame */
} mr_gpu_page;

typedef struct mr_gpu_state {
    mr_state common;
    mr_address address;
    uint8_t side, accepted, dropped; /* see mr_k_row */
    mr_gpu_page pages[];
} mr_gpu_state;

#define MR_FIXED_PART UINT32_MAX

typedef struct mr_pool_block {
    uint64_t offset, bytes;
    mr_gpu_state *owner; /* NULL in a pass's */
    uint32_t vram_page;
} mr_pool_block;

/* The names of a profiled pass's marks. */
typedef struct mr_marks {
    uint32_t count;
    const char *names[MR_MAX_MARKS];
} mr_marks;

/* A kind of recording is a sum of these. */
enum { MR_WITH_LOGITS = 1, MR_WITH_PROFILE = 2, MR_DRAFT_GRAPH = 4, MR_GRAPH_KINDS = 8 };

typedef struct mr_pass_graph {
    mr_graph *graph;
    mr_marks *marks; /* if it is profiled */
} mr_pass_graph;

typedef enum mr_pass_mode {
    MR_PASS_PREFILL,
    MR_PASS_EAGER, /* a decode pass in plain launches, with the host's work between them */
    MR_PASS_GRAPH, /* a decode pass in one launch */
} mr_pass_mode;

struct mr_gpu {
    mr_backend backend;
    const mr_dims *dims;
    mr_gpu_handler handler;
    uint32_t max_rows, max_context;
    uint32_t stride; /* the model's width, padded */

    mr_device *device;
    const mr_device_info *info;
    mr_stream *stream;
    mr_event *reached; /* for the host to wait on */
    mr_thread_pool *threads;
    mr_event *ferried[2]; /* the latest copy from or to each ferry */
    uint32_t uploads;     /* through them, which take turns */
    mr_gpu_kernel kernels[MR_KERNEL_COUNT];
    mr_expert_kernels *expert_kernels; /* by layer */

    mr_dense dense;
    mr_dense_sizes sizes;
    mr_state_layout state;
    mr_address work;
    mr_decode_layout decode;
    uint8_t *host;
    mr_address host_address;
    mr_host_layout host_layout;
    bool table_changed;

    mr_address pool;
    uint64_t pool_bytes;
    mr_pool_block *loans; /* from the top down, without gaps */
    uint32_t loan_count, loan_capacity;
    mr_host_page spare; /* the first of those that no sequence has; each starts with the next */
    uint32_t homes;     /* pages in RAM, spare ones included */

    mr_pass_graph recordings[MR_DECODE_ROWS][MR_GRAPH_KINDS]; /* by rows - 1 */
    uint32_t graph_count;
    mr_marks plain_marks;
    uint32_t ticket;
    uint32_t wary; /* decode passes to run as plain launches, which never give up on the CPU */

    /* The pass. */
    const mr_batch *batch;
    mr_pass_mode mode;
    mr_pass_graph *recording;
    mr_marks *marks; /* being written, or NULL */
    const mr_pass_buffers *buffers;
    mr_input_layout inputs;
    mr_prefill_layout prefill;
    uint32_t moe_layer; /* the latest */
    uint32_t cpu_picks; /* of that layer, in a prompt */
    bool reported;      /* the decode pass gets past its last layer */
    moraine_error failure;
};

static inline void *mr_host(const mr_gpu *gpu, uint64_t offset) {
    return gpu->host + offset;
}

static inline uint32_t mr_blocks(uint64_t items, uint64_t in_a_block) {
    return (uint32_t)mr_divide_up(items, in_a_block);
}

/* gpu.c and pass.c */

void mr_gpu_free(mr_backend *backend);
extern const mr_backend_ops mr_gpu_ops;

/* launch.c */

/* `label` names the kernel's time in a profile. */
void mr_gpu_launch(mr_gpu *gpu, mr_gpu_kernel kernel, const char *label, mr_grid grid, size_t shared_bytes,
                   const void *arguments, size_t argument_bytes);
#define MR_LAUNCH(gpu, kernel, label, x, y, shared_bytes, arguments)                                         \
    mr_gpu_launch(gpu, (gpu)->kernels[MR_KERNEL_##kernel], label, (mr_grid){x, y, 1}, shared_bytes,          \
                  &(arguments), sizeof(arguments))
/* The same with `kernel` if `condition` holds, and else with `other`. */
#define MR_LAUNCH_EITHER(gpu, condition, kernel, other, label, x, y, shared_bytes, arguments)                \
    mr_gpu_launch(gpu, (gpu)->kernels[(condition) ? MR_KERNEL_##kernel : MR_KERNEL_##other], label,          \
                  (mr_grid){x, y, 1}, shared_bytes, &(arguments), sizeof(arguments))
void mr_gpu_find_kernels(mr_gpu *gpu);
/* The most shared memory that a launch may ask for. */
uint32_t mr_gpu_shared_limit(const mr_gpu *gpu);
/* Copies from the pinned RAM at `offset`, when the stream gets there. Rounds `bytes` up to 16. */
void mr_gpu_fetch(mr_gpu *gpu, mr_address to, uint64_t offset, uint64_t bytes);
/* Adds a finished pass's marks to the profile. */
void mr_gpu_add_marks_to_profile(mr_gpu *gpu, const mr_marks *marks);

/* loans.c */

/* Frame `frame` of `owner`, or with MR_FIXED_PART its fixed part. Sets the owner's address of it. */
moraine_status mr_gpu_pool_alloc_for(mr_gpu *gpu, mr_gpu_state *owner, uint32_t frame, moraine_error *error);
/* Takes back the owner's frames from `first` on, or with MR_FIXED_PART all that it has. Other sequences move
 * up into the gaps, so that all of it returns to the experts. */
void mr_gpu_pool_free_of(mr_gpu *gpu, const mr_gpu_state *owner, uint32_t first);

/* pages.c */

moraine_status mr_gpu_state_reserve(mr_backend *backend, mr_state *state, uint32_t tokens,
                                    moraine_error *error);
/* Gives up all but the first `kept`. */
void mr_gpu_drop_pages(mr_gpu *gpu, mr_gpu_state *state, uint32_t kept);
/* Tells the kernels where a page is. */
void mr_gpu_publish_page(mr_gpu *gpu, const mr_gpu_state *state, uint32_t page);
/* Where a page is in VRAM, or 0. */
mr_address mr_gpu_vram_page_of(const mr_gpu *gpu, const mr_gpu_state *state, uint32_t page);
/* Before a main pass: moves the segment's latest pages to VRAM, and those that they replace to RAM. */
void mr_gpu_swap_in_pages(mr_gpu *gpu, const mr_segment *segment);
/* What a prompt should copy to VRAM of each layer's cells, before the segment attends. */
uint64_t mr_gpu_staged_kv_bytes(const mr_gpu *gpu, const mr_segment *segment);
void mr_gpu_free_host_pages(mr_gpu *gpu);

/* ferry.c */

/* Within RAM, by all threads. */
void mr_staging_memcpy(mr_gpu *gpu, void *to, const void *from, uint64_t bytes);
/* These are done with the RAM when they return. `file` maps `from`, or is NULL. */
void mr_staging_download(mr_gpu *gpu, void *to, mr_address from, uint64_t bytes);
void mr_staging_upload(mr_gpu *gpu, mr_address to, const void *from, uint64_t bytes);
moraine_status mr_staging_upload_file(mr_gpu *gpu, mr_address to, const mr_file *file, const void *from,
                                      uint64_t bytes, moraine_error *error);

/* saving.c */

moraine_status mr_gpu_checkpoint_save(mr_backend *backend, mr_state *state, void *to, moraine_error *error);
moraine_status mr_gpu_checkpoint_load(mr_backend *backend, mr_state *state, const void *from,
                                      moraine_error *error);
moraine_status mr_gpu_page_save(mr_backend *backend, mr_state *state, uint32_t page, void *to,
                                moraine_error *error);
moraine_status mr_gpu_page_load(mr_backend *backend, mr_state *state, uint32_t page, const void *from,
                                moraine_error *error);

/* state.c */

moraine_status mr_gpu_state_new(mr_backend *backend, mr_state **state, moraine_error *error);
void mr_gpu_state_free(mr_backend *backend, mr_state *state);
void mr_gpu_state_clear(mr_backend *backend, mr_state *state);
void mr_gpu_state_keep(mr_backend *backend, mr_state *state, uint32_t rows);
/* Applies the tentative rows that stand. A decode pass does that by itself. */
void mr_gpu_apply_accepted(mr_gpu *gpu, mr_gpu_state *state);

/* shared_ops.c: what both kinds of pass do alike */

/* The batch's, for the next kernel. */
mr_k_matrix mr_gpu_embeddings(mr_gpu *gpu);
void mr_gpu_embed(mr_gpu *gpu);
/* Decodes the n-gram rows to the outputs that `unpack` names. */
void mr_gpu_unpack_ngram(mr_gpu *gpu, mr_k_dequantize_rows unpack);
/* After the n-gram projection. */
void mr_gpu_add_ngram(mr_gpu *gpu);
/* A sibling's `read`. `norm` needs only its streams and its outputs. */
void mr_gpu_norm(mr_gpu *gpu, const mr_dense_hc *mixer, uint32_t rows, mr_k_norm norm);
void mr_gpu_steer(mr_backend *backend, uint32_t layer);
mr_k_delta mr_gpu_delta_arguments(const mr_gpu *gpu, uint32_t layer);
mr_k_attention mr_gpu_attention_arguments(const mr_gpu *gpu, uint32_t layer);
void mr_gpu_prepare_attention(mr_gpu *gpu, const mr_k_attention *attention);
/* For the rows that `attention` names, with `page_blocks` blocks to share their pages. */
void mr_gpu_select_blocks(mr_gpu *gpu, const mr_k_attention *attention, uint32_t page_blocks);
void mr_gpu_attend(mr_gpu *gpu, const mr_k_attention *attention);

/* handoff.c: in either kind of pass of a section */

/* In place of the embedding, and of the logits. */
void mr_gpu_receive_streams(mr_gpu *gpu);
void mr_gpu_send_streams(mr_gpu *gpu);

/* draft.c: in either kind of pass */

void mr_gpu_mtp_input(mr_gpu *gpu);
void mr_gpu_mtp_store_kv(mr_gpu *gpu);
/* At the end of a draft pass, for the next in its chain. */
void mr_gpu_mtp_save_streams(mr_gpu *gpu);

/* decode_product.c */

/* What the kernel that reads the last weights before `from` should draw in. */
mr_k_prefetch mr_decode_prefetch(const mr_gpu *gpu, mr_address from);
mr_k_matvec_part mr_matvec_plan(const mr_gpu *gpu, mr_k_matrix matrix);
static inline uint32_t mr_matvec_blocks(const mr_k_matvec_part *product) {
    return mr_blocks(product->matrix.rows, (uint64_t)MR_K_TILE * product->tiles);
}
/* Completes `project` and launches it. */
void mr_decode_matvec(mr_gpu *gpu, const char *label, const mr_projection *projection, mr_k_matvec project);
/* The batch's rows of `in` times `projection`, into `projected`. */
void mr_decode_matvec_batch(mr_gpu *gpu, const char *label, const mr_projection *projection,
                            mr_k_activations in);

/* decode.c and prompt.c: the operations of mr_backend_ops */

typedef struct mr_pass_ops {
    void (*embed)(mr_gpu *gpu);
    void (*ngram)(mr_gpu *gpu);
    void (*hc_pre)(mr_gpu *gpu, const mr_dense_hc *mixer);
    void (*delta)(mr_gpu *gpu, uint32_t layer);
    void (*attention)(mr_gpu *gpu, uint32_t layer);
    void (*moe)(mr_gpu *gpu, uint32_t layer);
    void (*logits)(mr_gpu *gpu);
} mr_pass_ops;

extern const mr_pass_ops mr_decode_ops, mr_prefill_ops;

/* decode_moe.c */
void mr_decode_moe(mr_gpu *gpu, uint32_t layer);
/* Refuses a model whose experts are too large for the decode kernels' shared memory. */
moraine_status mr_decode_check(const mr_gpu *gpu, moraine_error *error);
/* Makes the logits of `rows` rows of `streams`, at most MR_DECODE_ROWS. */
void mr_decode_logits(mr_gpu *gpu, mr_address streams, uint32_t rows);
/* Brings `normed` up to date after the streams have changed in some other way than by a write. */
void mr_prefill_normalise(mr_gpu *gpu);
/* prompt_moe.c. The inner rows of the shared expert or a dense FFN, from its projected gate and up. */
void mr_prefill_swiglu(mr_gpu *gpu, const mr_projection *in, uint32_t gate, mr_address hidden);
/* Leaves the experts' results for the returned write. */
mr_k_hc_post mr_prefill_moe(mr_gpu *gpu, uint32_t layer);

/* prompt_product.c */

/* A product with few outputs leaves the card idle, unless its depth is cut into slices that whoever reads it
 * sums. Returns how many, of which there is room for `room` columns in all. */
uint32_t mr_prefill_split_k(const mr_gpu *gpu, uint32_t columns, uint32_t depth, uint64_t room);
/* `in` times `projection`, as floats in `out`. */
void mr_prefill_linear(mr_gpu *gpu, const char *label, const mr_projection *projection, mr_address in,
                       mr_address out, uint32_t slices);
/* Its two halves. `expand` needs only its stride and what is special to a mixer; `gemm` has the batch's rows
 * unless it says otherwise. */
void mr_prefill_dequantize(mr_gpu *gpu, const mr_projection *projection, mr_k_dequantize expand);
void mr_prefill_gemm(mr_gpu *gpu, const char *label, mr_k_gemm gemm, uint32_t slices);
/* The same outside a pass, with all arguments given but `depth`. */
void mr_gpu_dequantize(mr_gpu *gpu, const mr_k_dequantize *expand);
void mr_gpu_gemm(mr_gpu *gpu, const char *label, mr_k_gemm gemm, uint32_t slices);

/* mailbox.c: the host's side of a pass */

/* In a pass of plain launches: does what `layer` has posted, if anything. */
void mr_mailbox_answer(mr_gpu *gpu, uint32_t layer);
/* Answers a running pass until its last layer is done. Returns false if the GPU stopped before that. */
bool mr_mailbox_serve(mr_gpu *gpu);
/* Waits for the logits of the rows from `first_row` on, and hands over those that are `wanted`. */
void mr_gpu_deliver_logits(mr_gpu *gpu, const uint32_t *wanted, uint32_t count, uint32_t first_row);

/* taps.c */

void mr_gpu_get(mr_backend *backend, mr_tap tap, void *out);
void mr_gpu_set(mr_backend *backend, mr_tap tap, const void *in);

#endif
