"""Launching the attention of one new token with a KV cache.

decoding_streamed.cu explains the fast kernel, and decoding.cu the simple one. decoding_pieces.cuh
explains how both deal the keys to their blocks.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from mila_py.compute.cuda.launcher import TemplateArgument
from mila_py.ops.attention.cuda_call import ALIGNMENT, WARP, WARPS, Call, Scratch, Setup, ceil
from mila_py.tensor import Tensor
from mila_py.tensor.shape import power_of_two

SIMPLE = Path(__file__).with_name("decoding.cu")
STREAMED = SIMPLE.with_name("decoding_streamed.cu")
THREADS = WARP * WARPS
# The keys that a warp takes at a time, by the widest head that a variant serves.
WARP_KEYS = {32: 64, 64: 32, 128: 16, 256: 16, 512: 32}
LEAST_STREAMED_HEAD = 32  # In narrower ones, most of a tile would be padding.
SCHEDULE_SPACE = {
    # Fewer blocks leave fewer pieces to merge, and more hide each other's beginnings and ends.
    "blocks_per_multiprocessor": (4, 2, 8, 1),
    # In tiles. A short context is quicker in more blocks, until merging their pieces costs more.
    "least_share": (3, 6),
    # Of 16 KB. A longer ring keeps more in flight for one block, and lets fewer blocks fit.
    "stages": (4, 3, 6),
}
_STAGE_BYTES, _LEAST_STAGES = 16 << 10, 3
_MOST_OCCUPANCY = 2048 // THREADS
_MMA_ROWS, _HEADS_AT_ONCE, _HEADER, _ENTRY = 16, 4, 4, 1  # As in the kernels.
_WIDEST_NARROW_HEAD = 256  # A wider one takes more of each lane's registers, or more warps.


class Preparation(NamedTuple):
    """What the launch first does to the queries and the new key: their norms, and then RoPE."""

    query_weight: Tensor | None = None
    key_weight: Tensor | None = None
    epsilon: float = 0.0
    unit_offset: float = 0.0
    rates: Tensor | None = None
    pairs: int = 0
    interleaved: bool = False
    magnitude: float = 1.0
    norms_values: bool = False


class Method(NamedTuple):
    """A kernel, and how its blocks work."""

    source: Path
    name: str
    template: tuple[TemplateArgument, ...]
    team_heads: int  # The query heads that share each read of the cache.
    tile: int  # In keys.
    stages: int
    shared_bytes: int

    def teams(self, call: Call) -> int:
        return ceil(call.heads // call.kv_heads, self.team_heads)

    def units(self, call: Call, rows: int) -> int:
        return rows * call.kv_heads * self.teams(call)

    def blocks(
        self, call: Call, rows: int, schedule: Mapping[str, int], multiprocessors: int,
        occupancy: int = _MOST_OCCUPANCY,
    ) -> int:  # fmt: skip
        """One wave, or fewer if full caches could not use so many."""
        wave = min(occupancy, schedule["blocks_per_multiprocessor"]) * multiprocessors
        tiles = _ENTRY + ceil(min(call.capacity, call.back + 1), self.tile)
        return min(wave, self.units(call, rows) * ceil(tiles, schedule["least_share"]))


def _slice(head_dim: int) -> int:
    """The elements of a head that one lane holds."""
    return ALIGNMENT if head_dim <= _WIDEST_NARROW_HEAD else 2 * ALIGNMENT


def cache_width(head_dim: int) -> int:
    return ceil(head_dim, _slice(head_dim)) * _slice(head_dim)


def streamed(call: Call, stages: int) -> Method:
    size = min(size for size in WARP_KEYS if size >= call.width)
    keys, group = WARP_KEYS[size], call.heads // call.kv_heads
    warps = WARPS if size <= _WIDEST_NARROW_HEAD else 1  # That have keys or heads of their own.
    team_heads = ceil(group, ceil(group, warps * _MMA_ROWS))
    parts = warps // ceil(team_heads, _MMA_ROWS)
    tile_bytes = warps * keys * size * 2
    stages = max(_LEAST_STAGES, stages * _STAGE_BYTES // tile_bytes)
    name, shared_bytes = "attention_decode_streamed", stages * tile_bytes
    return Method(STREAMED, name, (size, keys), team_heads, parts * keys, stages, shared_bytes)


def simple(call: Call) -> Method:
    held = _slice(call.head_dim)
    lanes = power_of_two(call.width // held)
    readers, team_heads = THREADS // lanes, min(_HEADS_AT_ONCE, call.heads // call.kv_heads)
    shared_bytes = 4 * readers * _HEADS_AT_ONCE * (_HEADER + lanes * held)
    return Method(SIMPLE, "attention_decode", (held,), team_heads, 2 * readers, 0, shared_bytes)


class Decoding:
    def __init__(self, setup: Setup, scratch: Scratch) -> None:
        self._setup, call, schedule = setup, setup.largest, setup.schedule
        # The streamed kernel takes a query's largest score before it scales it.
        fits = call.head_dim >= LEAST_STREAMED_HEAD and 1e-30 < setup.scale < 1e30
        has_mma = setup.dtype.itemsize == 2 and setup.context.architecture >= 80
        is_streamed = fits and has_mma and schedule["flash"]
        self._method = method = streamed(call, schedule["stages"]) if is_streamed else simple(call)
        units = method.units(call, setup.rows)
        blocks = method.blocks(call, setup.rows, schedule, setup.context.multiprocessors)
        record = _HEADER + call.width
        self._partials = scratch("partials", (blocks + units, method.team_heads, record))
        self._tickets = scratch("tickets", units, "int32", zeroed=True)

    def forward(
        self, call: Call, input: Tensor, output: Tensor, cache: Tensor, overflow: Tensor,
        preparation: Preparation,
    ) -> None:  # fmt: skip
        setup, method, rows = self._setup, self._method, input.shape[0]
        kernel = setup.context.kernel(method.source, method.name, setup.dtype, *method.template)
        occupancy = kernel.occupancy(THREADS, method.shared_bytes)
        blocks = method.blocks(call, rows, setup.schedule, setup.context.multiprocessors, occupancy)
        kernel.launch(
            blocks, THREADS, *call, rows, method.teams(call), method.team_heads, method.tile,
            setup.schedule["least_share"], method.stages, setup.scale, input, *preparation, cache,
            overflow, self._partials, self._tickets, output, shared_bytes=method.shared_bytes,
        )  # fmt: skip
