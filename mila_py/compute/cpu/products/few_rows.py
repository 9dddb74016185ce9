"""C = A Bᵀ + bias for an A of few rows, where most of the time goes to reading B once."""

from mila_py.compute.cpu.language.jit import cpu_kernel, inline
from mila_py.compute.cpu.language.simd import LANES
from mila_py.compute.cpu.language.spans import Span, address_of, my_scratch, share, span_at, store
from mila_py.compute.cpu.products.dots import A_ROWS, B_ROWS, dot_row, dot_tile
from mila_py.compute.cpu.products.packing import Matrix, itemsize, round_up, widen_rows

_BYTES_AHEAD = 2048


def scratch_size(m: int, k: int) -> int:
    """Floats for each chunk: a vector of sums, then A."""
    return LANES + m * (-(-k // LANES) * LANES)


@inline
def stream_rows(first: int, gap: int, stop: int) -> tuple[int, int, int, int]:
    """The next row of each of four streams. A stream that has run out repeats the last row.

    B is read as four streams, far apart, because one alone keeps too few cache lines in flight.
    """
    last = stop - 1
    return first, min(first + gap, last), min(first + 2 * gap, last), min(first + 3 * gap, last)


@inline
def copy_a(a: Span, m: int, k: int, scratch: Span) -> None:
    """A as `multiply_rows` takes it: FP32, and padded with zeros to whole vectors."""
    target = span_at(scratch, address_of(scratch, LANES), 0)
    widen_rows(Matrix(a, 0, k, 0), m, k, target, round_up(k, LANES))


@inline
def multiply_rows(
    m: int, n: int, k: int, scratch: Span, b: Span, starts: tuple[int, ...],
    columns: tuple[int, ...], c: Span, bias: Span,
) -> None:  # fmt: skip
    """Four `columns` of C, from the copy of A and the rows of B that begin at `starts`."""
    pitch = 4 * round_up(k, LANES)
    # Each pass over the rows of B prefetches its share of the next ones, so memory is never idle.
    passes, ahead = (m + A_ROWS - 1) // A_ROWS, _BYTES_AHEAD
    step = (LANES * itemsize(b) + passes - 1) // passes
    if passes > 1:
        ahead = max(ahead, k * itemsize(b))
    for top in range(0, m, A_ROWS):
        a, rows = address_of(scratch, LANES) + top * pitch, min(A_ROWS, m - top)
        if rows == 1:
            sums = dot_row(a, pitch, rows, b, starts, k, ahead, step)
        else:
            sums = dot_tile(a, pitch, rows, b, starts, k, ahead, step)
        store(scratch, 0, LANES, sums)
        for i in range(rows):
            for j in range(B_ROWS):
                total = scratch[i * B_ROWS + j]
                c[(top + i) * n + columns[j]] = total + bias[columns[j]] if bias else total
        ahead += k // LANES * step


@cpu_kernel
def product(
    chunk: int, chunks: int, m: int, n: int, k: int, a: Span, b: Span, c: Span, bias: Span,
    scratch: Span,
) -> None:  # fmt: skip
    scratch = my_scratch(scratch, chunk, chunks)
    copy_a(a, m, k, scratch)
    start, stop = share(n, chunk, chunks)
    gap = (stop - start + B_ROWS - 1) // B_ROWS
    for first in range(start, start + gap):
        rows = stream_rows(first, gap, stop)
        starts = rows[0] * k, rows[1] * k, rows[2] * k, rows[3] * k
        multiply_rows(m, n, k, scratch, b, starts, rows, c, bias)
