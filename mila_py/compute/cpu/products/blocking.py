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
