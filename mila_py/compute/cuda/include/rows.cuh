// The skeleton of every row kernel: dealing rows to threads, loading them, reducing over them.
//
//     Row<T, LAYOUT> row(rows, width, inner);
//     auto xs = row.read(x);
//     float total = 0.f;
//     row.each([&](auto at) { total += sum(xs[at]); });
//     float mean = row.sum(total) / row.width;
//
// A kernel that keeps sums across rows has a small grid, and loops `for (; row.more(); row.next())`.
// Declare a kernel `__launch_bounds__(MOST_THREADS, 2)`, which allows it 64 registers, or with 1
// for 128. Given no second number, ptxas picks a target of its own and may spill to reach it.
// row_layout.py chooses the layout and the block. Contiguous rows get blockDim.x threads each and
// blockDim.y share a block; for strided rows it is the other way round, so that loads coalesce.
#pragma once
#include "reductions.cuh"

// VECTOR loads 16 bytes; SCALAR serves odd widths and addresses; STRIDED serves an inner axis.
// A HELD row is read once and stays in registers; a STREAMED one is read again on each pass.
enum Layout {
    VECTOR_HELD, VECTOR_STREAMED, SCALAR_HELD, SCALAR_STREAMED, STRIDED_HELD, STRIDED_STREAMED
};

constexpr int HELD_PER_THREAD = 16;

// One of a thread's packs in a row: its number among them, and its first column.
template <class Index> struct Step {
    int slot;
    Index column;
};

template <bool HELD> struct ColumnIndex { using type = i64; };
template <> struct ColumnIndex<true> { using type = int; };

template <class T, int LAYOUT> struct Row {
    static constexpr bool HELD = LAYOUT % 2 == 0;
    static constexpr bool STRIDED = LAYOUT >= STRIDED_HELD;
    static constexpr int N = PACK<T, (LAYOUT <= VECTOR_STREAMED)>;
    static constexpr int SLOTS = HELD ? HELD_PER_THREAD / N : 1;
    using Index = typename ColumnIndex<HELD>::type;
    using At = Step<Index>;
    using Values = Vec<N>;

    i64 rows, inner;
    Index width;
    i64 number;  // Past the last row, threads load nothing but still join every barrier.
    i64 start;

    INLINE Row(i64 rows, i64 width, i64 inner) : rows(rows), inner(inner), width(width) {
        go_to(i64(blockIdx.x) * together() + group());
    }

    static INLINE int threads() { return STRIDED ? blockDim.y : blockDim.x; }
    static INLINE int lane() { return STRIDED ? threadIdx.y : threadIdx.x; }
    static INLINE int together() { return STRIDED ? blockDim.x : blockDim.y; }
    static INLINE int group() { return STRIDED ? threadIdx.x : threadIdx.y; }

    INLINE bool more() const { return number - group() < rows; }
    INLINE bool live() const { return number < rows; }
    INLINE bool leads() const { return live() && lane() == 0; }
    INLINE void next() { go_to(number + i64(gridDim.x) * together()); }
    INLINE void go_to(i64 row) {
        number = row;
        start = STRIDED ? row / inner * width * inner + row % inner : row * width;
    }
    INLINE i64 offset(At at) const { return start + (STRIDED ? at.column * inner : at.column); }

    // Calls body(at) for each pack that is this thread's in any row.
    template <class Body> INLINE void each_column(Body body) const {
        if constexpr (HELD) {
            int first = lane();
            // Hidden from the compiler, which would work out all sixteen single elements' addresses
            // ahead of a loop over rows, and spill to keep them.
            if constexpr (N == 1) asm volatile("" : "+r"(first));
            UNROLL for (int slot = 0; slot < SLOTS; ++slot) {
                const int column = (slot * threads() + first) * N;
                if (column < width) body(At{slot, column});
            }
        } else {
            _Pragma("unroll 2") for (i64 column = lane() * N; column < width;
                                     column += threads() * N)
                body(At{0, column});
        }
    }

    // Calls body(at) for each pack that is this thread's in the present row.
    template <class Body> INLINE void each(Body body) const {
        if (live()) each_column(body);
    }

    template <class S> struct Input {
        const S* tensor;
        const Row& row;
        Pack<S, N> held[SLOTS];

        INLINE Values operator[](At at) const {
            if constexpr (HELD) return held[at.slot].widened();
            else return load<N>(tensor + row.offset(at));
        }
    };

    // The row of a tensor. All of a held row's loads are issued here, before any is waited for.
    template <class S> INLINE Input<S> read(const S* tensor) const {
        Input<S> input{tensor, *this};
        if constexpr (HELD) each([&](At at) { input.held[at.slot].read(tensor + offset(at)); });
        return input;
    }

    // Writes a + scale * b to the row of `sum`, and gives that row as `read` would.
    INLINE Input<T> write_sum(T* sum, const T* a, const T* b, float scale) const {
        const auto as = read(a), bs = read(b);
        Input<T> input{sum, *this};
        each([&](At at) {
            input.held[at.slot] = Pack<T, N>(as[at] + bs[at] * scale);
            input.held[at.slot].write(sum + offset(at));
        });
        return input;
    }

    template <class S> INLINE void store(S* tensor, At at, Values value) const {
        ::store(tensor + offset(at), value);
    }

    // From a vector with a value for each column, such as a weight.
    template <class S> INLINE Values load_column(const S* vector, At at) const {
        return load<N>(vector + at.column);
    }

    template <class S> struct Columns {
        // Single elements take a register each, and a kernel that loops has none to spare.
        static constexpr bool KEPT = LAYOUT == VECTOR_HELD;
        const S* vector;
        Pack<S, N> held[KEPT ? SLOTS : 1];

        INLINE Values operator[](At at) const {
            if constexpr (KEPT) return held[at.slot].widened();
            else return load<N>(vector + at.column);
        }
    };

    // Like load_column, for a kernel that loops over rows: read once, ahead of the loop.
    template <class S> INLINE Columns<S> read_columns(const S* vector) const {
        Columns<S> columns{vector};
        if constexpr (Columns<S>::KEPT)
            each_column([&](At at) { columns.held[at.slot].read(vector + at.column); });
        return columns;
    }

    // From a tensor with a value for each row.
    INLINE float load_statistic(const float* tensor) const { return live() ? tensor[number] : 0.f; }

    // Does nothing if the tensor is NULL.
    INLINE void store_statistic(float* tensor, float value) const {
        if (tensor && leads()) tensor[number] = value;
    }

    // Gives all of a row's threads the combination of their values.
    template <int M, class Combine> INLINE Vec<M> reduce(Vec<M> value, Combine combine) const {
        if constexpr (STRIDED) {
            const int warps = blockDim.x * blockDim.y / WARP;
            value = across_lanes(value, together(), WARP, combine);
            if (warps == 1) return value;
            return across_warps<WARP>(value, together(), group(), 0, warps, combine);
        } else {
            if (threads() < WARP) return across_lanes(value, 1, threads(), combine);
            const int warps = threads() / WARP;
            value = across_warp(value, combine);
            if (warps == 1) return value;
            return across_warps<1>(value, 1, 0, group() * warps, warps, combine);
        }
    }
    template <int M> INLINE Vec<M> sum(Vec<M> value) const { return reduce(value, Add()); }
    INLINE float sum(float value) const { return sum(Vec<1>(value))[0]; }
    INLINE float max(float value) const { return reduce(Vec<1>(value), Larger())[0]; }
};

