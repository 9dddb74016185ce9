// Letting the last of several blocks finish their work, within the same launch.
#pragma once
#include "vectors.cuh"

// True in the last of `blocks` to get here, which then sees all that the others wrote before they
// did. Whole blocks call it. `ticket` starts at 0 and is left at 0.
INLINE bool arrives_last(unsigned* ticket, unsigned blocks) {
    __shared__ bool is_last;
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();  // The block's writes must be visible before its ticket is.
        is_last = atomicInc(ticket, blocks - 1) == blocks - 1;
        __threadfence();  // The others' writes must be read after their tickets are.
    }
    __syncthreads();
    return is_last;
}
