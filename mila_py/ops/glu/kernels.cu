// The gated linear unit. x is taken as rows of the output's width: a gate, its up, the next gate.
#include "cells.cuh"
#include "../activation/functions.cuh"

// variants: T; ALIGNED
template <class T, bool ALIGNED>
__global__ void __launch_bounds__(512, 2)
glu_forward(i64 size, i64 width, int function, float slope, const T* __restrict__ x,
            T* __restrict__ y) {
    constexpr int N = PACK<T, ALIGNED>;
    for_each_cell<N>(size, width, [&](Cell<N> cell) {
        const Vec<N> gate = cell.in_row(2 * cell.row).load(x);
        const Vec<N> up = cell.in_row(2 * cell.row + 1).load(x);
        cell.here().store(y, value_and_gradient(function, slope, gate, {1.f}).value * up);
    });
}

// variants: T; ALIGNED
template <class T, bool ALIGNED>
__global__ void __launch_bounds__(512, 2)
glu_backward(i64 size, i64 width, int function, float slope, const T* __restrict__ x,
             const T* __restrict__ dy, T* __restrict__ dx) {
    constexpr int N = PACK<T, ALIGNED>;
    for_each_cell<N>(size, width, [&](Cell<N> cell) {
        const At<N> gate = cell.in_row(2 * cell.row), up = cell.in_row(2 * cell.row + 1);
        const Vec<N> grad = cell.here().load(dy);
        const Activated<N> f = value_and_gradient(function, slope, gate.load(x), grad * up.load(x));
        gate.store(dx, f.gradient);
        up.store(dx, grad * f.value);
    });
}
