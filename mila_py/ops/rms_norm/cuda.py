"""RMS normalisation on CUDA: one launch forward, two backward.

In inference, the linear layer that follows may do the norm of a few rows in its own launch.
"""

from pathlib import Path

from mila_py.compute import BuildContext, CudaRowOperation, Operation, State
from mila_py.compute.cuda.launcher import PACK_BYTES, is_aligned
from mila_py.ops.common.normalization import Terms
from mila_py.ops.linear.cuda import CudaLinearOp
from mila_py.ops.rms_norm.op import RmsNormOp
from mila_py.tensor import Tensor

KERNELS = Path(__file__).with_name("kernels.cu")


class CudaRmsNormOp(RmsNormOp, CudaRowOperation):
    fuses_residual_add = True

    def _build(self, build: BuildContext) -> None:
        self._new_gradient_partials()

    def _can_lead_into(self, following: Operation) -> bool:
        # A subclass may do more than these kernels do, as one with LoRA adapters does.
        are_exact = type(self) is CudaRmsNormOp and type(following) is CudaLinearOp
        return are_exact and not self.config.has_bias

    def _forward(
        self,
        input: Tensor,
        output: Tensor,
        state: State,
        terms: Terms | None = None,
        then: tuple[CudaLinearOp, Tensor] | None = None,
    ) -> None:
        if then and self._fits_in(*then, input, terms):
            linear, product = then
            norm = self._parameters["weight"], self.config.epsilon, self.config.unit_offset
            linear._forward_with(input, product, norm=norm, terms=terms)
            return
        a, b, b_scale = terms or (None, None, 0.0)
        tensors = a, b, input, self.parameter("weight"), self.parameter("bias"), output
        self._launch_rows(
            KERNELS,
            "rms_norm_forward",
            input.shape,
            *tensors,
            state.get("rstd"),
            b_scale,
            self.config.epsilon,
            self.config.unit_offset,
            packed=tensors,
            template=[self._parameter_type],
        )
        if then:
            linear, product = then
            linear.forward(output, product)

    def _fits_in(
        self, linear: CudaLinearOp, product: Tensor, input: Tensor, terms: Terms | None
    ) -> bool:
        """Whether the launch that writes `product` can do this norm too."""
        rows, weight = self.rows(input.shape), self._parameters["weight"]
        added = terms[:2] if terms else ()
        # Blocks read the whole input, and some write their results before others have begun.
        clobbers = any(product._overlaps(t) for t in (input, *added))
        clobbers |= any(input._overlaps(t) for t in added)
        return (
            (rows.width, rows.inner) == (input.shape[-1], 1)
            and weight.dtype is self.data_type
            and weight.nbytes % PACK_BYTES == 0
            and is_aligned(input, weight, *added)
            and linear._has_few_rows(rows.total)
            and vars(linear).keys().isdisjoint({"forward", "_forward"})  # As a user may set them.
            and not clobbers
        )

    def _backward(
        self,
        input: Tensor,
        output_grad: Tensor,
        input_grad: Tensor | None,
        state: State,
        addend: Tensor | None = None,
    ) -> None:
        tensors = input, self.parameter("weight"), output_grad, input_grad, addend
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
