"""The gated linear unit on the CPU."""

from collections.abc import Callable

from mila_py.compute import CpuOperation, State
from mila_py.ops.glu.op import GluOp
from mila_py.tensor import Tensor


class CpuGluOp(GluOp, CpuOperation):
    def _forward(self, input: Tensor, output: Tensor, state: State) -> None:
        from mila_py.ops.glu import cpu_kernels

        self._launch(cpu_kernels.forward, input, output)

    def _backward(
        self, input: Tensor, output_grad: Tensor, input_grad: Tensor | None, state: State
    ) -> None:
        from mila_py.ops.glu import cpu_kernels

        self._launch(cpu_kernels.backward, input, output_grad, input_grad)

    def _launch(self, kernel: Callable[..., None], input: Tensor, *others: Tensor | None) -> None:
        # An exponential takes as long as streaming a few elements, so threads pay sooner.
        chunks, width = self._chunks(2 * input.size), input.shape[-1] // 2
        self.context.kernel(kernel, self._function_code).launch(
            chunks, self.config.negative_slope, width, input, *others
        )
