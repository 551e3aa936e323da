/* How far results are from what is expected. A NaN in the results makes each of these NaN. */
#ifndef MR_TESTS_SUPPORT_METRICS_H
#define MR_TESTS_SUPPORT_METRICS_H

#include <stddef.h>

double largest_difference(const float *got, const float *expected, size_t count);
/* |got - expected| / |expected|, in the Euclidean norm; 0 if they are equal. */
double relative_error(const float *got, const float *expected, size_t count);
/* KL(softmax(expected) || softmax(got)), in nats. */
double kl_divergence(const float *got, const float *expected, size_t count);
/* Sorts `values`. */
double median(double *values, size_t count);

#endif
