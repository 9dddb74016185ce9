"""Divergence, warp-wide instructions, atomics and the state spaces, against serial Python."""

import functools
import operator

import numpy as np
import pytest

SOURCE = r"""
#define KERNEL(name) extern "C" __global__ void name(int* x, int* y)
#define I (blockIdx.x * blockDim.x + threadIdx.x)

KERNEL(collatz) {
    int steps = 0, peak = 0;
    for (int v = x[I]; v != 1; steps++) {
        if (v % 2) { v = 3 * v + 1; peak = max(peak, v); if (v > 2000) break; } else v /= 2;
    }
    y[I] = __shfl_xor_sync(~0u, steps * 10000 + peak, 1);
}
KERNEL(warp) {
    int v = x[I], *out = y + 10 * I;
    out[0] = __shfl_sync(~0u, v, 11, 8);
    out[1] = __shfl_up_sync(~0u, v, 3, 16);
    out[2] = __shfl_down_sync(~0u, v, 3, 8);
    out[3] = __shfl_xor_sync(~0u, v, 5, 8);
    out[4] = __ballot_sync(~0u, v % 2);
    out[5] = __any_sync(~0u, v == 7) + 2 * __all_sync(~0u, v > 2);
    out[6] = __match_any_sync(~0u, v % 5);
    out[7] = __reduce_max_sync(~0u, v);
    out[8] = __syncthreads_count(v > 30);
    unsigned half = 0xffffu << (threadIdx.x & 16);
    for (int i = 0; i <= threadIdx.x / 16; i++) v += __shfl_xor_sync(half, v, 1);
    out[9] = v;
}
KERNEL(atomics) {
    int v = x[I] - 30;
    unsigned* u = (unsigned*)y;
    atomicAdd(y, v); atomicMin(y + 1, v); atomicMax(y + 2, v); atomicMax(u + 3, v);
    atomicOr(y + 4, 1 << v % 8 + 8); atomicXor(y + 5, v);
    atomicInc(u + 6, 9); atomicDec(u + 7, 9);
    atomicAdd(y + 9, atomicExch(y + 8, v));
    for (int old = y[10], seen; (seen = atomicCAS(y + 10, old, old + v)) != old;) old = seen;
    atomicAdd((float*)y + 11, v);
    atomicAdd((unsigned long long*)y + 6, 1ull << 31);
}
KERNEL(coordinates) {
    int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    __shared__ int s[30];
    s[thread] = block * 30 + thread;
    __syncthreads();
    y[block * 30 + thread] = s[29 - thread];
}

__constant__ int primes[4] = {2, 3, 5, 7};
struct Table { int* rows[4]; short offsets[4]; };
__device__ __noinline__ int through_generic(const int* p, int i) { return p[i]; }
extern "C" __global__ void spaces(const __grid_constant__ Table table, int* y) {
    __shared__ int shared[32];
    int local[4], t = threadIdx.x;
    for (int i = 0; i < 4; i++) local[i] = 10 * t + i;
    shared[t] = -t;
    __syncthreads();
    const int* choices[4] = {shared + 8, local, table.rows[t / 8], primes};
    y[t] = through_generic(choices[t % 4], t / 4 % 4) + table.offsets[t / 8];
}
"""
X = np.random.default_rng(0).integers(1, 60, 128).astype(np.int32)


@pytest.fixture(scope="module")
def module(cp):
    return cp.RawModule(code=SOURCE)


@pytest.fixture
def run(cp, module):
    def launch(name, size, grid=(2,), block=(64,)):
        y = cp.zeros(size, np.int32)
        module.get_function(name)(grid, block, (cp.asarray(X), y))
        return y.get()

    return launch


def test_diverged_threads_keep_their_registers_and_meet_again(run):
    def collatz(v, steps=0, peak=0):
        if v == 1 or (v % 2 and 3 * v + 1 > 2000):
            return steps * 10000 + (peak if v == 1 else 3 * v + 1)
        following = 3 * v + 1 if v % 2 else v // 2
        return collatz(following, steps + 1, max(peak, following * (v % 2)))

    assert run("collatz", 128).tolist() == [collatz(int(X[i ^ 1])) for i in range(128)]


def test_warp_wide_instructions(run):
    for i, actual in enumerate(run("warp", (128, 10)).view(np.uint32).tolist()):
        warp = X[i // 32 * 32 :][:32].tolist()
        assert actual == [
            X[i // 8 * 8 + 3],
            X[i - 3 if i % 16 >= 3 else i],
            X[i + 3 if i % 8 < 5 else i],
            X[i ^ 5],
            sum(v % 2 << lane for lane, v in enumerate(warp)),
            (7 in warp) + 2 * (min(warp) > 2),
            sum((v % 5 == X[i] % 5).item() << lane for lane, v in enumerate(warp)),
            max(warp),
            (X[i // 64 * 64 :][:64] > 30).sum(),
            (X[i] + X[i ^ 1]) << i % 64 // 16,
        ]


def test_atomics(run):
    y, v = run("atomics", 14), X - 30
    assert y[:4].tolist() == [v.sum(), v.min(), v.max(), -1]
    assert y[4:8].tolist() == [0xFFFE, functools.reduce(operator.xor, v), 128 % 10, -128 % 10]
    assert y[8] + y[9] == y[10] == y.view(np.float32)[11] == v.sum()
    assert y.view(np.uint64)[6] == 128 << 31


def test_three_dimensions_partial_warps_and_several_waves(run):
    y = run("coordinates", (140, 30), grid=(7, 5, 4), block=(5, 3, 2))
    np.testing.assert_array_equal(y, np.arange(140 * 30).reshape(140, 30)[:, ::-1])


def test_generic_addresses_calls_and_a_table_of_pointers(cp, module):
    x, y = cp.asarray(X), cp.empty(32, np.int32)
    table = np.zeros(1, [("rows", "u8", 4), ("offsets", "i2", 4)])
    table["rows"], table["offsets"] = x.data.ptr + 16 * np.arange(4), [0, -100, 200, -300]
    module.get_function("spaces")((1,), (32,), (table, y))
    for t, actual in enumerate(y.get()):
        i = t // 4 % 4
        choices = [-8 - i, 10 * t + i, X[t // 8 * 4 + i], [2, 3, 5, 7][i]]
        assert actual == choices[t % 4] + table["offsets"][0, t // 8]
