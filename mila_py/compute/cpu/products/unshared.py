"""A product in one launch, in which each chunk packs and multiplies columns of its own.

When A has few slabs, a panel is used too few times to be worth a trip through the last cache. So
the blocks here are small enough to stay in the cache of the core that packs them.
"""

from typing import Any

from mila_py.compute.cpu.language.jit import cpu_kernel, inline
from mila_py.compute.cpu.language.spans import Span, my_scratch, share
from mila_py.compute.cpu.products.gemm import Block, multiply, pack_share
from mila_py.compute.cpu.products.packing import Matrix
from mila_py.compute.cpu.products.quantized import quantized_matrix
from mila_py.compute.cpu.products.tiles import TILE_COLUMNS


@inline
def _my_columns(
    chunk: int, chunks: int, b: Any, m: int, n: int, k: int, a: Span, beta: float, c: Span,
    bias: Span, sums: Span, columns: int, depth: int, panels: Span, slabs: Span, claimed: Span,
) -> None:  # fmt: skip
    panels, slab = my_scratch(panels, chunk, chunks), my_scratch(slabs, chunk, chunks)
    sums, claimed = my_scratch(sums, chunk, chunks), my_scratch(claimed, chunk, chunks)
    first, last = share((n + TILE_COLUMNS - 1) // TILE_COLUMNS, chunk, chunks)
    right = min(n, last * TILE_COLUMNS)
    for left in range(first * TILE_COLUMNS, right, columns):
        for front in range(0, k, depth):
            terms, width = min(depth, k - front), min(columns, right - left)
            pack_share(0, 1, b, Block(front, terms, left, width, depth), panels, slab, claimed)
            multiply(
                0, 1, 0, 0, 0, m, n, k, a, k, beta, c, bias, sums,
                front, terms, left, width, depth, panels, slab, claimed,
            )  # fmt: skip


@cpu_kernel
def product(
    chunk: int, chunks: int, transposed: int, b: Span, stride: int,
    m: int, n: int, k: int, a: Span, beta: float, c: Span, bias: Span, sums: Span,
    columns: int, depth: int, panels: Span, slabs: Span, claimed: Span,
) -> None:  # fmt: skip
    """B is as in `gemm.pack`, and the rest as in `gemm.multiply`. A is not transposed."""
    _my_columns(
        chunk, chunks, Matrix(b, 0, stride, transposed),
        m, n, k, a, beta, c, bias, sums, columns, depth, panels, slabs, claimed,
    )  # fmt: skip


@cpu_kernel
def quantized_product(
    chunk: int, chunks: int, transposed: int, bits: int, b: Span, rows: int, width: int,
    m: int, n: int, k: int, a: Span, beta: float, c: Span, bias: Span, sums: Span,
    columns: int, depth: int, panels: Span, slabs: Span, claimed: Span,
) -> None:  # fmt: skip
    _my_columns(
        chunk, chunks, quantized_matrix(b, rows, width, bits, transposed),
        m, n, k, a, beta, c, bias, sums, columns, depth, panels, slabs, claimed,
    )  # fmt: skip
