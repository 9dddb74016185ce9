"""C = A B + beta · C + bias, for one block of B, in two launches.

First the threads pack the block into panels, which they share through the last cache. Then each
copies a slab of A's rows to its own cache, and passes the panels by it. A strip of the slab meets
a panel in a tile of registers. The two copies are also where 16-bit data is widened and a
transposed operand is turned, so neither costs a pass of its own.

Threads claim their work as they go, so a slow core holds nobody up. The terms of an element are
summed in the same order whoever claims it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from mila_py.compute.cpu.language.jit import cpu_kernel, inline
from mila_py.compute.cpu.language.simd import LANES
from mila_py.compute.cpu.language.spans import (
    Span,
    address_of,
    load,
    my_scratch,
    share,
    span_at,
    store,
)
from mila_py.compute.cpu.native import add_to_word, read_word, write_word
from mila_py.compute.cpu.products.packing import Matrix, corner, itemsize, pack_rows, round_up
from mila_py.compute.cpu.products.tiles import (
    HAS_PAIRS,
    LINE,
    TILE_COLUMNS,
    TILE_ROWS,
    TILE_VECTORS,
    Tile,
    add_outer,
    add_outer_of_pairs,
    prefetch_line,
    zero_tile,
)

SLAB_ROWS = 3 * LANES  # Whole squares and whole strips, in about a quarter of a core's cache.
_UNROLL = 4
# The next panel is fetched by this many bytes a turn of the inner loop, so over a whole slab.
_PANEL_STEP = 4 * TILE_COLUMNS * _UNROLL * TILE_ROWS // SLAB_ROWS
_MOST_FETCHES = 16  # Before a tile. More would fill the core's miss buffers and stall it.
_LEAST_CLAIM = 4  # Panels. Each claim copies its slab again.


class Block(NamedTuple):
    """B's rows from `front` on and its columns from `left` on. `depth` terms are summed at once."""

    front: int
    terms: int
    left: int
    columns: int
    depth: int


class _Lines(NamedTuple):
    """Cache `lines` to fetch, from `start + at` on, in runs of `run` bytes `stride` apart."""

    start: int
    at: int
    run: int
    stride: int
    lines: int


def slab_size(depth: int) -> int:
    """The floats that each chunk needs."""
    return SLAB_ROWS * (depth + LANES)


