// Dense matrices by the rows of a decode pass.
#include "dot.h"

MR_KERNEL(project, DOT_THREADS, 8, mr_k_project) {
    int block = block_x(), which = 0;
    while (which < MR_K_MATRICES && block >= (int)a.products[which].blocks)
        block -= a.products[which++].blocks;
    if (which == MR_K_MATRICES) {
        only_draws_ahead(a.ahead, block_x() - block, DOT_THREADS);
        return;
    }
    const mr_k_product &product = a.products[which];
    WarpRows rows(product, product.matrix.data, block);
    warm_inputs(product, a.in, FIRST_ROWS, a.rows);
    if (a.inject && rows.count > 0 && lane_id() < (int)a.rows * MR_STREAMS) {
        prefetch_near(a.out + lane_id() * a.out_stride + rows.first);
        prefetch_near(a.inject);
    }
    rows.multiply(a.in, FIRST_ROWS, a.rows, [&](int input, int row, float sum, int lane) {
        if (a.inject) {
            int stream = input * MR_STREAMS + lane;
            float *to = a.out + stream * a.out_stride + row;
            *to = fused(a.inject[stream], sum, *to);
        } else if (lane == 0) {
            a.out[input * a.out_stride + product.column + row] = sum;
        }
    });
}
