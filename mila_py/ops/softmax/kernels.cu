// Softmax. See reference.py for the formulas.
#include "exponentials.cuh"

// variants: T; LAYOUT
template <class T, int LAYOUT>
__global__ void __launch_bounds__(MOST_THREADS, 2)
softmax_forward(i64 rows, i64 width, i64 inner, const T* __restrict__ x, T* __restrict__ y,
                float* __restrict__ maxima, float* __restrict__ reciprocal_sums) {
    Row<T, LAYOUT> row(rows, width, inner);
    const auto xs = row.read(x);
    Exponentials powers;
    row.each([&](auto at) { powers.add(xs[at]); });
    powers.finish(row);
    const float reciprocal_sum = 1.f / powers.total;
    row.store_statistic(maxima, powers.maximum);
    row.store_statistic(reciprocal_sums, reciprocal_sum);
    row.each([&](auto at) {
        row.store(y, at, exp_of_negative(xs[at] - powers.maximum) * reciprocal_sum);
    });
}

// variants: T; LAYOUT
template <class T, int LAYOUT>
__global__ void __launch_bounds__(MOST_THREADS, 2)
softmax_backward(i64 rows, i64 width, i64 inner, const T* __restrict__ x, const T* __restrict__ dy,
                 T* __restrict__ dx, const float* __restrict__ maxima,
                 const float* __restrict__ reciprocal_sums) {
    Row<T, LAYOUT> row(rows, width, inner);
    const auto xs = row.read(x), dys = row.read(dy);
    const float maximum = row.load_statistic(maxima);
    const float reciprocal_sum = row.load_statistic(reciprocal_sums);
    const auto y = [&](auto at) { return exp_of_negative(xs[at] - maximum) * reciprocal_sum; };
    float mean = 0.f;
    row.each([&](auto at) { mean = dot(y(at), dys[at], mean); });
    mean = row.sum(mean);
    row.each([&](auto at) { row.store(dx, at, y(at) * (dys[at] - mean)); });
}
