// An activation function. See reference.py for the formulas.
#include "elementwise.cuh"
#include "functions.cuh"

// variants: T; ALIGNED
template <class T, bool ALIGNED>
__global__ void activation_forward(i64 size, int function, float slope, const T* __restrict__ x,
                                   T* __restrict__ y) {
    for_each_pack<PACK<T, ALIGNED>>(size, [&](auto at) {
        at.store(y, value_and_gradient(function, slope, at.load(x), {1.f}).value);
    });
}

// dx may be dy, so neither is __restrict__.
// variants: T; ALIGNED
template <class T, bool ALIGNED>
__global__ void activation_backward(i64 size, int function, float slope, const T* __restrict__ x,
                                    const T* dy, T* dx) {
    for_each_pack<PACK<T, ALIGNED>>(size, [&](auto at) {
        at.store(dx, value_and_gradient(function, slope, at.load(x), at.load(dy)).gradient);
    });
}
