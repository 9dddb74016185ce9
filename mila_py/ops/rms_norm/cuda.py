"""RMS normalisation on CUDA: one launch forward, two backward."""

from pathlib import Path

from mila_py.compute import BuildContext, CudaRowOperation, State
from mila_py.ops.rms_norm.op import RmsNormOp
from mila_py.tensor import Tensor

KERNELS = Path(__file__).with_name("kernels.cu")


class CudaRmsNormOp(RmsNormOp, CudaRowOperation):
    def _build(self, build: BuildContext) -> None:
        self._new_gradient_partials()

    def _forward(self, input: Tensor, output: Tensor, state: State) -> None:
        tensors = input, self.parameter("weight"), self.parameter("bias"), output
        self._launch_rows(
            KERNELS,
            "rms_norm_forward",
            input.shape,
            *tensors,
            state.get("rstd"),
            self.config.epsilon,
            self.config.unit_offset,
            packed=tensors,
            template=[self._parameter_type],
        )

    def _backward(
        self, input: Tensor, output_grad: Tensor, input_grad: Tensor | None, state: State
    ) -> None:
        tensors = input, self.parameter("weight"), output_grad, input_grad
        partials = self._gradient_partials("weight"), self._gradient_partials("bias")
        blocks = self._launch_rows(
            KERNELS,
            "rms_norm_backward",
            input.shape,
            *tensors,
            state["rstd"],
            *partials,
            self.config.unit_offset,
            packed=tensors,
            template=[self._parameter_type],
            keeps_partials=any(partials),
        )
        self._add_gradient_partials(blocks)
