// y = x Wᵀ + bias for an x of few rows, such as a decoded token. W is plain or quantised.
//
// The time goes into reading W. So each warp streams a few rows of W, a group to each lane, and
// never holds them as floats. A block works in three steps:
//
//   stage_input    copies a tile of x's columns into shared memory, as FP32
//   accumulate     adds one group of each of the warp's rows of W, times x, to a lane's sums
//   write_output   adds up the lanes' sums, adds the bias and stores y
//
// The kernel can also do the RMSNorm that comes before it. A row's rstd is a common factor:
//
//   (x · rstd · g) Wᵀ = rstd · ((x · g) Wᵀ)
//
// So stage_input stages x · g and sums the squares as it goes, and write_output applies rstd.
#include "reductions.cuh"
#include "weight_rows.cuh"

// The rows of W for each warp. With fewer, reading x from shared memory would limit the speed.
constexpr int OUTPUTS = 4;
constexpr int QUAD = 4;  // The floats in one access to shared memory.
constexpr int MOST_WARPS = 8;

extern __shared__ float4 staged_quads[];

// For each group of COLUMNS columns, that group of each of x's ROWS rows. Groups are an odd number
// of quads apart, which puts those that neighbouring lanes read into different banks.
template <int COLUMNS, int ROWS> struct Staged {
    static constexpr int QUADS = COLUMNS / QUAD;

    static INLINE float4& at(unsigned group, int row, unsigned quad) {
        return staged_quads[group * (ROWS * QUADS | 1) + row * QUADS + quad];
    }

    // `column` counts from the start of the tile.
    template <int N> static INLINE void put(int row, unsigned column, Vec<N> v) {
        UNROLL for (int i = 0; i < N; i += QUAD)
            at(column / COLUMNS, row, (column % COLUMNS + i) / QUAD) =
                make_float4(v[i], v[i + 1], v[i + 2], v[i + 3]);
    }
};

// An RMSNorm with no bias. With an `addend`, it is the norm of x + addend_scale · addend.
template <class T> struct Norm {
    const T* weight;  // Null if there is no norm.
    float epsilon, unit_offset;
    const T* addend;
    float addend_scale;
    T* sum;  // Null in all but one of the blocks that have the same rows of x.
};

// Each warp's sum of squares, for each row of x.
template <int ROWS> using Squares = float[ROWS][MOST_WARPS];

// `count` columns from `first` on, with zeros past the ends of x. Its rows must be aligned.
template <int COLUMNS, int ROWS, class T>
INLINE void stage_input(const T* x, int rows, unsigned inputs, unsigned first, unsigned count,
                        const Norm<T>& norm, Squares<ROWS>& squares) {
    constexpr int N = PACK<T, true>, AT_ONCE = 2;  // Packs whose loads a thread waits for together.
    const unsigned packs = count / N;
    _Pragma("unroll 1") for (int row = 0; row < ROWS; ++row) {
        const unsigned valid = row < rows ? min(count, inputs - first) / N : 0;
        const i64 start = i64(row) * (inputs / N) + first / N;
        Vec<1> own = 0.f;
        _Pragma("unroll 1")
        for (unsigned top = threadIdx.x; top < packs; top += AT_ONCE * blockDim.x) {
            Pack<T, N> xs[AT_ONCE] = {}, addends[AT_ONCE] = {}, weights[AT_ONCE] = {};
            UNROLL for (int i = 0; i < AT_ONCE; ++i) {
                const unsigned pack = top + i * blockDim.x;
                if (pack >= valid) continue;
                xs[i].read(x + (start + pack) * N);
                if (norm.addend) addends[i].read(norm.addend + (start + pack) * N);
                if (norm.weight) weights[i].read(norm.weight + (first / N + pack) * N);
            }
            UNROLL for (int i = 0; i < AT_ONCE; ++i) {
                const unsigned pack = top + i * blockDim.x;
                if (pack >= packs) continue;
                if (norm.addend) {
                    xs[i] = Pack<T, N>(xs[i].widened() + addends[i].widened() * norm.addend_scale);
                    if (pack < valid && norm.sum) xs[i].write(norm.sum + (start + pack) * N);
                }
                Vec<N> values = xs[i].widened();
                if (norm.weight) {
                    own[0] = dot(values, values, own[0]);
                    values *= weights[i].widened() + norm.unit_offset;
                }
                Staged<COLUMNS, ROWS>::put(row, pack * N, values);
            }
        }
        if (!norm.weight) continue;
        own = across_warp(own, Add());
        float& total = squares[row][threadIdx.x / WARP];
        if (threadIdx.x % WARP == 0) total = first ? total + own[0] : own[0];
    }
}