// A block's sum over its rows for each column, such as its share of a weight's gradient. It ends
// up in row blockIdx.x of `partials`, for add_partials to finish. NULL partials switch it off.
template <class R> struct ColumnSums {
    using At = typename R::At;
    using Values = typename R::Values;

    float* sums;
    Values held[R::SLOTS];

    INLINE ColumnSums(const R& row, float* partials)
        : sums(partials ? partials + i64(blockIdx.x) * row.width : nullptr) {
        UNROLL for (int slot = 0; slot < R::SLOTS; ++slot) held[slot] = 0.f;
        if (!R::HELD && sums && R::group() == 0)
            row.each_column([&](At at) { store(sums + at.column, Values(0.f)); });
    }

    // To be called from row.each.
    INLINE void add(const R& row, At at, Values value) {
        if constexpr (R::HELD) {
            held[at.slot] += value;
        } else if (sums) {
            if constexpr (R::STRIDED) value = over_live_rows(row, value[0]);
            if (R::group() == 0) store(sums + at.column, load<R::N>(sums + at.column) + value);
        }
    }

    // To be called by the whole block, after its last row.
    INLINE void finish(const R& row) {
        if (!R::HELD || !sums) return;
        __shared__ Values slots[MOST_THREADS];
        UNROLL for (int slot = 0; slot < R::SLOTS; ++slot) {
            Values total = held[slot];
            if (R::together() > 1) {
                __syncthreads();
                slots[R::group() * R::threads() + R::lane()] = total;
                __syncthreads();
                if (R::group() == 0)
                    _Pragma("unroll 1") for (int group = 1; group < R::together(); ++group)
                        total += slots[group * R::threads() + R::lane()];
            }
            const int column = (slot * R::threads() + R::lane()) * R::N;
            if (R::group() == 0 && column < row.width) store(sums + column, total);
        }
    }

    // Strided rows side by side are neighbouring lanes; only the live ones are in the loop.
    static INLINE float over_live_rows(const R& row, float value) {
        const int live = min(row.rows - (row.number - R::group()), i64(R::together()));
        const int first = thread_in_block() % WARP - R::group();
        const unsigned lanes = (ALL_LANES >> (WARP - live)) << first;
        _Pragma("unroll 1") for (int distance = 1; distance < live; distance *= 2) {
            const bool has_partner = R::group() + distance < live;
            const int partner = first + R::group() + (has_partner ? distance : 0);
            const float other = __shfl_sync(lanes, value, partner);
            if (has_partner) value += other;
        }
        return value;
    }
};
