"""The gated linear unit on CUDA."""

from pathlib import Path

from mila_py.compute import CudaOperation, State
from mila_py.ops.glu.op import GluOp
from mila_py.tensor import Tensor

KERNELS = Path(__file__).with_name("kernels.cu")


class CudaGluOp(GluOp, CudaOperation):
    def _forward(self, input: Tensor, output: Tensor, state: State) -> None:
        self._launch("glu_forward", input, output)

    def _backward(
        self, input: Tensor, output_grad: Tensor, input_grad: Tensor | None, state: State
    ) -> None:
        self._launch("glu_backward", input, output_grad, input_grad)

    def _launch(self, name: str, input: Tensor, *others: Tensor | None) -> None:
        width = input.shape[-1] // 2
        arguments = width, self._function_code, self.config.negative_slope, input, *others
        self._launch_elementwise(KERNELS, name, input.size // 2, *arguments, widths=[width])
