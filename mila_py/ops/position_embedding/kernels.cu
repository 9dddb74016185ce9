// The learned position embedding. See op.py for how backward is split.
#include "cells.cuh"

constexpr i64 NOWHERE = -1;

// A token's row of the table; NOWHERE if it is padding or out of range.
INLINE i64 position_of(i64 b, i64 t, i64 limit, const int* lengths, const int* positions,
                       int* flag) {
    if (lengths && t >= lengths[b]) return NOWHERE;
    const i64 position = t + (positions ? positions[b] : 0);
    if (0 <= position && position < limit) return position;
    *flag = 1;
    return NOWHERE;
}

// y may be x, so neither is __restrict__.
// variants: T; ALIGNED
template <class T, bool ALIGNED>
__global__ void __launch_bounds__(512, 2)
position_embedding_forward(i64 size, i64 width, int tokens, i64 limit,
                           const int* __restrict__ lengths, const int* __restrict__ positions,
                           int* flag, const T* x, const T* __restrict__ weight, T* y) {
    constexpr int N = PACK<T, ALIGNED>;
    for_each_cell<N>(size, width, [&](Cell<N> cell) {
        Vec<N> value = cell.here().load(x);
        const i64 b = cell.row / tokens;
        const i64 position = position_of(b, cell.row - b * tokens, limit, lengths, positions, flag);
        if (position != NOWHERE) value += cell.in_row(position).load(weight);
        cell.here().store(y, value);
    });
}

// A cell's row is its slot.
// variants: T,G = data_and_parameters; ALIGNED
template <class T, class G, bool ALIGNED>
__global__ void __launch_bounds__(512, 2)
position_embedding_backward(i64 size, i64 width, int tokens, i64 limit,
                            const int* __restrict__ lengths, const int* __restrict__ positions,
                            int* flag, const T* __restrict__ dy, i64 rows, T* __restrict__ dx,
                            G* __restrict__ dweight) {
    constexpr int N = PACK<T, ALIGNED>;
    for_each_cell<N>(size, width, [&](Cell<N> cell) {
        // One walk over the batch for each position in the slot, which also finds the next.
        for (i64 current = NOWHERE, following; current < limit; current = following) {
            following = limit;
            Vec<N> total = 0.f;
            _Pragma("unroll 1") for (i64 b = 0; b < rows; ++b) {
                i64 t = cell.row - (positions ? positions[b] % tokens : 0);
                t += t < 0 ? tokens : t >= tokens ? -tokens : 0;
                const i64 position = position_of(b, t, limit, lengths, positions, flag);
                if (position > current) following = min(following, position);
                if (position != current) continue;
                const At<N> at = cell.in_row(b * tokens + t);
                const Vec<N> grad = at.load(dy);
                if (dx) at.store(dx, grad);
                total += grad;
            }
            if (current == NOWHERE) continue;
            const At<N> at = cell.in_row(current);
            at.store(dweight, at.load(dweight) + total);
        }
    });
}
