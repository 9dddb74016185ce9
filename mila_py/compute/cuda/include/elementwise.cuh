// The skeleton of an elementwise kernel. Nothing is reused, so wide loads are all there is to it.
#pragma once
#include "vectors.cuh"

// N neighbouring elements of any tensor.
template <int N> struct At {
    i64 offset;

    template <class T> INLINE Vec<N> load(const T* tensor) const {
        return ::load<N>(tensor + offset);
    }
    template <class T> INLINE void store(T* tensor, Vec<N> value) const {
        ::store(tensor + offset, value);
    }
};

// Calls body(At<N>) for each whole pack of `size` elements, and body(At<1>) for those left over.
template <int N, class Body> INLINE void for_each_pack(i64 size, Body body) {
    const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    const i64 threads = i64(gridDim.x) * blockDim.x;
    const i64 whole = size & ~i64(N - 1);
    _Pragma("unroll 1") for (i64 i = thread * N; i < whole; i += threads * N) body(At<N>{i});
    if (N > 1 && whole + thread < size) body(At<1>{whole + thread});
}
