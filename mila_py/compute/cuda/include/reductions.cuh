// Reductions over a warp, a block and the grid. Each has a fixed order, so results repeat exactly.
// A block must be whole warps, and every one of its threads must make the call.
#pragma once
#include "vectors.cuh"

constexpr int WARP = 32;
constexpr int MOST_THREADS = 512;
constexpr unsigned ALL_LANES = 0xffffffffu;

struct Add {
    template <class V> INLINE V operator()(V a, V b) const { return a + b; }
};

// Passes over a NaN.
struct Larger {
    template <int N> INLINE Vec<N> operator()(Vec<N> a, Vec<N> b) const {
        return map([](float p, float q) { return fmaxf(p, q); }, a, b);
    }
};

INLINE int thread_in_block() { return threadIdx.y * blockDim.x + threadIdx.x; }

// Combines the lanes whose numbers differ only in the bits from `low` up to, but not including,
// `high`: both powers of two. If `combine` is commutative, all of them get the same result.
template <int N, class Combine>
INLINE Vec<N> across_lanes(Vec<N> value, int low, int high, Combine combine,
                           unsigned lanes = ALL_LANES) {
    _Pragma("unroll 1") for (int bit = low; bit < high; bit *= 2)
        value = combine(value, map([=](float x) { return __shfl_xor_sync(lanes, x, bit); }, value));
    return value;
}

template <int N, class Combine> INLINE Vec<N> across_warp(Vec<N> value, Combine combine) {
    UNROLL for (int bit = 1; bit < WARP; bit *= 2)
        value = combine(value,
                        map([=](float x) { return __shfl_xor_sync(ALL_LANES, x, bit); }, value));
    return value;
}

// Each warp holds `keep` values, in its first lanes. Gives every thread value `which`, combined
// over `count` warps from `first`.
template <int MOST_KEPT, int N, class Combine>
INLINE Vec<N> across_warps(Vec<N> value, int keep, int which, int first, int count,
                           Combine combine) {
    __shared__ Vec<N> slots[MOST_THREADS / WARP * MOST_KEPT];
    const int thread = thread_in_block();
    __syncthreads();  // An earlier reduction may still be reading the slots.
    if (thread % WARP < keep) slots[thread / WARP * keep + thread % WARP] = value;
    __syncthreads();
    value = slots[first * keep + which];
    // Left alone, the compiler unrolls this 16 times over, for a count that is usually 2 to 8.
    _Pragma("unroll 2") for (int warp = first + 1; warp < first + count; ++warp)
        value = combine(value, slots[warp * keep + which]);
    return value;
}

template <int N> INLINE Vec<N> block_sum(Vec<N> value) {
    const int warps = blockDim.x * blockDim.y / WARP;
    return across_warps<1>(across_warp(value, Add()), 1, 0, 0, warps, Add());
}

// Sums `value` over the grid within one launch: blocks leave their sums in `partials`, and the
// last to arrive adds them up. True in the one thread that then holds the total. `ticket` starts
// at 0 and is left at 0.
template <int N> INLINE bool grid_sum(Vec<N>& value, float* partials, unsigned* ticket) {
    __shared__ bool is_last;
    const int thread = thread_in_block();
    value = block_sum(value);
    if (thread == 0) {
        UNROLL for (int i = 0; i < N; ++i) __stcg(partials + blockIdx.x * N + i, value[i]);
        __threadfence();  // The sums must be visible before the ticket is.
        is_last = atomicInc(ticket, gridDim.x - 1) == gridDim.x - 1;
        __threadfence();
    }
    __syncthreads();
    if (!is_last) return false;
    value = 0.f;
    for (int block = thread; block < gridDim.x; block += blockDim.x * blockDim.y)
        UNROLL for (int i = 0; i < N; ++i) value[i] += __ldcg(partials + block * N + i);
    value = block_sum(value);
    return thread == 0;
}
