"""An activation function on CUDA."""

from pathlib import Path

from mila_py.compute import CudaOperation, State
from mila_py.ops.activation.op import ActivationOp
from mila_py.tensor import Tensor

KERNELS = Path(__file__).with_name("kernels.cu")


class CudaActivationOp(ActivationOp, CudaOperation):
    def _forward(self, input: Tensor, output: Tensor, state: State) -> None:
        self._launch("activation_forward", input, output)

    def _backward(
        self, input: Tensor, output_grad: Tensor, input_grad: Tensor | None, state: State
    ) -> None:
        self._launch("activation_backward", input, output_grad, input_grad)

    def _launch(self, name: str, input: Tensor, *others: Tensor | None) -> None:
        function = self._function_code, self.config.negative_slope
        self._launch_elementwise(KERNELS, name, input.size, *function, input, *others)
