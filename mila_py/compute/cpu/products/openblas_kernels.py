"""FP32 products by OpenBLAS, which each chunk calls on its own rectangle of the result."""

from mila_py.compute.cpu.language.jit import cpu_kernel
from mila_py.compute.cpu.language.simd import LANES
from mila_py.compute.cpu.language.spans import Span, address_of, load, share, share_vectors, store
from mila_py.compute.cpu.products.openblas import sgemm

_PACKING_ROWS = 32  # Packing an operand takes as long as multiplying it by this many rows.


def grid(m: int, n: int, chunks: int) -> tuple[int, int]:
    """Chunks down and across C: the grid whose rectangles are done soonest. None is empty."""
    vectors = -(-n // LANES)

    def time(shape: tuple[int, int]) -> int:
        rows, columns = -(-m // shape[0]), -(-vectors // shape[1]) * LANES
        return rows * columns + _PACKING_ROWS * (rows + columns)

    widths = range(1, min(chunks, vectors) + 1)
    return min(((min(m, chunks // across), across) for across in widths), key=time)


@cpu_kernel
def product(
    chunk: int, chunks: int, transpose_a: int, transpose_b: int, m: int, n: int, k: int,
    a: Span, b: Span, beta: float, c: Span, bias: Span, across: int,
) -> None:  # fmt: skip
    """The chunks lie in a grid that is `across` wide."""
    top, bottom = share(m, chunk // across, chunks // across)
    left, right = share_vectors(n, chunk % across, across)
    rows, columns = bottom - top, right - left
    sgemm(
        transpose_a, transpose_b, rows, columns, k, 1.0,
        address_of(a, top if transpose_a else top * k), m if transpose_a else k,
        address_of(b, left * k if transpose_b else left), k if transpose_b else n,
        beta, address_of(c, top * n + left), n,
    )  # fmt: skip
    for row in range(top, top + rows if bias else top):
        for j in range(left, left + columns, LANES):
            at, count = row * n + j, left + columns - j
            store(c, at, count, load(c, at, count) + load(bias, j, count))
