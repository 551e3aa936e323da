/* pico with BF16 weights, made from the files in models/pico. */
#ifndef MR_TESTS_SUPPORT_PICO_BF16_H
#define MR_TESTS_SUPPORT_PICO_BF16_H

#include "model/model.h"

/* Every tensor that is not F32 is dequantised and rounded to BF16. The goldens label these weights
 * "IQ3_S_as_BF16". Any failure fails the test. */
mr_model *pico_bf16_open(void);

#endif
