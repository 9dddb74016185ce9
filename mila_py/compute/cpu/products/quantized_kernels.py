"""Products with a quantised B, for an A of one row or so, of some rows and of many."""

import math

from mila_py.compute.cpu.language.jit import cpu_kernel
from mila_py.compute.cpu.language.simd import LANES
from mila_py.compute.cpu.language.spans import (
    Span,
    address_of,
    load,
    my_scratch,
    share,
    store,
)
from mila_py.compute.cpu.products import few_rows
from mila_py.compute.cpu.products.dots import B_ROWS
from mila_py.compute.cpu.products.few_rows import copy_a, multiply_rows, stream_rows
from mila_py.compute.cpu.products.gemm import Block, pack_share
from mila_py.compute.cpu.products.integer_dots import (
    STEP_WORDS,
    dot_rows,
    round_step,
    rounded_words,
)
from mila_py.compute.cpu.products.packing import round_up
from mila_py.compute.cpu.products.quantized import quantized_matrix

#: For `in_integers`, which unpacks B again for each row. From here on, `some_rows` costs no more.
MOST_INTEGER_ROWS = 3
_STEP_FLOATS = 8 * STEP_WORDS  # The most elements of A that one step takes.
_BYTES_AHEAD = 2048


def scratch_size(m: int, k: int) -> int:
    """Floats for each chunk of `in_integers` or `some_rows`. Rounding makes no row of A larger."""
    rounded = _STEP_FLOATS + min(m, MOST_INTEGER_ROWS) * (k + _STEP_FLOATS)
    return max(few_rows.scratch_size(m + B_ROWS, k), rounded)


def input_rounding(m: int) -> float:
    """The most that a row of C is likely to be off, as a share of its largest element.

    `in_integers` moves an element of A by up to 2^-16 of its group's largest, so by a deviation of
    2^-16 / √3 of that. The largest is about 2.5 times the usual size. Five deviations are allowed.
    """
    return 5 * 2.5 * 2.0**-16 / math.sqrt(3) if m <= MOST_INTEGER_ROWS else 0.0


@cpu_kernel
def in_integers(
    chunk: int, chunks: int, bits: int, m: int, n: int, k: int, a: Span, b: Span, c: Span,
    bias: Span, scratch: Span,
) -> None:  # fmt: skip
    """C = A Bᵀ + bias, with A rounded to 16-bit integers. See `integer_dots.py`."""
    scratch, matrix = my_scratch(scratch, chunk, chunks), quantized_matrix(b, n, k, bits)
    words, columns, size = matrix.code_words(), STEP_WORDS * 32 // bits, 4 * rounded_words(bits)
    steps, rounded = (words + STEP_WORDS - 1) // STEP_WORDS, address_of(scratch, _STEP_FLOATS)
    for i in range(m):
        for step in range(steps):
            for j in range(0, columns, LANES):
                column = step * columns + j
                store(scratch, j, LANES, load(a, i * k + column, k - column))
            round_step(bits, address_of(scratch, 0), rounded + (i * steps + step) * size)
    start, stop = share(n, chunk, chunks)
    gap, at, pitch = (stop - start + B_ROWS - 1) // B_ROWS, matrix.address, matrix.pitch
    stride = (pitch + m * steps - 1) // (m * steps)  # Each step prefetches its share of a row.
    for first in range(start, start + gap):
        rows = stream_rows(first, gap, stop)
        starts = (
            at + rows[0] * pitch,
            at + rows[1] * pitch,
            at + rows[2] * pitch,
            at + rows[3] * pitch,
        )
        for i in range(m):
            ahead = _BYTES_AHEAD + i * steps * stride
            sums = dot_rows(bits, rounded + i * steps * size, starts, words, ahead, stride)
            for j in range(B_ROWS):
                c[i * n + rows[j]] = sums[j] + bias[rows[j]] if bias else sums[j]


@cpu_kernel
def some_rows(
    chunk: int, chunks: int, bits: int, m: int, n: int, k: int, a: Span, b: Span, c: Span,
    bias: Span, scratch: Span,
) -> None:  # fmt: skip
    """C = A Bᵀ + bias for an A of few rows. Each four rows of B are widened once, for all of A."""
    scratch, matrix = my_scratch(scratch, chunk, chunks), quantized_matrix(b, n, k, bits)
    copy_a(a, m, k, scratch)
    pitch = round_up(k, LANES)
    first = LANES + m * pitch
    starts = first, first + pitch, first + 2 * pitch, first + 3 * pitch
    start, stop = share(n, chunk, chunks)
    for top in range(start, stop, B_ROWS):
        rows = stream_rows(top, 1, stop)
        for j in range(B_ROWS):
            matrix.prefetch_row(rows[j] + 2 * B_ROWS)
            matrix.widen_row(rows[j], 0, k, scratch, starts[j])
        multiply_rows(m, n, k, scratch, scratch, starts, rows, c, bias)


@cpu_kernel
def pack(
    chunk: int, chunks: int, transposed: int, bits: int, b: Span, rows: int, width: int,
    front: int, terms: int, left: int, columns: int, depth: int,
    panels: Span, slabs: Span, claimed: Span,
) -> None:  # fmt: skip
    """As `gemm.pack`. The weights are widened as they are packed."""
    matrix = quantized_matrix(b, rows, width, bits, transposed)
    block = Block(front, terms, left, columns, depth)
    pack_share(chunk, chunks, matrix, block, panels, slabs, claimed)
