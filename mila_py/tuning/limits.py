"""What the machine can do at best, as calls to time beside an op's."""

from __future__ import annotations

import functools

from mila_py.compute import CpuExecutionContext, CudaExecutionContext, ExecutionContext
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


def bare_transfers(context: ExecutionContext, footprint: int) -> tuple[int, dict[str, list[Call]]]:
    """Ways to touch `footprint` bytes once with no arithmetic, and how many bytes each moves.

    "copy" reads one half and writes the other. A CPU also has "copy streamed", which writes as
    the ops do and keeps large copies out of the cache, and "read", which reads both halves.
    """
    size = max(1, footprint // 8)
    sets = range(sets_to_rotate(context, footprint))
    pairs = [(context.ones(size), context.zeros(size)) for _ in sets]
    steps = {"copy": [functools.partial(target.copy_from, source) for source, target in pairs]}
    if isinstance(context, CpuExecutionContext):
        from mila_py.tuning import cpu_kernels

        chunks = context.chunks(size)
        copy, read = (context.kernel(k).launch for k in (cpu_kernels.copy, cpu_kernels.read))
        steps["copy streamed"] = [functools.partial(copy, chunks, *pairs[0])]
        steps["read"] = [functools.partial(read, chunks, *pairs[0], context.empty(chunks))]
    return 8 * size, {
        name: [context.capture(step).replay for step in each] for name, each in steps.items()
    }
