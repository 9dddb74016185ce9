"""What lets one draw follow another with nothing from the host: the positions and the penalty."""

from collections.abc import Iterable, Sequence, Set
from pathlib import Path
from typing import Any

import numpy as np

from mila_py.tensor import DeviceType, Shape, Tensor, TensorDataType

_KERNELS = Path(__file__).with_suffix(".cu")
_THREADS = 256


def advance(positions: Tensor) -> None:
    """Add 1 to each row's position."""
    context: Any = positions.context
    if context.device.type is DeviceType.CUDA:
        kernel, blocks = context.kernel(_KERNELS, "advance"), -(-positions.size // _THREADS)
        kernel.launch(blocks, _THREADS, positions.size, positions)
    else:
        from mila_py.ops.sampling import between_tokens_cpu

        context.kernel(between_tokens_cpu.advance).launch(1, positions)


class Penalty:
    """Lowers the logits of the ids that a row has seen, and rules out those that are banned.

    The ids of `never` are banned in every row. If it is None, there can be no bans at all.
    """

    dtype = TensorDataType.FP32  # Of the scores, whatever the logits' is, as in transformers.

    def __init__(self, context: Any, shape: Shape, factor: float, never: Set[int] | None) -> None:
        self._context, self._factor, self._never = context, factor, never or set()
        self._seen, self._scores = context.empty(shape), context.empty(shape)
        self._bias = None if never is None else context.empty(shape)
        self._banned: dict[int, Set[int]] = {}
        self.nbytes: int = self._seen.nbytes * (3 if self._bias else 2)

    def start(self, rows: Sequence[Sequence[int]]) -> None:
        """Each row has seen just these ids."""
        self._banned = {}
        for n, ids in enumerate(rows):
            _mark(self._seen, n, ids, 1)

    def ban(self, row: int, ids: Set[int]) -> None:
        """In place of the row's last such call. With bans, each row needs one after `start`."""
        if self._banned.get(row) != ids:
            _mark(self._bias, row, self._never | ids, -np.inf)
            self._banned[row] = ids

    def scores(self, logits: Tensor, tokens: Tensor) -> Tensor:
        """Of the first rows. Each has now seen its one of `tokens` too."""
        context, width = self._context, logits.shape[-1]
        scores: Tensor = self._scores[: tokens.size]
        arguments = width, self._factor, logits, tokens, self._seen, self._bias, scores
        if context.device.type is DeviceType.CUDA:
            grid = tokens.size, -(-width // _THREADS)
            context.kernel(_KERNELS, "penalize", logits.dtype).launch(grid, _THREADS, *arguments)
        else:
            from mila_py.ops.sampling import between_tokens_cpu

            chunks = min(tokens.size, context.chunks(logits.size))
            context.kernel(between_tokens_cpu.penalize).launch(chunks, *arguments)
        return scores


def _mark(marks: Any, row: int, ids: Iterable[int], value: float) -> None:
    """Zeros, with `value` at these ids. One that is outside the vocabulary is never drawn."""
    values = np.zeros((1, *marks.shape[1:]), np.float32)
    values[..., [id for id in ids if 0 <= id < values.size]] = value
    marks[row : row + 1].copy_from(values)
