"""Dropout: the contract."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Self

import numpy as np

from mila_py.compute import (
    ElementwiseOperation,
    ExecutionContext,
    State,
    TensorSpec,
    UnaryOperation,
)
from mila_py.compute.config_checks import check_float, check_int
from mila_py.compute.specs import Array
from mila_py.ops.dropout import reference
from mila_py.tensor import Shape, Tensor, TensorDataType
from mila_py.tensor.data_type import DataTypeLike


@dataclass(frozen=True)
class DropoutConfig:
    """With no `seed`, each op takes its context's next one, so layers differ and runs repeat."""

    probability: float
    _: KW_ONLY
    seed: int | None = None

    def __post_init__(self) -> None:
        check_float(self, "probability", least=0, most=1)
        if self.seed is not None:
            check_int(self, "seed", least=0)
            if self.seed >= 2**64:
                raise ValueError(f"DropoutConfig: seed must be below 2**64, got {self.seed}")


class DropoutOp(UnaryOperation[DropoutConfig], ElementwiseOperation[DropoutConfig]):
    """Multiplies each element by 0, with `probability`, or else by 1 / (1 − probability).

    The mask is a function of the seed, the number of training forwards so far and the element's
    index; see `reference.py`. It is never stored: forward caches those two numbers as the `draw`,
    from which backward makes it again. In eval mode the op is a copy, and the counter stands still.

    The output may be the input, and `input_grad` may be `output_grad`.
    """

    backward_reads_input = False
    in_place = frozenset({("output", "input"), ("input_grad", "output_grad")})

    def __init__(
        self, context: ExecutionContext, config: DropoutConfig, dtype: DataTypeLike = "fp32"
    ) -> None:
        super().__init__(context, config, dtype)
        seed = context.next_seed() if config.seed is None else config.seed
        # The draw that the next forward will take.
        self._next = context.tensor(np.array([seed, 0], "<u8").view("<i4"))

    def persistent_state(self) -> Mapping[str, Tensor]:
        """Two 64-bit numbers, each as its low and its high word."""
        return {"seed": self._next[:2], "counter": self._next[2:]}

    def state_specs(self, input_shape: Shape) -> Sequence[TensorSpec]:
        return [TensorSpec("draw", (4,), TensorDataType.INT32)]

    def reference(self, inputs: Sequence[Array], parameters: Mapping[str, Array]) -> Array:
        """What the next forward gives."""
        if self.is_eval_mode:
            return inputs[0].copy()
        seed, counter = self._next.numpy().astype("<i4").view("<u8").tolist()
        return reference.drop(inputs[0], self.config.probability, counter, seed)

    def reference_gradients(
        self, inputs: Sequence[Array], parameters: Mapping[str, Array], output_grad: Array
    ) -> Mapping[str, Array]:
        return {"input": self.reference([output_grad], parameters)}

    def _twin(self) -> Self:
        twin = super()._twin()
        twin._next = self.context.tensor(self._next)
        return twin

    def _sibling(self) -> Self:
        sibling = super()._sibling()
        if self.config.seed is None:  # Two towers must not drop the same elements.
            sibling._next.copy_from(np.array([self.context.next_seed(), 0], "<u8").view("<i4"))
        return sibling

    def _forward(self, input: Tensor, output: Tensor, state: State) -> None:
        if self.is_eval_mode:
            output.copy_from(input)
        else:
            self._take_draw(state["draw"])
            self._apply(state["draw"], input, output)

    def _backward(
        self, input: Tensor, output_grad: Tensor, input_grad: Tensor | None, state: State
    ) -> None:
        if input_grad:
            self._apply(state["draw"], output_grad, input_grad)

    def _apply(self, draw: Tensor, source: Tensor, target: Tensor) -> None:
        if self.config.probability == 0:
            target.copy_from(source)
        else:
            self._drop(
                *reference.threshold_and_scale(self.config.probability), draw, source, target
            )

    def _take_draw(self, draw: Tensor) -> None:
        """Copy `_next` to `draw`, and add 1 to its counter."""
        raise NotImplementedError(f"{self.name} has no _take_draw")

    def _drop(
        self, threshold: int, scale: float, draw: Tensor, source: Tensor, target: Tensor
    ) -> None:
        raise NotImplementedError(f"{self.name} has no _drop")
