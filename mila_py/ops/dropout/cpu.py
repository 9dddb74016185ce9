"""Dropout on the CPU."""

from mila_py.compute import CpuExecutionContext, CpuOperation
from mila_py.ops.dropout.op import DropoutOp
from mila_py.tensor import Tensor


def take_draw(context: CpuExecutionContext, following: Tensor | None, draw: Tensor) -> None:
    from mila_py.ops.dropout import cpu_kernels

    context.kernel(cpu_kernels.take_draw).launch(1, following, draw)


class CpuDropoutOp(DropoutOp, CpuOperation):
    def _take_draw(self, draw: Tensor) -> None:
        take_draw(self.context, self._next, draw)

    def _drop(
        self, threshold: int, scale: float, draw: Tensor, source: Tensor, target: Tensor
    ) -> None:
        from mila_py.ops.dropout import cpu_kernels

        # A random word takes as long as streaming an element, so threads pay sooner.
        kernel, chunks = self.context.kernel(cpu_kernels.drop), self._chunks(2 * source.size)
        kernel.launch(chunks, threshold, scale, draw, source, target)
