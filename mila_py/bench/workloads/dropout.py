"""Dropout. PyTorch draws other masks, so it is checked for doing the same job and not by value."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mila_py.bench import pytorch
from mila_py.bench.workload import BOTH, COMPILED, EAGER, Contest, Peer
from mila_py.compute import ExecutionContext
from mila_py.ops.dropout import DropoutConfig, DropoutOp
from mila_py.tensor import Shape
from mila_py.testing.trial import Trial
from mila_py.tuning.limits import sets_to_rotate
from mila_py.tuning.timer import Call
from mila_py.tuning.work import work_of

_PROBABILITY = 0.1


def dropout(torch: Any, input: Any) -> Any:
    return torch.nn.functional.dropout(input, _PROBABILITY)


@dataclass(frozen=True)
class DropoutWorkload:
    shape: Shape
    passes: tuple[str, ...] = (BOTH,)

    @property
    def label(self) -> str:
        return f"DropoutOp {'×'.join(map(str, self.shape))} fp32"

    def contests(self, context: ExecutionContext, torch: Any) -> Iterator[Contest]:
        op = DropoutOp(context, DropoutConfig(_PROBABILITY, seed=0))
        trials = [Trial(op, self.shape)]
        trials[0].verify()
        work = work_of(trials[0], trials[0].backward)
        trials += [
            Trial(op, self.shape) for _ in range(sets_to_rotate(context, work.footprint) - 1)
        ]
        peers = [
            Peer(mode, "dropout", functools.partial(_prepare, torch, mode, trials))
            for mode in ((EAGER, COMPILED) if torch else ())
        ]
        yield Contest(BOTH, [functools.partial(_ours, t) for t in trials], peers, **vars(work))


def _ours(trial: Trial) -> None:
    trial.forward()
    trial.backward()


def _prepare(torch: Any, mode: str, trials: list[Trial]) -> list[Call]:
    formula = pytorch.compile_alone(torch, dropout) if mode == COMPILED else dropout

    def step(x: Any, dy: Any) -> tuple[Any, ...]:
        y = formula(torch, x)
        return y, *torch.autograd.grad(y, x, dy)

    pairs = [
        (
            pytorch.view(torch, t.inputs["input"]).requires_grad_(),
            pytorch.view(torch, t.output_grad),
        )
        for t in trials
    ]
    results = step(*pairs[0])
    kept = results[0] != 0
    if abs(float(kept.float().mean()) - (1 - _PROBABILITY)) > 0.01:
        raise AssertionError(f"the output keeps {kept.float().mean():.1%} of its elements")
    for what, got, given in zip(("the output", "the gradient"), results, pairs[0], strict=True):
        expected = given.detach() * kept / (1 - _PROBABILITY)
        pytorch.check(torch, what, got, expected, trials[0].op.data_type)
    return [functools.partial(step, *pair) for pair in pairs]


WORKLOADS = [DropoutWorkload((2048, 768))]
