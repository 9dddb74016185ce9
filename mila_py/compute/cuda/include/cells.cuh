// The skeleton of a kernel that reduces nothing, but must know which row it is in.
#pragma once
#include "elementwise.cuh"

// One pack of one row.
template <int N> struct Cell {
    i64 row, pack, packs;

    // The same columns in any row of a tensor of this width.
    INLINE At<N> in_row(i64 other) const { return {(other * packs + pack) * N}; }
    INLINE At<N> here() const { return in_row(row); }
};

// Calls body(Cell<N>) for each pack of `size` elements in rows of `width`, a multiple of N.
// Threads run on from one row into the next, so none idles whatever the width.
template <int N, class Body> INLINE void for_each_cell(i64 size, i64 width, Body body) {
    const u64 packs = u64(width) / N;
    for_each_pack<1>(u64(size) / N, [&](At<1> at) {
        const u64 row = at.offset / packs;
        body(Cell<N>{i64(row), i64(at.offset - row * packs), i64(packs)});
    });
}