// The same for any rows, and with no norm.
template <int COLUMNS, int ROWS, class T>
INLINE void stage_unaligned(const T* x, int rows, unsigned inputs, unsigned first, unsigned count) {
    _Pragma("unroll 1") for (int row = 0; row < ROWS; ++row)
        _Pragma("unroll 1")
        for (unsigned at = threadIdx.x * QUAD; at < count; at += blockDim.x * QUAD) {
            Vec<QUAD> values = 0.f;
            UNROLL for (int i = 0; i < QUAD; ++i)
                if (row < rows && first + at + i < inputs)
                    values[i] = widen(x[i64(row) * inputs + first + at + i]);
            Staged<COLUMNS, ROWS>::put(row, at, values);
        }
}

// A lane's sum for row r of x and the warp's output o is sums[r · OUTPUTS + o].
template <int COLUMNS, int ROWS, class Loaded>
INLINE void accumulate(const Loaded (&weights)[OUTPUTS], unsigned staged_group,
                       Vec<ROWS * OUTPUTS>& sums) {
    Vec<ROWS * OUTPUTS> unscaled = 0.f;
    UNROLL for (int quad = 0; quad < COLUMNS / QUAD; ++quad) {
        Vec<QUAD> x[ROWS];
        UNROLL for (int r = 0; r < ROWS; ++r) {
            const float4 v = Staged<COLUMNS, ROWS>::at(staged_group, r, quad);
            x[r] = vec(v.x, v.y, v.z, v.w);
        }
        UNROLL for (int o = 0; o < OUTPUTS; ++o) {
            Vec<QUAD> levels;
            UNROLL for (int i = 0; i < QUAD; ++i) levels[i] = weights[o].level(quad * QUAD + i);
            UNROLL for (int r = 0; r < ROWS; ++r)
                unscaled[r * OUTPUTS + o] = dot(levels, x[r], unscaled[r * OUTPUTS + o]);
        }
    }
    UNROLL for (int i = 0; i < ROWS * OUTPUTS; ++i)
        sums[i] = fmaf(unscaled[i], weights[i % OUTPUTS].scale(), sums[i]);
}

// Lane i stores sum i, times factor(row). `first` is the warp's first output.
template <int N, class T, class Factor>
INLINE void write_output(Vec<N> sums, int rows, unsigned outputs, unsigned first, Factor factor,
                         const T* bias, T* y) {
    sums = across_warp(sums, Add());
    const int lane = threadIdx.x % WARP, row = lane / OUTPUTS;
    float sum = sums[0];
    UNROLL for (int i = 1; i < N; ++i) sum = lane == i ? sums[i] : sum;
    const unsigned output = first + lane % OUTPUTS;
    if (row >= rows || output >= outputs) return;
    sum *= factor(row);
    y[i64(row) * outputs + output] = narrow<T>(bias ? sum + widen(bias[output]) : sum);
}

