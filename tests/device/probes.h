/* The arguments of the kernels in probes.cu, which try each thing that a kernel may use of a GPU. */
#ifndef MR_TESTS_DEVICE_PROBES_H
#define MR_TESTS_DEVICE_PROBES_H

#include <stdint.h>

enum {
    PROBE_THREADS = 64,
    PROBE_STRIDE = 24, /* of a matrix's rows */
    PROBE_STAGES = 5,  /* of a pipeline */
};

/* Addresses, and a number whose meaning is the kernel's. */
typedef struct probe_arguments {
    uint64_t in, out;
    uint32_t number;
} probe_arguments;

/* What probe_lanes makes of a thread's word. */
typedef struct probe_lanes_row {
    uint32_t shuffled, mirrored, votes, max, neighbour, old_sum;
} probe_lanes_row;

/* What probe_arithmetic makes of x, y and z, read as bits or as floats. */
typedef struct probe_arithmetic_row {
    int32_t dot, bits, round_to_int;
    uint32_t picked, packed;
    float half, fma_f32, maximum, absolute, exp, log, rsqrt, reciprocal, x16[2], x16_nan;
} probe_arithmetic_row;

typedef struct probe_mailbox {
    float reply[4];
    uint32_t question, answer;
} probe_mailbox;

enum probe_mma_flags { PROBE_TRANSPOSED = 1 };

enum probe_mistake {
    PROBE_DIVERGENT_BARRIER,
    PROBE_DIVERGENT_SHUFFLES,
    PROBE_MISALIGNED_COPY,
    PROBE_COPY_PAST_SHARED,
    PROBE_MISALIGNED_MATRIX,
    PROBE_MISSING_WAIT,
    PROBE_MISSING_BARRIER,
};

#endif
