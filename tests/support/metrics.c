/* Error measures over arrays of floats. */
#include "support/metrics.h"

#include <math.h>
#include <stdlib.h>

double largest_difference(const float *got, const float *expected, size_t count) {
    double largest = 0;
    for (size_t i = 0; i < count; i++) {
        double difference = fabs((double)got[i] - expected[i]);
        if (isnan(difference))
            return NAN;
        largest = fmax(largest, difference);
    }
    return largest;
}

double relative_error(const float *got, const float *expected, size_t count) {
    double error = 0;
    double size = 0;
    for (size_t i = 0; i < count; i++) {
        double difference = (double)got[i] - expected[i];
        error += difference * difference;
        size += (double)expected[i] * expected[i];
    }
    return error == 0 ? 0 : sqrt(error / size);
}

static double log_sum_exp(const float *logits, size_t count) {
    double highest = -INFINITY;
    double total = 0;
    for (size_t i = 0; i < count; i++)
        highest = fmax(highest, logits[i]);
    for (size_t i = 0; i < count; i++)
        total += exp(logits[i] - highest);
    return highest + log(total);
}

double kl_divergence(const float *got, const float *expected, size_t count) {
    double got_total = log_sum_exp(got, count);
    double expected_total = log_sum_exp(expected, count);
    double divergence = 0;
    for (size_t i = 0; i < count; i++) {
        double log_chance = expected[i] - expected_total;
        divergence += exp(log_chance) * (log_chance - (got[i] - got_total));
    }
    return divergence;
}

static int compare(const void *left, const void *right) {
    double a = *(const double *)left;
    double b = *(const double *)right;
    return (a > b) - (a < b);
}

double median(double *values, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (isnan(values[i]))
            return NAN;
    qsort(values, count, sizeof *values, compare);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}
