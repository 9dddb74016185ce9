"""An AdamW step in FP32, beside PyTorch's with `fused=True`."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mila_py.bench import pytorch
from mila_py.bench.workload import EAGER, Contest, Peer
from mila_py.compute import ExecutionContext
from mila_py.nn import Parameter
from mila_py.optim import AdamW, reference
from mila_py.tensor import Shape
from mila_py.testing.tolerance import assert_close
from mila_py.tuning.limits import sets_to_rotate
from mila_py.tuning.timer import Call

STEP = "step"
# Large enough that a wrong update or a missing decay shows in the weights.
_RATE, _BETAS, _EPSILON, _DECAY = 0.05, (0.9, 0.99), 1e-8, 0.1
_SETTINGS: dict[str, Any] = {
    "learning_rate": _RATE, "betas": _BETAS, "epsilon": _EPSILON, "weight_decay": _DECAY
}  # fmt: skip


@dataclass(frozen=True)
class AdamWWorkload:
    shapes: Sequence[Shape]
    passes: tuple[str, ...] = (STEP,)

    @property
    def label(self) -> str:
        return f"AdamW {sum(map(math.prod, self.shapes))} in {len(self.shapes)} tensors fp32"

    def contests(self, context: ExecutionContext, torch: Any) -> Iterator[Contest]:
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])
        weights, *grads = np.random.default_rng(0).standard_normal((3, ends[-1]), np.float32)
        wide = [array.astype(np.float64) for array in (weights, *grads)]
        expected = reference.adamw(wide[0], wide[1:], max_grad_norm=None, **_SETTINGS)
        footprint = 4 * weights.nbytes

        def split(array: Any) -> list[Any]:
            return list(map(np.reshape, np.split(array, ends[:-1]), self.shapes))

        def after_two_steps(optimizer: Any) -> tuple[Call, Any]:
            """The gradients differ, or the moments would cancel out of the update."""
            parameters = [Parameter(context.tensor(part)) for part in split(weights)]
            step = optimizer(parameters).step
            for grad in grads:
                for parameter, part in zip(parameters, split(grad), strict=True):
                    parameter.grad.copy_from(part)  # type: ignore[union-attr]
                step()
            return step, np.concatenate([p.value.numpy().ravel() for p in parameters])

        def prepare(optimizer: Any) -> list[Call]:
            runs = [after_two_steps(optimizer) for _ in range(sets_to_rotate(context, footprint))]
            assert_close(runs[0][1], expected, "the parameters after two steps")
            return [step for step, _ in runs]

        calls = prepare(functools.partial(AdamW, **_SETTINGS))
        fused = Peer(EAGER, "fused", functools.partial(prepare, functools.partial(_fused, torch)))
        # Values and both moments are read and written; gradients are read.
        yield Contest(STEP, calls, [fused] if torch else [], 7 * weights.nbytes, footprint)


def _fused(torch: Any, parameters: Sequence[Parameter]) -> Any:
    values = [pytorch.view(torch, parameter.value).requires_grad_() for parameter in parameters]
    for value, parameter in zip(values, parameters, strict=True):
        value.grad = parameter.grad and pytorch.view(torch, parameter.grad)
    return torch.optim.AdamW(values, _RATE, _BETAS, _EPSILON, _DECAY, fused=True)


# Four feed-forward blocks of a small language model.
WORKLOADS = [AdamWWorkload([(1536, 576), (1536,), (576, 1536), (576,)] * 4)]
