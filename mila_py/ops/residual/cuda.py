"""The vector add on CUDA."""

from pathlib import Path

from mila_py.compute import CudaOperation, State
from mila_py.ops.residual.op import ResidualOp
from mila_py.tensor import Tensor

KERNELS = Path(__file__).with_name("kernels.cu")


class CudaResidualOp(ResidualOp, CudaOperation):
    def _forward(self, a: Tensor, b: Tensor, output: Tensor, state: State) -> None:
        scale = self.config.scaling_factor
        self._launch_elementwise(KERNELS, "residual_forward", a.size, a, b, output, scale)

    def _spread(self, output_grad: Tensor, a_grad: Tensor | None, b_grad: Tensor | None) -> None:
        arguments = output_grad, a_grad, b_grad, self.config.scaling_factor
        self._launch_elementwise(KERNELS, "residual_backward", output_grad.size, *arguments)
