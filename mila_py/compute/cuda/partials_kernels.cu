// The second half of a parameter's gradient: the blocks' partial sums, added in a fixed order.
#include "vectors.cuh"

constexpr int COLUMNS = 32, PARTS = 16;  // The block's shape.

template <class G>
INLINE void add_columns(int blocks, i64 width, const float* __restrict__ partials, G* gradient) {
    __shared__ float parts[PARTS][COLUMNS];
    const i64 column = i64(blockIdx.x) * COLUMNS + threadIdx.x;
    float total = 0.f;
    if (column < width)
        for (int block = threadIdx.y; block < blocks; block += PARTS)
            total += partials[block * width + column];
    parts[threadIdx.y][threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.y != 0 || column >= width) return;
    UNROLL for (int part = 1; part < PARTS; ++part) total += parts[part][threadIdx.x];
    gradient[column] = narrow<G>(widen(gradient[column]) + total);
}

// blockIdx.y chooses between two gradients, so that a weight and its bias share the launch.
// variants: G,H = float,float | fp16,fp16 | bf16,bf16 | float,fp16 | float,bf16 | fp16,float | bf16,float
template <class G, class H>
__global__ void add_partials(int blocks, i64 width, const float* first_partials, G* first,
                             const float* second_partials, H* second) {
    if (blockIdx.y == 0) add_columns(blocks, width, first_partials, first);
    else add_columns(blocks, width, second_partials, second);
}
