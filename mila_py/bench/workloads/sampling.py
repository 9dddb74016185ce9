"""One token from a vocabulary of SmolLM2's size.

PyTorch's draws are other ones, so it is checked for drawing from the same set and not by value.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from mila_py.bench import pytorch
from mila_py.bench.workload import EAGER, FORWARD, Contest, OpWorkload, Peer
from mila_py.compute import ExecutionContext
from mila_py.ops.sampling import SamplingConfig, SamplingOp, reference
from mila_py.tensor import Shape
from mila_py.testing.trial import Trial
from mila_py.tuning.timer import Call
from mila_py.tuning.work import work_of

_SHAPE = (1, 49152)
_TEMPERATURE, _TOP_K, _TOP_P = 0.8, 50, 0.9


def argmax(library: Any, input: Any) -> Any:
    return input.argmax(-1)


def multinomial(torch: Any, input: Any) -> Any:
    """Only the top k are sorted, which is far quicker than transformers' warpers."""
    logits, ids = input.topk(_TOP_K)
    shares = (logits / _TEMPERATURE).softmax(-1)
    kept = shares * (shares.cumsum(-1) - shares < _TOP_P)
    return ids.gather(-1, torch.multinomial(kept, 1))


@dataclass(frozen=True)
class DrawWorkload:
    """On one set of tensors: logits come straight from the output layer, and so from cache."""

    shape: Shape
    passes: tuple[str, ...] = (FORWARD,)

    @property
    def label(self) -> str:
        return f"SamplingOp {'×'.join(map(str, self.shape))} top-k, top-p fp32"

    def contests(self, context: ExecutionContext, torch: Any) -> Iterator[Contest]:
        config = SamplingConfig(temperature=_TEMPERATURE, top_k=_TOP_K, top_p=_TOP_P, seed=0)
        trial = Trial(SamplingOp(context, config), self.shape)
        trial.verify()
        peers = [Peer(EAGER, "multinomial", functools.partial(_prepare, torch, trial))]
        work = work_of(trial, None)
        yield Contest(FORWARD, [trial.forward], peers if torch else [], **vars(work))


def _prepare(torch: Any, trial: Trial) -> list[Call]:
    logits = trial.inputs["input"]
    call = functools.partial(multinomial, torch, pytorch.view(torch, logits))
    scores = reference.warp(trial.host(logits), _TEMPERATURE, _TOP_K, _TOP_P)
    if not np.isfinite(np.take_along_axis(scores, call().cpu().numpy(), -1)).all():
        raise AssertionError("the output has an id that top-k or top-p leaves out")
    return [call]


WORKLOADS = [
    OpWorkload(
        SamplingOp,
        SamplingConfig(),
        _SHAPE,
        [argmax],
        passes=(FORWARD,),
        note="greedy",
        array_code=argmax,
    ),
    DrawWorkload(_SHAPE),
]
