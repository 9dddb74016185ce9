"""The vector add."""

from mila_py.compute.cpu.jit import cpu_kernel
from mila_py.compute.cpu.lanes import LANES
from mila_py.compute.cpu.spans import Span, load, share_vectors, store


@cpu_kernel
def forward(chunk: int, chunks: int, a: Span, b: Span, y: Span, scale: float) -> None:
    start, stop = share_vectors(len(y), chunk, chunks)
    for i in range(start, stop, LANES):
        left = stop - i
        store(y, i, left, load(a, i, left) + scale * load(b, i, left))


@cpu_kernel
def backward(chunk: int, chunks: int, dy: Span, da: Span, db: Span, scale: float) -> None:
    start, stop = share_vectors(len(dy), chunk, chunks)
    for i in range(start, stop, LANES):
        left = stop - i
        grad = load(dy, i, left)
        if da:
            store(da, i, left, grad)
        if db:
            store(db, i, left, scale * grad)
