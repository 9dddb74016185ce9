"""How a product is cut into the blocks that `gemm` takes, and the scratch that they need."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from mila_py.compute.cpu.products.gemm import Block, slab_size
from mila_py.compute.cpu.products.tiles import TILE_COLUMNS

_DEPTH = 768
# A block of B has this many floats for each thread, so that a launch is worth its cost. That is
# about a core's share of the last cache.
_BLOCK_FLOATS = 1 << 18
_MOST_THREADS = 16  # Beyond this, blocks grow no larger.
_OWN_FLOATS = 1 << 16  # In a block that one core keeps: half of a small second-level cache.
_MOST_UNSHARED_ROWS = 144
# These bound the FP32 sums of a 16-bit result.
_KEPT_ROWS, _KEPT_COLUMNS = 1056, 1024


def _whole_tiles(count: int) -> int:
    return -(-count // TILE_COLUMNS) * TILE_COLUMNS


def _even_part(total: int, most: int) -> int:
    """The size, in whole tiles, that cuts `total` into the fewest and most equal parts."""
    parts = -(-total // max(TILE_COLUMNS, most - most % TILE_COLUMNS))
    return _whole_tiles(-(-total // parts))


class Blocking(NamedTuple):
    """The most terms that a tile sums at once, and the most columns in a block; 0 for no choice."""

    depth: int
    columns: int

    def scratch(self, m: int, n: int, k: int, chunks: int, narrow: bool) -> tuple[int, int, int]:
        """Floats for panels, for a slab and for sums. They also serve every smaller product."""
        depth = min(_whole_tiles(k), self.depth or _DEPTH)
        panels = min(_whole_tiles(n) * _whole_tiles(k), _BLOCK_FLOATS * min(chunks, _MOST_THREADS))
        sums = min(m, _KEPT_ROWS) * min(_whole_tiles(n), _KEPT_COLUMNS)
        return panels, slab_size(depth), sums if narrow and k > depth else 0

    def blocks(
        self, m: int, n: int, k: int, room: int, narrow: bool
    ) -> Iterator[tuple[int, int, Block]]:
        """The first row, the rows and the block of each step. The panels have `room` floats."""
        depth = _even_part(k, self.depth or _DEPTH)
        keeps_sums = narrow and k > depth
        most = min(self.columns or n, _KEPT_COLUMNS if keeps_sums else n)
        columns = _even_part(n, min(_whole_tiles(most), room // depth))
        terms = k if _whole_tiles(k) * columns <= room else room // columns // depth * depth
        rows = _KEPT_ROWS if keeps_sums else m
        for top in range(0, m, rows):
            for left in range(0, n, columns):
                for front in range(0, k, terms):
                    block = Block(front, min(terms, k - front), left, min(columns, n - left), depth)
                    yield top, min(rows, m - top), block

    def unshared(
        self, m: int, n: int, k: int, chunks: int, room: int, sums: int
    ) -> tuple[int, int] | None:
        """The columns and depth of each chunk's own blocks; None if sharing suits it better.

        There is `room` for panels. If sums are kept, there is room for that many of them.
        """
        depth = _even_part(k, self.depth or _DEPTH)
        wanted = max(TILE_COLUMNS, self.columns or _OWN_FLOATS // depth)
        most = min(wanted, room // chunks // depth)
        if sums and k > depth:
            most = min(most, sums // chunks // m)
        is_large = n * k >= chunks * _OWN_FLOATS and n >= chunks * TILE_COLUMNS
        if m > _MOST_UNSHARED_ROWS or not is_large or most < TILE_COLUMNS:
            return None
        return _even_part(-(-n // chunks), most), depth
