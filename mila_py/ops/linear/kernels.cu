// The bias of a linear layer. The products are cuBLAS's.
#include "vectors.cuh"

// A block's threads: a warp reads neighbouring packs of one row, and the warps take turns at rows.
constexpr int ACROSS = 32, DOWN = 8;

// Starts every row of y as the bias. The product is then added to it in FP32 and rounded once.
// variants: T; ALIGNED
template <class T, bool ALIGNED>
__global__ void linear_spread_bias(i64 rows, i64 width, const T* __restrict__ bias,
                                   T* __restrict__ y) {
    constexpr int N = PACK<T, ALIGNED>;
    const i64 column = (i64(blockIdx.x) * ACROSS + threadIdx.x) * N;
    if (column >= width) return;
    Pack<T, N> pack;
    pack.read(bias + column);
    for (i64 row = blockIdx.y * DOWN + threadIdx.y; row < rows; row += gridDim.y * DOWN)
        pack.write(y + (row * (width / N) + column / N) * N);
}

// Row blockIdx.y of `partials` receives the column sums of that block's share of the rows.
// variants: T; ALIGNED
template <class T, bool ALIGNED>
__global__ void linear_column_sums(i64 rows, i64 width, const T* __restrict__ dy,
                                   float* __restrict__ partials) {
    constexpr int N = PACK<T, ALIGNED>;
    __shared__ float parts[DOWN][N][ACROSS];
    const i64 column = (i64(blockIdx.x) * ACROSS + threadIdx.x) * N;
    Vec<N> total = 0.f;
    if (column < width)
        for (i64 row = blockIdx.y * DOWN + threadIdx.y; row < rows; row += gridDim.y * DOWN)
            total += load<N>(dy + (row * (width / N) + column / N) * N);
    UNROLL for (int i = 0; i < N; ++i) parts[threadIdx.y][i][threadIdx.x] = total[i];
    __syncthreads();
    if (threadIdx.y != 0 || column >= width) return;
    _Pragma("unroll 1") for (int part = 1; part < DOWN; ++part)
        UNROLL for (int i = 0; i < N; ++i) total[i] += parts[part][i][threadIdx.x];
    store(partials + (blockIdx.y * (width / N) + column / N) * N, total);
}
