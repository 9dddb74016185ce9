"""Kernels that do nothing but move memory."""

from mila_py.compute.cpu.jit import cpu_kernel
from mila_py.compute.cpu.lanes import LANES, splat, sum_lanes
from mila_py.compute.cpu.spans import Span, load, share_vectors, store_result


@cpu_kernel
def copy(chunk: int, chunks: int, source: Span, target: Span) -> None:
    start, stop = share_vectors(len(target), chunk, chunks)
    for i in range(start, stop, LANES):
        store_result(target, i, stop - i, load(source, i, stop - i))


@cpu_kernel
def read(chunk: int, chunks: int, a: Span, b: Span, sums: Span) -> None:
    start, stop = share_vectors(len(a), chunk, chunks)
    total = splat(0)
    for i in range(start, stop, LANES):
        total += load(a, i, stop - i) + load(b, i, stop - i)
    sums[chunk] = sum_lanes(total)
