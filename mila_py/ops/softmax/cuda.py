"""Softmax on CUDA: one launch each way."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from mila_py.compute import CudaRowOperation, State
from mila_py.ops.softmax.op import STATISTICS, SoftmaxOp
from mila_py.tensor import Tensor

KERNELS = Path(__file__).with_name("kernels.cu")


class CudaSoftmaxOp(SoftmaxOp, CudaRowOperation):
    def schedule_space(self) -> Mapping[str, Sequence[int]]:
        space = dict(super().schedule_space())
        del space["blocks_per_multiprocessor"]  # It keeps no partial sums, so has no such bound.
        return space

    def _forward(self, input: Tensor, output: Tensor, state: State) -> None:
        self._launch("softmax_forward", state, input, output)

    def _backward(
        self, input: Tensor, output_grad: Tensor, input_grad: Tensor | None, state: State
    ) -> None:
        self._launch("softmax_backward", state, input, output_grad, input_grad)

    def _launch(self, name: str, state: State, input: Tensor, *others: Tensor | None) -> None:
        tensors, statistics = (input, *others), map(state.get, STATISTICS)
        self._launch_rows(KERNELS, name, input.shape, *tensors, *statistics, packed=tensors)