// A block takes ROWS rows of x. Blocks that share rows of W are neighbours, so that all but one
// find them in cache. `tile` groups are staged at a time: all, or a multiple of IN_FLIGHT · WARP.
// `sum` is written only if there is an `addend`.
// variants: T; BITS = 4 | 8 | 0; ROWS = 1 | 4
template <class T, int BITS, int ROWS>
__global__ void __launch_bounds__(MOST_WARPS * WARP, ROWS == 1 ? 2 : 1)
linear_few_rows(int rows, unsigned inputs, unsigned outputs, unsigned tile, const T* __restrict__ x,
                const void* __restrict__ weight, const T* __restrict__ bias, T* __restrict__ y,
                const T* __restrict__ norm_weight, float epsilon, float unit_offset,
                const T* __restrict__ addend, float addend_scale, T* __restrict__ sum) {
    using Row = WeightRow<T, BITS>;
    constexpr int COLUMNS = Row::COLUMNS, IN_FLIGHT = Row::IN_FLIGHT, AHEAD = IN_FLIGHT - 1;
    __shared__ Squares<ROWS> squares;
    const unsigned batches = ROWS == 1 ? 1 : (rows + ROWS - 1) / ROWS, lane = threadIdx.x % WARP;
    const unsigned warps = blockDim.x / WARP;
    const unsigned first_output = (blockIdx.x / batches * warps + threadIdx.x / WARP) * OUTPUTS;
    const int first_row = blockIdx.x % batches * ROWS;
    const i64 start = i64(first_row) * inputs;
    x += start, y += i64(first_row) * outputs;
    rows = min(rows - first_row, ROWS);
    const Norm<T> norm{norm_weight, epsilon, unit_offset, addend ? addend + start : nullptr,
                       addend_scale, blockIdx.x < batches ? sum + start : nullptr};

    const unsigned groups = (inputs + COLUMNS - 1) / COLUMNS;
    Row unread[OUTPUTS];
    UNROLL for (int o = 0; o < OUTPUTS; ++o) {
        unread[o] = Row::of(weight, groups, min(first_output + o, outputs - 1));
        unread[o].skip(lane);
    }
    // A lane asks for its next groups before it works on those that it has, or waits for x. Sets of
    // registers take turns: with one and a copy, the compiler moves the loads to the end.
    typename Row::Loaded sets[IN_FLIGHT][OUTPUTS] = {};
    const auto read_ahead = [&](int set, unsigned group) {
        UNROLL for (int o = 0; o < OUTPUTS; ++o) {
            if (group < groups) sets[set][o] = unread[o].first_group();
            unread[o].skip(WARP);
        }
    };
    UNROLL for (int set = 0; set < AHEAD; ++set) read_ahead(set, lane + set * WARP);

    Vec<ROWS * OUTPUTS> sums = 0.f;
    const bool is_aligned = u64(x) % 16 == 0 && inputs % PACK<T, true> == 0;
    _Pragma("unroll 1") for (unsigned first = 0; first < groups; first += tile) {
        const unsigned count = min(tile, groups - first);
        const unsigned column = first * COLUMNS, columns = count * COLUMNS;
        if (first) __syncthreads();
        if (is_aligned) stage_input<COLUMNS, ROWS>(x, rows, inputs, column, columns, norm, squares);
        else stage_unaligned<COLUMNS, ROWS>(x, rows, inputs, column, columns);
        __syncthreads();
        _Pragma("unroll 1") for (unsigned top = lane; top < count; top += IN_FLIGHT * WARP)
            UNROLL for (int set = 0; set < IN_FLIGHT; ++set) {
                const unsigned group = top + set * WARP;
                read_ahead((set + AHEAD) % IN_FLIGHT, first + group + AHEAD * WARP);
                if (group < count) accumulate<COLUMNS, ROWS>(sets[set], group, sums);
            }
    }
    const auto rstd = [&](int row) {
        if (!norm.weight) return 1.f;
        float total = 0.f;
        _Pragma("unroll 1") for (unsigned w = 0; w < warps; ++w) total += squares[row][w];
        return rsqrtf(total / inputs + norm.epsilon);
    };
    write_output(sums, rows, outputs, first_output, rstd, bias, y);
}
