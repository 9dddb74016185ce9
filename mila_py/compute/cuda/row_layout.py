"""How rows are dealt to threads. `rows.cuh` is the other half."""

from enum import IntEnum
from typing import NamedTuple

from mila_py.compute.op.kinds import Rows
from mila_py.tensor.shape import power_of_two, round_up

HELD_PER_THREAD = 16  # Elements of a row that a thread keeps in registers.
MOST_THREADS = 512
_WARP = 32
_SECTOR_ROWS = 8  # Strided rows side by side that fill a 32-byte sector in FP32.


class Layout(IntEnum):
    VECTOR_HELD = 0
    VECTOR_STREAMED = 1
    SCALAR_HELD = 2
    SCALAR_STREAMED = 3
    STRIDED_HELD = 4
    STRIDED_STREAMED = 5


class RowLaunch(NamedTuple):
    layout: Layout
    block: tuple[int, int]
    blocks: int  # That it takes to cover every row once.


def _whole_warps(threads: int) -> int:
    """A row's threads must be an aligned part of one warp, or whole warps."""
    return power_of_two(threads) if threads <= _WARP else round_up(threads, _WARP)


def lay_out(
    rows: Rows, pack: int, multiprocessors: int, block_size: int, threads_per_row: int
) -> RowLaunch:
    """`pack` is the elements in one load; a `threads_per_row` of 0 is chosen here."""
    needed = -(-rows.width // HELD_PER_THREAD)
    if rows.inner != 1:
        return _lay_out_strided(rows, needed, block_size, threads_per_row)
    threads = threads_per_row
    if not threads:
        loads = -(-rows.width // pack)
        # Enough threads for a row's loads to cover whole sectors, and with few rows enough to
        # give every multiprocessor a block.
        wanted = max(needed, _SECTOR_ROWS, multiprocessors * block_size // rows.total)
        threads = min(_whole_warps(max(needed, min(wanted, loads))), MOST_THREADS)
    held = threads >= needed
    if not held:
        threads = max(threads, _WARP)
    # A streamed row sums its columns straight into the block's partials, so it has the block.
    together = max(1, block_size // threads) if held else 1
    layout = Layout((Layout.VECTOR_HELD if pack > 1 else Layout.SCALAR_HELD) + (not held))
    return RowLaunch(layout, (threads, together), -(-rows.total // together))


def _lay_out_strided(rows: Rows, needed: int, block_size: int, threads_per_row: int) -> RowLaunch:
    """Neighbouring threads take neighbouring rows, which is what coalesces their loads."""
    threads = min(threads_per_row or power_of_two(needed), MOST_THREADS)
    widest = min(_WARP, power_of_two(rows.total))
    together = min(widest, MOST_THREADS // threads)
    if together < min(_SECTOR_ROWS, widest):
        # Holding such a row would waste most of every sector: a second pass costs less.
        together, threads = widest, MOST_THREADS // widest
    if not threads_per_row:  # A multiprocessor takes only so many blocks, however small.
        threads = max(threads, min(block_size // together, power_of_two(rows.width)))
    threads = max(threads, _WARP // together)
    layout = Layout.STRIDED_HELD if threads >= needed else Layout.STRIDED_STREAMED
    return RowLaunch(layout, (together, threads), -(-rows.total // together))
