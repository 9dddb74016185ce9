"""An adapter's three products. Each streams the wide matrix once, where it lies.

The general product would pad a rank of 8 to a whole tile of up to 64 columns.

All take the same arguments. Row i of the wide matrix is `width` elements from `start + i · pitch`
on. `narrow` is FP32 and stored as [rank, rows]. `factor` and `gradient` are [rank, width].
"""

from mila_py.compute.cpu.language import (
    LANES,
    Span,
    cpu_kernel,
    inline,
    load,
    my_scratch,
    prefetch,
    share,
    share_vectors,
    span_at,
    splat,
    store,
)
from mila_py.compute.cpu.products.few_rows import copy_a, multiply_rows, stream_rows
from mila_py.compute.cpu.products.packing import round_up

# Rows that are summed in registers before they join the total, which so loses less to rounding.
_GROUP = 16


@inline
def _four(first: int, stop: int) -> tuple[int, int, int, int]:
    """Four numbers from `first` on. Past `stop` the last repeats, and so does its result."""
    return stream_rows(first, 1, stop)


@cpu_kernel
def project(
    chunk: int, chunks: int, rows: int, rank: int, width: int, pitch: int, start: int,
    wide: Span, narrow: Span, factor: Span, scale: float, scratch: Span,
) -> None:  # fmt: skip
    scratch = my_scratch(scratch, chunk, chunks)
    copy_a(factor, rank, width, scratch)
    top, stop = share(rows, chunk, chunks)
    gap, no_bias = (stop - top + 3) // 4, span_at(narrow, 0, 0)
    for first in range(top, top + gap):
        r = stream_rows(first, gap, stop)
        at = start + r[0] * pitch, start + r[1] * pitch, start + r[2] * pitch, start + r[3] * pitch
        multiply_rows(rank, rows, width, scratch, wide, at, r, narrow, no_bias)
    for j in range(rank):
        for i in range(top, stop, LANES):
            store(narrow, j * rows + i, stop - i, scale * load(narrow, j * rows + i, stop - i))


@cpu_kernel
def expand(
    chunk: int, chunks: int, rows: int, rank: int, width: int, pitch: int, start: int,
    wide: Span, narrow: Span, factor: Span, scale: float, scratch: Span,
) -> None:  # fmt: skip
    top, stop = share(rows, chunk, chunks)
    for first in range(top, stop, 4):
        r0, r1, r2, r3 = _four(first, stop)
        for i in range(0, width, LANES):
            at, count = start + i, width - i
            for ahead in range(4, 8):
                prefetch(wide, at + (first + ahead) * pitch)
            s0 = s1 = s2 = s3 = splat(0)
            for j in range(rank):
                f = load(factor, j * width + i, count)
                s0 += f * narrow[j * rows + r0]
                s1 += f * narrow[j * rows + r1]
                s2 += f * narrow[j * rows + r2]
                s3 += f * narrow[j * rows + r3]
            s0 = load(wide, at + r0 * pitch, count) + scale * s0
            s1 = load(wide, at + r1 * pitch, count) + scale * s1
            s2 = load(wide, at + r2 * pitch, count) + scale * s2
            s3 = load(wide, at + r3 * pitch, count) + scale * s3
            store(wide, at + r0 * pitch, count, s0)
            store(wide, at + r1 * pitch, count, s1)
            store(wide, at + r2 * pitch, count, s2)
            store(wide, at + r3 * pitch, count, s3)


@cpu_kernel
def accumulate(
    chunk: int, chunks: int, rows: int, rank: int, width: int, pitch: int, start: int,
    wide: Span, narrow: Span, gradient: Span, scale: float, scratch: Span,
) -> None:  # fmt: skip
    """Each chunk has columns of its own, so no sum depends on the number of chunks."""
    sums, padded = my_scratch(scratch, chunk, chunks), round_up(width, LANES)
    left, right = share_vectors(width, chunk, chunks)
    for top in range(0, rows, _GROUP):
        bottom = min(top + _GROUP, rows)
        for i in range(left, right, LANES):
            for row in range(top, bottom):
                prefetch(wide, start + i + (row + _GROUP) * pitch)
            for first in range(0, rank, 4):
                j0, j1, j2, j3 = _four(first, rank)
                s0 = s1 = s2 = s3 = splat(0)
                for row in range(top, bottom):
                    w = load(wide, start + i + row * pitch, right - i)
                    s0 += w * narrow[j0 * rows + row]
                    s1 += w * narrow[j1 * rows + row]
                    s2 += w * narrow[j2 * rows + row]
                    s3 += w * narrow[j3 * rows + row]
                if top:
                    s0 += load(sums, j0 * padded + i, LANES)
                    s1 += load(sums, j1 * padded + i, LANES)
                    s2 += load(sums, j2 * padded + i, LANES)
                    s3 += load(sums, j3 * padded + i, LANES)
                store(sums, j0 * padded + i, LANES, s0)
                store(sums, j1 * padded + i, LANES, s1)
                store(sums, j2 * padded + i, LANES, s2)
                store(sums, j3 * padded + i, LANES, s3)
    for j in range(rank):
        for i in range(left, right, LANES):
            total = scale * load(sums, j * padded + i, LANES)
            at, count = j * width + i, right - i
            store(gradient, at, count, load(gradient, at, count) + total)
