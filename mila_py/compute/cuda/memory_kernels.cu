// Tensor.fill and Tensor.copy_from, where memset and memcpy will not do.
#include "elementwise.cuh"

// Repeats `word` over `bytes`. For a 16-bit type its two halves are equal, so a start that is
// only 2-byte aligned works too. The ragged ends are written two bytes at a time.
__global__ void fill(void* target, i64 bytes, unsigned word) {
    char* const begin = static_cast<char*>(target);
    const i64 head = min(bytes, i64(-reinterpret_cast<u64>(begin) % 16));
    const i64 tail = head + (bytes - head) / 16 * 16;
    const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    const i64 threads = i64(gridDim.x) * blockDim.x;
    _Pragma("unroll 1") for (i64 at = head + thread * 16; at < tail; at += threads * 16)
        *reinterpret_cast<uint4*>(begin + at) = make_uint4(word, word, word, word);
    const unsigned short half = word >> thread % 2 * 16;
    if (thread * 2 < head) *reinterpret_cast<unsigned short*>(begin + thread * 2) = half;
    if (tail + thread * 2 < bytes) *reinterpret_cast<unsigned short*>(begin + tail + thread * 2) = half;
}

// variants: T,S = float,fp16 | float,bf16 | fp16,float | fp16,bf16 | bf16,float | bf16,fp16; ALIGNED
template <class T, class S, bool ALIGNED>
__global__ void convert(const T* __restrict__ source, S* __restrict__ target, i64 size) {
    for_each_pack<PACK<fp16, ALIGNED>>(size, [&](auto at) { at.store(target, at.load(source)); });
}
