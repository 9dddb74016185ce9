// What losses share: reducing the rows' losses in the same launch, and the gradient of that.
#pragma once
#include "rows.cuh"

enum Reduction { MEAN, SUM, NONE };

struct LossSum {
    int reduction;
    float* output;
    Vec<2> sums = 0.f;  // Of the weighted losses, and of the weights.

    template <class R> INLINE void add(const R& row, float weighted_loss, float weight) {
        if (reduction == NONE) row.store_statistic(output, weighted_loss);
        else if (row.leads()) sums += vec(weighted_loss, weight);
    }

    // To be called by the whole grid, after its last row.
    INLINE void finish(float* partials, unsigned* ticket, float* total_weight) {
        if (reduction == NONE || !grid_sum(sums, partials, ticket)) return;
        *output = reduction == SUM ? sums[0] : sums[1] == 0.f ? 0.f : sums[0] / sums[1];
        if (total_weight) *total_weight = sums[1];
    }
};

// The derivative of the caller's objective by the sum of the rows' weighted losses.
INLINE float sum_gradient(int reduction, const float* output_grad, float factor,
                          const float* total_weight) {
    if (output_grad) factor *= *output_grad;
    if (reduction != MEAN) return factor;
    const float total = *total_weight;
    return total == 0.f ? 0.f : factor / total;
}

// The derivative of the caller's objective by a row's weighted loss.
template <class R>
INLINE float loss_gradient(const R& row, int reduction, const float* output_grad, float factor,
                           const float* total_weight) {
    if (reduction != NONE) return sum_gradient(reduction, output_grad, factor, total_weight);
    return output_grad ? factor * row.load_statistic(output_grad) : factor;
}
