"""An activation function."""

from mila_py.compute.cpu.jit import cpu_kernel
from mila_py.compute.cpu.lanes import LANES, splat
from mila_py.compute.cpu.spans import Span, load, share_vectors, store
from mila_py.ops.activation.cpu_functions import value_and_gradient


@cpu_kernel
def forward(chunk: int, chunks: int, function: int, slope: float, x: Span, y: Span) -> None:
    start, stop = share_vectors(len(x), chunk, chunks)
    for i in range(start, stop, LANES):
        left = stop - i
        store(y, i, left, value_and_gradient(function, slope, load(x, i, left), splat(1.0))[0])


@cpu_kernel
def backward(
    chunk: int, chunks: int, function: int, slope: float, x: Span, dy: Span, dx: Span
) -> None:
    start, stop = share_vectors(len(x), chunk, chunks)
    for i in range(start, stop, LANES):
        left = stop - i
        _, grad = value_and_gradient(function, slope, load(x, i, left), load(dy, i, left))
        store(dx, i, left, grad)
