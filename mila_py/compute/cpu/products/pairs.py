"""BF16 products on cores that multiply two pairs of BF16 in the time of one pair of floats.

Two neighbours along the summed axis make one 32-bit word. Matrices of such words are then packed
and tiled as FP32 ones are, at half the depth. The instruction takes subnormals as 0.
"""

from mila_py.compute.cpu.language.jit import cpu_kernel, inline
from mila_py.compute.cpu.language.simd import LANES, from_bits, splat, to_bits
from mila_py.compute.cpu.language.spans import Span, address_of, load, share, span_at, store
from mila_py.compute.cpu.products.gemm import multiply as gemm_multiply
from mila_py.compute.cpu.products.gemm import pack as gemm_pack


@cpu_kernel
def pair_rows(chunk: int, chunks: int, rows: int, width: int, source: Span, pairs: Span) -> None:
    """Interleave each two rows into one of words. An odd last row is paired with zeros."""
    start, stop = share((rows + 1) // 2, chunk, chunks)
    for row in range(start, stop):
        for i in range(0, width, LANES):
            at, left = 2 * row * width + i, width - i
            first = load(source, at, left)
            second = load(source, at + width, left) if 2 * row + 1 < rows else splat(0)
            store(pairs, row * width + i, left, from_bits(to_bits(first) >> 16 | to_bits(second)))


@inline
def _as_words(span: Span, floats: Span) -> Span:
    return span_at(floats, address_of(span, 0), 0)


@cpu_kernel
def pack(
    chunk: int, chunks: int, transposed: int, b: Span, stride: int,
    front: int, terms: int, left: int, columns: int, depth: int,
    panels: Span, slabs: Span, claimed: Span,
) -> None:  # fmt: skip
    """As `gemm.pack`, where what is counted along the summed axis is pairs."""
    gemm_pack(
        chunk, chunks, transposed, _as_words(b, panels), stride,
        front, terms, left, columns, depth, panels, slabs, claimed,
    )  # fmt: skip


@cpu_kernel
def multiply(
    chunk: int, chunks: int, transposed: int, top: int, rows: int, n: int, k: int,
    a: Span, stride: int, beta: float, c: Span, bias: Span, sums: Span,
    front: int, terms: int, left: int, columns: int, depth: int,
    panels: Span, slabs: Span, claimed: Span,
) -> None:  # fmt: skip
    """As `gemm.multiply`, likewise."""
    gemm_multiply(
        chunk, chunks, transposed, 1, top, rows, n, k, _as_words(a, panels), stride, beta, c, bias,
        sums, front, terms, left, columns, depth, panels, slabs, claimed,
    )  # fmt: skip
