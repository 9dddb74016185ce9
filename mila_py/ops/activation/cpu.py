"""An activation function on the CPU."""

from collections.abc import Callable

from mila_py.compute import CpuOperation, State
from mila_py.ops.activation.op import ActivationOp
from mila_py.tensor import Tensor


class CpuActivationOp(ActivationOp, CpuOperation):
    def _forward(self, input: Tensor, output: Tensor, state: State) -> None:
        from mila_py.ops.activation import cpu_kernels

        self._launch(cpu_kernels.forward, input, output)

    def _backward(
        self, input: Tensor, output_grad: Tensor, input_grad: Tensor | None, state: State
    ) -> None:
        from mila_py.ops.activation import cpu_kernels

        self._launch(cpu_kernels.backward, input, output_grad, input_grad)

    def _launch(self, kernel: Callable[..., None], input: Tensor, *others: Tensor | None) -> None:
        # An exponential takes as long as streaming a few elements, so threads pay sooner.
        cost = 1 if self.config.function in ("relu", "leaky_relu") else 3
        self.context.kernel(kernel, self._function_code).launch(
            self._chunks(cost * input.size), self.config.negative_slope, input, *others
        )
