"""AdamW's launches on each device. Sizes that can change are in the table, not in a launch."""

import math
from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple

from mila_py.compute import CpuExecutionContext, CudaExecutionContext, ExecutionContext
from mila_py.optim.table import TILE
from mila_py.tensor import Tensor

KERNELS = Path(__file__).with_name("kernels.cu")
_BLOCK_SIZE = TILE // 4  # A thread takes one 16-byte pack of a tile.
_BLOCKS_PER_MULTIPROCESSOR = 32


class Settings(NamedTuple):
    """The update's constants. FP32 holds 1 - β and ln β far more precisely than it holds β."""

    first_rate: float
    second_rate: float
    log_beta1: float
    log_beta2: float
    epsilon: float
    weight_decay: float
    max_grad_norm: float

    @classmethod
    def of(cls, betas: tuple[float, float], *others: float) -> "Settings":
        logs = [math.log(beta) if beta else -math.inf for beta in betas]
        return cls._make([1 - betas[0], 1 - betas[1], *logs, *others])


class Launches(ABC):
    @abstractmethod
    def measure(self, grad_norm: Tensor) -> None:
        """Write the norm of the trainable parameters' gradients."""

    @abstractmethod
    def update(self, learning_rate: Tensor, grad_norm: Tensor | None, settings: Settings) -> None:
        """Update the trainable parameters, and count a step for each."""

    @abstractmethod
    def zero_gradients(self) -> None: ...


class CpuLaunches(Launches):
    def __init__(self, context: CpuExecutionContext, table: Tensor, tiles: int) -> None:
        from mila_py.optim import cpu_kernels

        self._context, self._table, self._kernels = context, table, cpu_kernels
        self._elements = tiles * TILE
        self._partials = context.empty(context.chunks(self._elements))

    def measure(self, grad_norm: Tensor) -> None:
        kernel, partials = self._context.kernel, self._partials
        kernel(self._kernels.sum_squares).launch(partials.size, self._table, partials)
        kernel(self._kernels.finish_norm).launch(1, partials, grad_norm)

    def update(self, learning_rate: Tensor, grad_norm: Tensor | None, settings: Settings) -> None:
        kernel = self._context.kernel
        chunks = self._context.chunks(3 * self._elements)  # It streams several tensors.
        kernel(self._kernels.update).launch(
            chunks, self._table, learning_rate, grad_norm, *settings
        )
        kernel(self._kernels.count_step).launch(1, self._table)

    def zero_gradients(self) -> None:
        kernel = self._context.kernel(self._kernels.zero_gradients)
        kernel.launch(self._context.chunks(self._elements), self._table)


class CudaLaunches(Launches):
    def __init__(self, context: CudaExecutionContext, table: Tensor, tiles: int) -> None:
        self._context, self._table = context, table
        self._blocks = max(1, min(tiles, _BLOCKS_PER_MULTIPROCESSOR * context.multiprocessors))
        self._partials = context.empty(self._blocks)
        self._ticket = context.zeros((), "int32")

    def measure(self, grad_norm: Tensor) -> None:
        self._launch("gradient_norm", self._partials, self._ticket, grad_norm)

    def update(self, learning_rate: Tensor, grad_norm: Tensor | None, settings: Settings) -> None:
        self._launch("adamw_update", self._ticket, learning_rate, grad_norm, *settings)

    def zero_gradients(self) -> None:
        self._launch("zero_gradients")

    def _launch(self, name: str, *arguments: Tensor | float | None) -> None:
        self._context.kernel(KERNELS, name).launch(
            self._blocks, _BLOCK_SIZE, self._table, *arguments
        )


def launches_for(context: ExecutionContext, table: Tensor, tiles: int) -> Launches:
    if isinstance(context, CpuExecutionContext):
        return CpuLaunches(context, table, tiles)
    if isinstance(context, CudaExecutionContext):
        return CudaLaunches(context, table, tiles)
    raise TypeError(f"AdamW runs on CPU and CUDA contexts, got {context}")
