"""What the machine can do at best, as calls to time beside an op's."""

from __future__ import annotations

import functools

from mila_py.compute import CudaExecutionContext, ExecutionContext
from mila_py.tuning.timer import Call

_MOST_SETS = 256


def cache_bytes(context: ExecutionContext) -> int:
    """The cache that timed inputs must not stay in: a GPU's L2. A CPU is timed with warm caches."""
    if not isinstance(context, CudaExecutionContext):
        return 0
    import cupy

    return int(cupy.cuda.Device(context.device.index).attributes["L2CacheSize"])


def sets_to_rotate(context: ExecutionContext, footprint: int) -> int:
    """How many sets of tensors, of `footprint` bytes each, push each other out of the cache.

    Work so small that it would take hundreds is bound by its launch, and gets one.
    """
    sets = -(-2 * cache_bytes(context) // max(1, footprint))
    return sets if 1 <= sets <= _MOST_SETS else 1


def plain_copies(context: ExecutionContext, footprint: int) -> tuple[int, dict[str, list[Call]]]:
    """The bytes that a copy within `footprint` bytes reads and writes, and each way to make it."""
    size = max(1, footprint // 8)
    sets = range(sets_to_rotate(context, footprint))
    pairs = [(context.ones(size), context.zeros(size)) for _ in sets]
    steps = [functools.partial(target.copy_from, source) for source, target in pairs]
    return 8 * size, {"copy": [context.capture(step).replay for step in steps]}
