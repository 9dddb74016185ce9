// A row's maximum and its sum of exp(x - maximum), from one pass over the row.
#pragma once
#include "rows.cuh"

// __expf loses accuracy in proportion to |x|, which for x <= 0 is where the result is negligible.
template <int N> INLINE Vec<N> exp_of_negative(Vec<N> x) {
    return map([](float value) { return __expf(value); }, x);
}

struct Exponentials {
    // The lowest finite float: minus infinity would give NaN against elements of minus infinity.
    float maximum = -3.402823466e38f;
    float total = 0.f;

    // fmaxf passes over a NaN, which reaches the total instead.
    template <int N> INLINE void add(Vec<N> values) {
        float largest = maximum;
        UNROLL for (int i = 0; i < N; ++i) largest = fmaxf(largest, values[i]);
        raise_to(largest);
        total += sum(exp_of_negative(values - maximum));
    }

    // To be called by the whole block. Each thread then has its row's figures.
    template <class R> INLINE void finish(const R& row) {
        raise_to(row.max(maximum));
        total = row.sum(total);
    }

    INLINE void raise_to(float larger) {
        if (larger > maximum) total *= __expf(maximum - larger);
        maximum = larger;
    }
};
