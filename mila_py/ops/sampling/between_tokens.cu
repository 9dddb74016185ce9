// What happens between two steps of generation. between_tokens.py says what each kernel is for.
#include "elementwise.cuh"

__global__ void advance(int rows, int* positions) {
    const int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row < rows) positions[row] += 1;
}

// A thread for each logit. A penalty above 1 lowers a logit of either sign. `bias` may be null.
// variants: T
template <class T>
__global__ void penalize(int width, float penalty, const T* __restrict__ logits,
                         const int* __restrict__ tokens, float* __restrict__ seen,
                         const float* __restrict__ bias, float* __restrict__ scores) {
    const int row = blockIdx.x, id = blockIdx.y * blockDim.x + threadIdx.x;
    if (id >= width) return;
    const i64 at = i64(row) * width + id;
    if (id == tokens[row]) seen[at] = 1.f;
    const float x = widen(logits[at]);
    const float score = seen[at] == 0.f ? x : x < 0.f ? x * penalty : x / penalty;
    scores[at] = bias ? score + bias[at] : score;
}
