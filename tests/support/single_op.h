/* Runs one operation of every layer on given residual streams, and keeps what the taps show. */
#ifndef MR_TESTS_SUPPORT_SINGLE_OP_H
#define MR_TESTS_SUPPORT_SINGLE_OP_H

#include "support/suite.h"

typedef enum op_kind {
    OP_HC_PRE,
    OP_DELTA,
    OP_ATTENTION,
    OP_MOE,
    OP_NGRAM,
    OP_LOGITS,
} op_kind;

/* Row r is token r of one sequence. All blocks of the indexer get the same RoPE angles, so equal tokens give
 * equal block keys. */
typedef struct op_case {
    const mr_weights *weights;
    op_kind operation;
    const uint32_t *passes; /* the rows of each, and then 0 */
    const float *streams;   /* [rows][MR_HC_STREAMS][hidden_size], the same for every layer */
} op_case;

/* Each is [layers][rows][its count]. */
typedef struct op_result {
    size_t value_count, weight_count, choice_count;
    float *values;     /* what the operation added to the streams; or u; or the logits */
    float *weights;    /* w after OP_HC_PRE, the experts' after OP_MOE */
    uint32_t *choices; /* experts or blocks */
} op_result;

uint32_t op_case_rows(const uint32_t *passes);
/* If `routing` is not NULL, the MoE takes its experts, which only the CPU can do. */
op_result op_case_run(const suite_target *target, const op_case *t, const op_result *routing);
void op_result_free(op_result *result);

#endif
