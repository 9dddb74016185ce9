"""The skeleton of every CPU row kernel: finding rows, loading them, reducing over them.

A kernel is written once for both layouts. Over a contiguous row, a vector holds neighbouring
elements, and a reduction ends by summing its lanes. When rows are strided, a vector holds one
element from each of `LANES` neighbouring rows, and every lane is already a row's own result.
Either way a statistic is a vector that lines up with the data:

    for n in my_rows(chunk, chunks, strided, rows, inner):
        row = row_at(n, strided, width, inner)
        total = splat(0)
        for i in row.steps():
            total += row.load(x, i)
        mean = row.sum(total) / width
"""

from __future__ import annotations

from typing import NamedTuple

from mila_py.compute.cpu.language.jit import cpu_kernel, inline, inline_methods
from mila_py.compute.cpu.language.simd import (
    IS_AMD,
    LANES,
    Lanes,
    first_lanes,
    max_lanes,
    splat,
    sum_lanes,
    where,
)
from mila_py.compute.cpu.language.spans import (
    Span,
    load,
    my_scratch,
    prefetch,
    share,
    share_vectors,
    store,
    store_result,
)

_PAGE = 1024  # In FP32.
_LONG = 4 * _PAGE
# AMD's cores stream a tensor of fewer elements from cache faster when left to themselves.
_LEAST_TO_PREFETCH = 1 << 20 if IS_AMD else 0
_ROWS_PER_CARRY = 1024


class Row(NamedTuple):
    """One contiguous row, or up to `LANES` strided ones side by side."""

    strided: int
    number: int  # Of the first row, which is where its statistics go.
    rows: int
    start: int
    stride: int
    width: int

    def steps(self) -> range:
        return range(0, self.width, 1 if self.strided else LANES)

    def quarter(self) -> int:
        """A quarter of a long contiguous row, in whole vectors; 0 for any other row.

        Intel's cores fetch ahead in each page on its own, so a pass that only reads is faster
        walking the four quarters side by side. `steps_from(4 * quarter)` is what they leave.
        AMD's are slower that way, and get 0.
        """
        whole = IS_AMD or self.strided or self.width < _LONG
        return 0 if whole else self.width // (4 * LANES) * LANES

    def steps_from(self, start: int) -> range:
        return range(start, self.width, 1 if self.strided else LANES)

    def load(self, span: Span, i: int) -> Lanes:
        """The data at step `i`; 0 in lanes past the end."""
        count = self.rows if self.strided else self.width - i
        return load(span, self.start + i * self.stride, count)

    def store(self, span: Span, i: int, value: Lanes) -> None:
        count = self.rows if self.strided else self.width - i
        store(span, self.start + i * self.stride, count, value)

    def store_result(self, span: Span, i: int, value: Lanes) -> None:
        """As `store`, and faster, for what this launch does not read back."""
        if self.strided:
            self.store(span, i, value)
        else:
            store_result(span, self.start + i, self.width - i, value)

    def inside(self, i: int) -> Lanes:
        """The mask of the lanes that hold data at step `i`."""
        return first_lanes(self.rows if self.strided else self.width - i)

    def pad(self, value: Lanes, i: int, padding: Lanes | float) -> Lanes:
        """`value`, with `padding` in the lanes that hold no data at step `i`."""
        count = self.rows if self.strided else self.width - i
        return value if count >= LANES else where(first_lanes(count), value, padding)

    def part(self, start: int, stop: int) -> Row:
        """Some of the row's columns, as a row whose steps count from 0."""
        first = self.start + start * self.stride
        return Row(self.strided, self.number, self.rows, first, self.stride, stop - start)

    def compact(self, start: int) -> Row:
        """The row as it lies in scratch memory: `rows × width` elements from `start` on."""
        return Row(self.strided, self.number, self.rows, start, self.rows, self.width)

    def prefetch_next(self, span: Span, i: int) -> None:
        """Fetch step `i` of the next row, so that memory stays busy during a pass from cache."""
        if not self.strided and len(span) >= _LEAST_TO_PREFETCH:
            prefetch(span, self.start + self.width + i)

    def prefetch_ahead(self, span: Span, i: int) -> None:
        """For a loop that reads from memory all the time: fetch what it will need in a page."""
        if not self.strided and len(span) >= _LEAST_TO_PREFETCH:
            prefetch(span, self.start + i + _PAGE)

    def load_column(self, span: Span, i: int) -> Lanes:
        """From a vector with a value for each column, such as a weight."""
        return splat(span[i]) if self.strided else load(span, i, self.width - i)

    def add_to_column(self, sums: Span, i: int, value: Lanes) -> None:
        if self.strided:
            sums[i] += sum_lanes(where(first_lanes(self.rows), value, 0))
        else:
            store(sums, i, self.width - i, load(sums, i, self.width - i) + value)

    def sum(self, value: Lanes) -> Lanes:
        return value if self.strided else splat(sum_lanes(value))

    def max(self, value: Lanes) -> Lanes:
        return value if self.strided else splat(max_lanes(value))

    def load_statistic(self, span: Span) -> Lanes:
        """From a tensor with a value for each row."""
        return load(span, self.number, self.rows) if self.strided else splat(span[self.number])

    def store_statistic(self, span: Span, value: Lanes) -> None:
        """Does nothing if the span is empty."""
        if span:
            store(span, self.number, self.rows, value)

    def total(self, statistic: Lanes) -> float:
        """The sum of a statistic over the rows that this holds."""
        return sum_lanes(where(first_lanes(self.rows), statistic, 0))


