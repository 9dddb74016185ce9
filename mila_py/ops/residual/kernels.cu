// The vector add.
#include "elementwise.cuh"

// Not __restrict__, because y may be a or b.
// variants: T; ALIGNED
template <class T, bool ALIGNED>
__global__ void residual_forward(i64 size, const T* a, const T* b, T* y, float scale) {
    for_each_pack<PACK<T, ALIGNED>>(size, [&](auto at) {
        at.store(y, at.load(a) + scale * at.load(b));
    });
}

// variants: T; ALIGNED
template <class T, bool ALIGNED>
__global__ void residual_backward(i64 size, const T* __restrict__ dy, T* __restrict__ da,
                                  T* __restrict__ db, float scale) {
    for_each_pack<PACK<T, ALIGNED>>(size, [&](auto at) {
        const auto grad = at.load(dy);
        if (da) at.store(da, grad);
        if (db) at.store(db, scale * grad);
    });
}
