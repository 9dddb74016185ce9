"""Gradients laid end to end, and cut into a few buckets that pass in turn through one buffer.

Each bucket has a table in the layout of `optim/table.py`, so one launch fills or empties the
buffer. A row is a run of one gradient: `grad` is where it lives, `value` its place in the buffer.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mila_py.compute import CpuExecutionContext, CudaExecutionContext, ExecutionContext
from mila_py.compute.cuda.launcher import is_aligned
from mila_py.optim.table import TILE, Row
from mila_py.tensor import DeviceType, Tensor

KERNELS = Path(__file__).with_name("kernels.cu")
# FP32 elements in a bucket. The CPU's stays in the cache between packing, summing and unpacking;
# a GPU's is large enough that the latency of a ring of many ranks is small beside its transfer.
CAPACITY = {DeviceType.CPU: 1 << 20, DeviceType.CUDA: 1 << 25}
_PACK = 4  # Elements in a 16-byte load.
_BLOCKS_PER_MULTIPROCESSOR = 32


class _Bucket(NamedTuple):
    table: Tensor
    tiles: int
    buffer: Tensor


class Buckets:
    """It keeps only the gradients' addresses, and so does not keep them alive."""

    def __init__(self, context: ExecutionContext, gradients: Sequence[Tensor]) -> None:
        self._context = context
        capacity = CAPACITY[context.device.type]
        buffer = context.empty(min(capacity, sum(grad.size for grad in gradients)))
        # Ragged sizes go last, so that the rest are aligned with no padding to send.
        ordered = sorted(gradients, key=lambda grad: grad.size % _PACK != 0)
        self._buckets = [self._bucket(runs, buffer) for runs in _cut(ordered, capacity)]

    def reduce(self, scale: float, add_up: Callable[[Tensor], None]) -> None:
        """Replace the gradients with what `add_up` makes of `scale` times them.

        A scale of 0 gives zeros, whatever the gradients hold.
        """
        for bucket in self._buckets:
            if scale:
                self._move(bucket, True, scale)
            else:
                bucket.buffer.fill(0)
            add_up(bucket.buffer)
            self._move(bucket, False, 1.0)

    def _bucket(self, runs: Sequence[Tensor], buffer: Tensor) -> _Bucket:
        words, tiles, filled = [len(runs), len(runs)], 0, 0
        for run in runs:
            place = buffer[filled : filled + run.size]
            words += Row(
                tiles, run.size, place.address, run.address, aligned=is_aligned(place, run)
            )
            tiles += -(-run.size // TILE)
            filled += run.size
        words += Row(tiles)
        table = self._context.tensor(np.array(words, np.uint64).view(np.int32))
        return _Bucket(table, tiles, buffer[:filled])

    def _move(self, bucket: _Bucket, packing: bool, scale: float) -> None:
        context, arguments = self._context, (bucket.table, packing, scale)
        if isinstance(context, CudaExecutionContext):
            blocks = min(bucket.tiles, _BLOCKS_PER_MULTIPROCESSOR * context.multiprocessors)
            context.kernel(KERNELS, "move_gradients").launch(blocks, TILE // _PACK, *arguments)
        elif isinstance(context, CpuExecutionContext):
            from mila_py.distributed import cpu_kernels

            chunks = context.chunks(bucket.buffer.size)
            context.kernel(cpu_kernels.move_gradients).launch(chunks, *arguments)
        else:
            raise TypeError(f"gradients are averaged on CPU and CUDA contexts, got {context}")


def _cut(gradients: Sequence[Tensor], capacity: int) -> Iterator[list[Tensor]]:
    runs: list[Tensor] = []
    room = capacity
    for grad in gradients:
        rest = grad.reshape(grad.size)
        while rest.size:
            runs.append(rest[:room])
            rest, room = rest[room:], room - runs[-1].size
            if not room:
                yield runs
                runs, room = [], capacity
    if runs:
        yield runs
