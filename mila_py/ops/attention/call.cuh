// What every attention kernel is told about a call, and which keys its queries see.
#pragma once
#include "reductions.cuh"

constexpr int WARPS = 4;
constexpr int THREADS = WARPS * WARP;
// Where a running maximum starts. From −∞, a masked score would give NaN.
constexpr float LOWEST = -3.4028234e38f;

// A row's valid tokens. Its first is at position `start`, and sees `shift` cached keys before it.
struct Place { int start, length, shift; };

struct Call {
    int tokens, heads, kv_heads, head_dim;
    int width;        // Of a head in scratch and in the cache: head_dim, then zeros to a multiple of 8.
    int back, ahead;  // How many tokens before and after its own a query sees.
    int capacity;     // Of the cache; 0 if there is none.
    const int* lengths;
    const int* positions;

    INLINE int length(int row) const { return lengths ? max(0, min(tokens, lengths[row])) : tokens; }

    // A row that the cache cannot hold has no valid tokens.
    INLINE Place place(int row) const {
        const int start = positions ? positions[row] : 0, count = length(row);
        const bool fits = capacity == 0 || (start >= 0 && start <= capacity - count);
        return fits && count ? Place{start, count, min(start, back)} : Place{0, 0, 0};
    }

    // A head's number among all those in the cache. Value heads follow the key heads.
    INLINE i64 cached(int row, int position, int head) const {
        return (i64(row) * 2 * kv_heads + head) * capacity + position;
    }
};

// In a kernel whose parameters begin with the fields.
#define THIS_CALL \
    Call { tokens, heads, kv_heads, head_dim, width, back, ahead, capacity, lengths, positions }
