"""How a product of whole tensors is cut into chunks and blocks, and its launch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path

from mila_py.compute.cpu.context import CpuExecutionContext
from mila_py.compute.cpu.products import kernels
from mila_py.compute.cpu.products.gemm import Blocks, scratch_size
from mila_py.compute.cpu.products.tiles import TILE_COLUMNS, TILE_ROWS
from mila_py.tensor import Tensor

_FEW_ROWS = 4  # Up to here, packing B costs more than it saves.
_PACKING_ROWS = 32  # Packing a block of B takes as long as multiplying it by this many rows.
_FMAS_PER_ELEMENT = 32  # Multiply-adds done in the time that one element is streamed.
_BLOCK_ROWS = 1056  # Bounds the FP32 sums of a 16-bit result.
_DEPTH = 576


@functools.cache
def _cache_floats() -> int:
    """The floats in a packed block of B: half the second-level cache, as A and C pass through."""
    try:
        text = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        kibibytes = int(text.strip().removesuffix("K"))
    except (OSError, ValueError):
        kibibytes = 512
    return min(max(kibibytes, 256), 2048) * 1024 // 2 // 4


def _ceil(count: int, unit: int) -> int:
    return -(-count // unit)


def _even_block(total: int, most: int) -> int:
    """The size, in whole tiles, that cuts `total` into the fewest and most equal blocks."""
    tiles = _ceil(total, TILE_COLUMNS)
    return _ceil(tiles, _ceil(tiles, max(1, most // TILE_COLUMNS))) * TILE_COLUMNS


class Products:
    """Launches products for one op. A `chunks`, `depth` or `columns` of 0 goes by the size."""

    def __init__(
        self, context: CpuExecutionContext, chunks: int = 0, depth: int = 0, columns: int = 0
    ) -> None:
        self._context, self._chunks, self._depth, self._columns = context, chunks, depth, columns
        self._scratch: Tensor

    def reserve(
        self, take: Callable[[tuple[int, int]], Tensor], narrow: bool, *sizes: tuple[int, int, int]
    ) -> None:
        """At build: `take` scratch for products up to each (m, n, k), 16-bit if `narrow`."""
        chunks = max(self._chunk_count(*size) for size in sizes)
        self._scratch = take((chunks, max(self._most_scratch(*size, narrow) for size in sizes)))

    def multiply(
        self,
        a: Tensor,
        b: Tensor,
        c: Tensor,
        size: tuple[int, int, int],
        *,
        transpose_a: bool = False,
        transpose_b: bool = False,
        beta: float = 0.0,
        bias: Tensor | None = None,
    ) -> None:
        """C = A B + beta · C + bias, where `size` is (m, n, k) and C is m × n."""
        (m, n, k), context = size, self._context
        chunks = min(self._chunk_count(m, n, k), self._scratch.shape[0])
        if m <= _FEW_ROWS and transpose_b and not transpose_a and not beta:
            context.kernel(kernels.dot_rows).launch(chunks, m, n, k, a, b, c, bias)
            return
        down, across = _grid(m, n, chunks)
        depth = _even_block(k, self._most_depth(transpose_a))
        width = _ceil(_ceil(n, TILE_COLUMNS), across) * TILE_COLUMNS
        columns = _even_block(width, self._columns or _cache_floats() // depth)
        rows = min(m, _BLOCK_ROWS) if c.dtype.itemsize < 4 and k > depth else m
        context.kernel(kernels.product, transpose_a, transpose_b).launch(
            down * across, m, n, k, a, b, beta, c, bias,
            across, rows, depth, columns, self._scratch[: down * across],
        )  # fmt: skip

    def _most_depth(self, transpose_a: bool) -> int:
        return self._depth or (256 if transpose_a else _DEPTH)

    def _chunk_count(self, m: int, n: int, k: int) -> int:
        work = m * n * k // _FMAS_PER_ELEMENT + m * k + k * n + m * n
        return self._chunks or self._context.chunks(work)

    def _most_scratch(self, m: int, n: int, k: int, narrow: bool) -> int:
        """The most over every depth that a smaller product may choose."""
        width = _ceil(n, TILE_COLUMNS) * TILE_COLUMNS
        deepest = min(_ceil(k, TILE_COLUMNS) * TILE_COLUMNS, self._most_depth(False))
        least_split = self._most_depth(True) // 2  # Blocks of a split sum are no shallower.
        sizes = []
        for depth in range(TILE_COLUMNS, max(deepest, TILE_COLUMNS) + 1, TILE_COLUMNS):
            columns = max(TILE_COLUMNS, min(width, self._columns or _cache_floats() // depth))
            blocks = Blocks(min(m, _BLOCK_ROWS), depth, columns)
            sizes.append(scratch_size(blocks, narrow and k > depth >= least_split))
        return _ceil(max(sizes), TILE_COLUMNS) * TILE_COLUMNS


def _grid(m: int, n: int, chunks: int) -> tuple[int, int]:
    """Chunks down and across C. Those in one column each pack the same B, so across is cheaper."""
    strips, panels = _ceil(m, TILE_ROWS), _ceil(n, TILE_COLUMNS)

    def time(grid: tuple[int, int]) -> int:
        return (_ceil(strips, grid[0]) * TILE_ROWS + _PACKING_ROWS) * _ceil(panels, grid[1])

    widths = range(1, min(chunks, panels) + 1)
    return min(((min(strips, chunks // across), across) for across in widths), key=time)
