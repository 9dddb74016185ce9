"""Pooling on CUDA: one launch each way, and a second for the backward of a maximum."""

from pathlib import Path

from mila_py.compute import CudaOperation, State
from mila_py.compute.cuda.launcher import PACK_BYTES
from mila_py.ops.pooling.op import PoolingOp
from mila_py.tensor import Tensor
from mila_py.tensor.shape import power_of_two

KERNELS = Path(__file__).with_name("kernels.cu")
_THREADS = 256  # As in kernels.cu.
_LINE_BYTES = 128  # Of each token, for one block.


class CudaPoolingOp(PoolingOp, CudaOperation):
    def _forward(self, input: Tensor, output: Tensor, state: State) -> None:
        (_, tokens, width), itemsize = input.shape, self.data_type.itemsize
        aligned = width * itemsize % PACK_BYTES == 0 and self._can_pack(input, output)
        pack = PACK_BYTES // itemsize if aligned else 1
        across = _LINE_BYTES // (pack * itemsize)
        # A batch has too few columns to fill the GPU, so threads also share out the tokens.
        picked = 1 if self.picks_one_token else tokens
        down = min(_THREADS // across, power_of_two(picked))
        blocks = output.shape[0] * -(-width // (across * pack))
        kernel = self.context.kernel(KERNELS, "pooling_forward", self.data_type, aligned)
        kernel.launch(blocks, (across, down), *self._placement(input), input, output)

    def _backward(
        self, input: Tensor, output_grad: Tensor, input_grad: Tensor | None, state: State
    ) -> None:
        arguments = *self._placement(input), output_grad, input_grad
        widths = input.shape[2:]
        self._launch_elementwise(KERNELS, "pooling_backward", input.size, *arguments, widths=widths)
        if self.config.mode == "max":
            kernel = self.context.kernel(KERNELS, "send_to_maxima", self.data_type)
            kernel.launch(-(-output_grad.size // _THREADS), _THREADS, *arguments, input)

    def _placement(self, input: Tensor) -> tuple[int | Tensor | None, ...]:
        rows, tokens, width = input.shape
        return width, rows, tokens, *self._layout(input.shape)
