// One pass of a stable radix sort of tokens by id. A block takes a tile of neighbouring tokens,
// and has a thread for each value of the digit.
#include "reductions.cuh"

struct Tile { i64 start, stop; };

INLINE Tile my_tile(i64 tokens) {
    const i64 size = (unsigned(tokens) + gridDim.x - 1) / gridDim.x;
    return {blockIdx.x * size, min((blockIdx.x + 1) * size, tokens)};
}

INLINE unsigned key_of(int id, unsigned vocab_size) { return min(unsigned(id), vocab_size); }

// The sum of `value` over the threads before this one.
INLINE int sum_before(int value) {
    __shared__ int totals[WARP];
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    int through = value;
    UNROLL for (int step = 1; step < WARP; step *= 2) {
        const int earlier = __shfl_up_sync(ALL_LANES, through, step);
        if (lane >= step) through += earlier;
    }
    if (lane == WARP - 1) totals[warp] = through;
    __syncthreads();
    _Pragma("unroll 1") for (int other = 0; other < warp; ++other) through += totals[other];
    return through - value;
}

// variants: DIGITS = 512
template <int DIGITS>
__global__ void __launch_bounds__(DIGITS, 1)
count_digits(i64 tokens, unsigned vocab_size, int shift, int* __restrict__ counts,
             const int* __restrict__ keys) {
    __shared__ int found[DIGITS];
    const Tile tile = my_tile(tokens);
    found[threadIdx.x] = 0;
    __syncthreads();
    _Pragma("unroll 1") for (i64 n = tile.start + threadIdx.x; n < tile.stop; n += DIGITS)
        atomicAdd(&found[(key_of(keys[n], vocab_size) >> shift) % DIGITS], 1);
    __syncthreads();
    counts[blockIdx.x * DIGITS + threadIdx.x] = found[threadIdx.x];
}

// variants: DIGITS = 512
template <int DIGITS>
__global__ void __launch_bounds__(DIGITS, 1)
sort_by_digit(i64 tokens, unsigned vocab_size, int shift, const int* __restrict__ counts,
              const int* __restrict__ keys, const int* __restrict__ places,
              int* __restrict__ sorted_keys, int* __restrict__ sorted_places) {
    // A token goes after all those with a lower digit, and those with its own in earlier tiles.
    __shared__ int next_slot[DIGITS];
    int total = 0, in_earlier_tiles = 0;
    _Pragma("unroll 8") for (int other = 0; other < gridDim.x; ++other) {
        const int count = counts[other * DIGITS + threadIdx.x];
        total += count;
        in_earlier_tiles += other < blockIdx.x ? count : 0;
    }
    next_slot[threadIdx.x] = sum_before(total) + in_earlier_tiles;

    const Tile tile = my_tile(tokens);
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    _Pragma("unroll 1") for (i64 first = tile.start; first < tile.stop; first += DIGITS) {
        const i64 n = first + threadIdx.x;
        const bool inside = n < tile.stop;
        const unsigned key = inside ? key_of(keys[n], vocab_size) : 0;
        const unsigned digit = inside ? (key >> shift) % DIGITS : DIGITS;
        const unsigned alike = __match_any_sync(ALL_LANES, digit);
        const int rank = __popc(alike & ((1u << lane) - 1));
        // Warps take their slots in turn, which keeps equal digits in order.
        const int turns = min(i64(DIGITS), tile.stop - first + WARP - 1) / WARP;
        int slot = 0;
        _Pragma("unroll 1") for (int turn = 0; turn < turns; ++turn) {
            __syncthreads();
            if (turn == warp && inside && rank == 0) {
                slot = next_slot[digit];
                next_slot[digit] = slot + __popc(alike);
            }
        }
        slot = __shfl_sync(ALL_LANES, slot, __ffs(alike) - 1) + rank;
        if (inside) sorted_keys[slot] = key, sorted_places[slot] = shift ? places[n] : int(n);
    }
}
