"""The seed and the counter of an op that drops things at random."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from mila_py.compute import Operation, TensorSpec, check_int
from mila_py.tensor import DeviceType, Tensor, TensorDataType

Config = TypeVar("Config")

_KERNELS = Path(__file__).with_name("draws.cu")

#: The seed and the number of training forwards before this one, from which a mask is made.
DRAW = TensorSpec("draw", (4,), TensorDataType.INT32)


def check_seed(config: Any) -> None:
    if config.seed is not None:
        check_int(config, "seed", least=0)
        if config.seed >= 2**64:
            raise ValueError(
                f"{type(config).__name__}: seed must be below 2**64, got {config.seed}"
            )


def take_draw(context: Any, following: Tensor | None, draw: Tensor) -> None:
    """Launch the copy of `following` to `draw`, and the step of its counter."""
    if context.device.type is DeviceType.CUDA:
        context.kernel(_KERNELS, "take_draw").launch(1, 1, following, draw)
    else:
        from mila_py.ops.common import philox_cpu

        context.kernel(philox_cpu.take_draw).launch(1, following, draw)


def _words(seed: int, number: int) -> NDArray[np.int32]:
    return np.array([seed, number], "<u8").view("<i4")


class DrawingOperation(Operation[Config]):
    """Each training forward takes the next `DRAW` into its state, where backward finds it.

    An op that never calls `_start_draws` has no persistent state, and takes no seed.
    """

    _next: Tensor | None = None  # The draw that the next forward will take.

    def persistent_state(self) -> Mapping[str, Tensor]:
        """Two 64-bit numbers, each as its low and its high word."""
        return {"seed": self._next[:2], "counter": self._next[2:]} if self._next else {}

    def seek(self, seed: int, number: int) -> None:
        """Make the next draw the one of this number from this seed."""
        if self._next:
            self._next.copy_from(_words(seed, number))

    def _start_draws(self, seed: int | None) -> None:
        """For `__init__`. With no `seed`, take the context's next one."""
        self._seed = seed
        self._next = self.context.tensor(self._first_draw())

    def _first_draw(self) -> NDArray[np.int32]:
        seed = self.context.next_seed() if self._seed is None else self._seed
        return _words(seed, 0)

    def _next_draw(self) -> tuple[int, int] | None:
        """For a reference: the next forward's number and seed, or None if it drops nothing."""
        if self._next is None or self.is_eval_mode:
            return None
        seed, counter = self._next.numpy().astype("<i4").view("<u8").tolist()
        return counter, seed

    def _diverge(self) -> None:
        if self._next and self._seed is None:  # Two towers must not drop the same elements.
            self._next.copy_from(self._first_draw())