@inline
def pack_share(
    chunk: int, chunks: int, b: Any, block: Block, panels: Span, slabs: Span, claimed: Span
) -> None:
    """This chunk's part of the first launch. B is a `Matrix` or a `QuantizedMatrix`."""
    width = round_up(block.columns, TILE_COLUMNS)
    layers = (block.terms + block.depth - 1) // block.depth
    start, stop = share(layers * width // TILE_COLUMNS, chunk, chunks)
    start, stop = start * TILE_COLUMNS, stop * TILE_COLUMNS
    while start < stop:
        top, left = start // width * block.depth, start % width
        rows, columns = min(block.depth, block.terms - top), min(stop - start, block.columns - left)
        target = span_at(panels, address_of(panels, top * width + left * rows), 0)
        b.pack(
            block.front + top, block.left + left, rows, columns, target,
            my_scratch(slabs, chunk, chunks),
        )  # fmt: skip
        start += round_up(columns, TILE_COLUMNS)
    if chunk == 0:
        write_word(address_of(claimed, 0), 0, 0)


@cpu_kernel
def pack(
    chunk: int, chunks: int, transposed: int, b: Span, stride: int,
    front: int, terms: int, left: int, columns: int, depth: int,
    panels: Span, slabs: Span, claimed: Span,
) -> None:  # fmt: skip
    block = Block(front, terms, left, columns, depth)
    pack_share(chunk, chunks, Matrix(b, 0, stride, transposed), block, panels, slabs, claimed)


@cpu_kernel
def multiply(
    chunk: int, chunks: int, transposed: int, paired: int, top: int, rows: int, n: int, k: int,
    a: Span, stride: int, beta: float, c: Span, bias: Span, sums: Span,
    front: int, terms: int, left: int, columns: int, depth: int,
    panels: Span, slabs: Span, claimed: Span,
) -> None:  # fmt: skip
    """The second launch, for `rows` of A from `top` on. C is `n` wide, and sums `k` terms in all.

    With a `beta` of 0, C is not read. A 16-bit C is rounded once: until its last terms are in, its
    sums rest in `sums`. If `paired`, each element of A and B is two of BF16; see `pairs.py`.
    """
    slab, width = my_scratch(slabs, chunk, chunks), round_up(columns, TILE_COLUMNS)
    pitch = depth + LANES  # Not a power of two, so that rows fall in different cache sets.
    across = width // TILE_COLUMNS
    total = (rows + SLAB_ROWS - 1) // SLAB_ROWS * across
    whole = corner(Matrix(a, 0, stride, transposed), top, front)
    start, stop = _claim(claimed, total, across, chunks)
    while start < stop:
        row, first = start // across * SLAB_ROWS, start % across
        height, count = min(SLAB_ROWS, rows - row), min(stop - start, across - first)
        start += count
        if start == stop:  # Claim before the work, to know what to fetch during it.
            start, stop = _claim(claimed, total, across, chunks)
        for term in range(0, terms, depth):
            deep = min(depth, terms - term)
            pack_rows(corner(whole, row, term), height, deep, slab, pitch)
            next_row, next_term = row, term + depth
            if next_term >= terms:
                next_row, next_term = start // across * SLAB_ROWS, 0
            ahead = _lines_of(
                corner(whole, next_row, next_term),
                min(SLAB_ROWS, rows - next_row),
                min(depth, terms - next_term),
            )
            fetches = min(_MOST_FETCHES, ahead.lines * TILE_ROWS // (count * SLAB_ROWS) + 1)
            for j in range(first * TILE_COLUMNS, (first + count) * TILE_COLUMNS, TILE_COLUMNS):
                panel = address_of(panels, term * width + j * deep)
                coming = panel + 4 * TILE_COLUMNS * deep
                for i in range(0, height, TILE_ROWS):
                    target = Matrix(c, (top + row + i) * n + left + j, n, 0)
                    kept = Matrix(sums, (row + i) * width + j, width, 0)
                    _fetch_tile(target)
                    ahead = _fetch(ahead, fetches)
                    strip, tall = address_of(slab, i * pitch), min(TILE_ROWS, height - i)
                    tile, coming = _sum_tile(strip, 4 * pitch, tall, panel, deep, coming, paired)
                    _finish(
                        tile, tall, columns - j, front + term == 0, front + term + deep == k,
                        beta, target, kept, bias, left + j,
                    )  # fmt: skip


@inline
def _claim(claimed: Span, total: int, across: int, chunks: int) -> tuple[int, int]:
    """The next pieces of C, each a slab by a panel. Claims shrink as the work runs out."""
    counter = address_of(claimed, 0)
    count = (total - read_word(counter, 0)) // (3 * chunks - 2)
    count = max(min(_LEAST_CLAIM, across), min(count, across))
    start = add_to_word(counter, 0, count)
    return start, min(start + count, total)


@inline
def _lines_of(matrix: Matrix, rows: int, columns: int) -> _Lines:
    """Those of a matrix's top left corner; none if `rows` is not positive."""
    runs, run = (columns, rows) if matrix.transposed else (rows, columns)
    start, size = address_of(matrix.span, matrix.offset), itemsize(matrix.span)
    count = runs * ((run * size + LINE - 1) // LINE) if rows > 0 else 0
    return _Lines(start, 0, run * size, matrix.stride * size, count)


@inline
def _fetch(ahead: _Lines, most: int) -> _Lines:
    """Start fetching some of the lines, and give the rest."""
    start, at, count = ahead.start, ahead.at, min(most, ahead.lines)
    for _ in range(count):
        prefetch_line(start + at)
        at += LINE
        if at >= ahead.run:
            start, at = start + ahead.stride, 0
    return _Lines(start, at, ahead.run, ahead.stride, ahead.lines - count)


@inline
def _fetch_tile(tile: Matrix) -> None:
    for i in range(TILE_ROWS):
        for at in range(0, TILE_COLUMNS * itemsize(tile.span), LINE):
            prefetch_line(address_of(tile.span, tile.offset + i * tile.stride) + at)


@inline
def _add_step(tile: Tile, strip: int, stride: int, rows: int, panel: int, paired: int) -> Tile:
    if HAS_PAIRS and paired:
        return add_outer_of_pairs(tile, strip, stride, rows, panel)
    return add_outer(tile, strip, stride, rows, panel)


@inline
def _sum_tile(
    strip: int, stride: int, rows: int, panel: int, depth: int, coming: int, paired: int
) -> tuple[Tile, int]:
    """A tile of sums, and how far the panel that is `coming` has been fetched."""
    tile = zero_tile()
    for _ in range(depth // _UNROLL):
        prefetch_line(coming)
        coming += _PANEL_STEP
        for _ in range(_UNROLL):
            tile = _add_step(tile, strip, stride, rows, panel, paired)
            strip, panel = strip + 4, panel + 4 * TILE_COLUMNS
    for _ in range(depth % _UNROLL):
        tile = _add_step(tile, strip, stride, rows, panel, paired)
        strip, panel = strip + 4, panel + 4 * TILE_COLUMNS
    return tile, coming


@inline
def _finish(
    tile: Tile, rows: int, columns: int, first: bool, last: bool, beta: float,
    target: Matrix, kept: Matrix, bias: Span, column: int,
) -> None:  # fmt: skip
    """Add some terms' share. Until the last, the sums rest in C if it is FP32, else in `kept`."""
    narrow = itemsize(target.span) < 4
    for n in range(TILE_ROWS * TILE_VECTORS):
        i, j = n // TILE_VECTORS, n % TILE_VECTORS * LANES
        if i < rows:
            at, count = target.offset + i * target.stride + j, columns - j
            rest = kept.offset + i * kept.stride + j
            value = tile[n]
            if not first:
                value += load(kept.span, rest, LANES) if narrow else load(target.span, at, count)
            elif beta != 0:
                value += beta * load(target.span, at, count)
            if last and bias:
                value += load(bias, column + j, count)
            if narrow and not last:
                store(kept.span, rest, LANES, value)
            else:
                store(target.span, at, count, value)
