"""The vector add on the CPU."""

from mila_py.compute import CpuOperation, State
from mila_py.ops.residual.op import ResidualOp
from mila_py.tensor import Tensor


class CpuResidualOp(ResidualOp, CpuOperation):
    def _forward(self, a: Tensor, b: Tensor, output: Tensor, state: State) -> None:
        from mila_py.ops.residual import cpu_kernels

        kernel = self.context.kernel(cpu_kernels.forward)
        kernel.launch(self._chunks(a.size), a, b, output, self.config.scaling_factor)

    def _spread(self, output_grad: Tensor, a_grad: Tensor | None, b_grad: Tensor | None) -> None:
        from mila_py.ops.residual import cpu_kernels

        kernel, chunks = self.context.kernel(cpu_kernels.backward), self._chunks(output_grad.size)
        kernel.launch(chunks, output_grad, a_grad, b_grad, self.config.scaling_factor)
