"""Dropout on CUDA."""

from pathlib import Path

from mila_py.compute import CudaExecutionContext, CudaOperation
from mila_py.ops.dropout.op import DropoutOp
from mila_py.tensor import Tensor

KERNELS = Path(__file__).with_name("kernels.cu")


def take_draw(context: CudaExecutionContext, following: Tensor | None, draw: Tensor) -> None:
    context.kernel(KERNELS, "dropout_take_draw").launch(1, 1, following, draw)


class CudaDropoutOp(DropoutOp, CudaOperation):
    def _take_draw(self, draw: Tensor) -> None:
        take_draw(self.context, self._next, draw)

    def _drop(
        self, threshold: int, scale: float, draw: Tensor, source: Tensor, target: Tensor
    ) -> None:
        arguments = threshold, scale, draw, source, target
        self._launch_elementwise(KERNELS, "dropout_drop", source.size, *arguments)