inline_methods(Row)


@inline
def my_rows(chunk: int, chunks: int, strided: int, rows: int, inner: int) -> range:
    """The numbers of this chunk's `Row`s."""
    start, stop = share(rows // inner * -(-inner // LANES) if strided else rows, chunk, chunks)
    return range(start, stop)


@inline
def my_rows_reversed(chunk: int, chunks: int, strided: int, rows: int, inner: int) -> range:
    """For a loss's backward, which follows its forward and finds the last rows still in cache."""
    mine = my_rows(chunk, chunks, strided, rows, inner)
    return range(mine.stop - 1, mine.start - 1, -1)


@inline
def row_at(n: int, strided: int, width: int, inner: int) -> Row:
    if not strided:
        return Row(strided, n, 1, n * width, 1, width)
    groups = -(-inner // LANES)
    outer, first = n // groups, n % groups * LANES
    start = outer * width * inner + first
    return Row(strided, outer * inner + first, min(LANES, inner - first), start, inner, width)


@inline
def my_partials(partials: Span, chunk: int, chunks: int) -> Span:
    """This chunk's row of `partials`, zeroed; empty if they are."""
    mine = my_scratch(partials, chunk, chunks)
    for i in range(len(mine)):
        mine[i] = 0
    return mine


@inline
def carry_partials(mine: Span, n: int) -> None:
    """After `Row` n: now and then, move a gradient's running sums to the second half of `mine`.

    A single FP32 sum over very many rows would grow until it lost most of each new term.
    """
    if n % _ROWS_PER_CARRY == _ROWS_PER_CARRY - 1:
        half = len(mine) // 2
        for i in range(0, half, LANES):
            left = half - i
            store(mine, half + i, left, load(mine, half + i, left) + load(mine, i, left))
            store(mine, i, left, splat(0))


@cpu_kernel
def add_partials(chunk: int, chunks: int, partials: Span, count: int, gradient: Span) -> None:
    start, stop = share_vectors(len(gradient), chunk, chunks)
    pitch = len(partials) // count
    for i in range(start, stop, LANES):
        total = splat(0)
        for n in range(count):
            total += load(partials, n * pitch + i, stop - i)
        store(gradient, i, stop - i, load(gradient, i, stop - i) + total)
