"""A training step on two one-thread CPU ranks, beside one rank with the whole batch.

The workload starts this module as its ranks. They take the two ways in turn, so that a drifting
machine treats them alike.
"""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mila_py import distributed, nn, ops
from mila_py.bench.result import Result
from mila_py.bench.workload import ALONE, OURS
from mila_py.compute import ExecutionContext
from mila_py.compute.cpu.cores import available_cores
from mila_py.optim import AdamW
from mila_py.testing.tolerance import assert_close
from mila_py.tuning.timer import _summary

STEP = "step"
_RANKS = 2
_PATIENCE_SECONDS = 600


@dataclass(frozen=True)
class DataParallelWorkload:
    """Feed-forward blocks, a cosine loss and AdamW. The ranks split `rows` between them."""

    rows: int
    width: int
    hidden: int
    blocks: int
    rounds: int = 8
    passes: tuple[str, ...] = (STEP,)

    @property
    def label(self) -> str:
        return f"Data parallel {self.rows}×{self.width} on {_RANKS} CPU ranks fp32"

    def contests(
        self, context: ExecutionContext, torch: Any
    ) -> Iterator[Result | Callable[[], Result]]:
        launcher = find_launcher()
        if launcher is None or importlib.util.find_spec("mpi4py") is None:
            why = 'it needs mpi4py and an MPI with mpiexec: pip install ".[mpi]" mpich'
            yield Result(self.label, STEP, not_run=why)
        elif available_cores() < _RANKS:
            yield Result(self.label, STEP, not_run=f"it needs {_RANKS} cores")
        else:
            yield lambda: self._time(launcher)

    def _time(self, launcher: str) -> Result:
        sizes = self.rows, self.width, self.hidden, self.blocks, self.rounds
        command = [launcher, "-n", str(_RANKS), sys.executable, "-m", __name__, *map(str, sizes)]
        # Shared memory only: with more transports, MPI listens on the network.
        settings = {"UCX_TLS": "self,sm", "MPIEXEC_TIMEOUT": str(_PATIENCE_SECONDS)}
        done = subprocess.run(
            command,
            env=settings | dict(os.environ),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(f"the ranks failed:\n{done.stderr[-2000:]}")
        samples = json.loads(done.stdout.splitlines()[-1])
        return Result(self.label, STEP, {name: _summary(each) for name, each in samples.items()})


def find_launcher() -> str | None:
    """The one beside this Python if there is one. MPICH's gforker opens no port, so it is first."""
    for folder in (str(Path(sys.executable).parent), None):
        for name in ("mpiexec.gforker", "mpiexec"):
            if found := shutil.which(name, path=folder):
                return found
    return None


class _Trainer:
    def __init__(self, context: ExecutionContext, data: Any, hidden: int, blocks: int) -> None:
        x, target = map(context.tensor, data)
        width = x.shape[-1]

        def block() -> nn.Skip:
            up = ops.LinearOp(context, ops.LinearConfig(width, hidden))
            down = ops.LinearOp(context, ops.LinearConfig(hidden, width))
            relu = ops.ActivationOp(context, ops.ActivationConfig("relu"))
            return nn.Skip(nn.Sequential(up, relu, down))

        model = nn.Sequential(*(block() for _ in range(blocks)))
        model.build(x.shape)
        cosine = ops.CosineLossOp(context, ops.CosineLossConfig())
        cosine.build(x.shape)
        loss, dy = context.empty(()), context.empty_like(x)
        self.parameters = model.parameters()
        optimizer = AdamW(self.parameters, learning_rate=1e-4)

        def find_gradients() -> None:
            optimizer.zero_gradients()
            y = model.forward(x)
            cosine.forward(y, target, loss)
            cosine.backward(y, target, 1.0, dy)
            model.backward(x, dy)

        self._find_gradients, self._update = find_gradients, optimizer.step

    def step(self, group: distributed.Group | None = None) -> None:
        self._find_gradients()
        if group:
            group.average_gradients(self.parameters)
        self._update()

    def gradients(self) -> Any:
        return np.concatenate([p.grad.numpy().ravel() for p in self.parameters.values() if p.grad])


def _run_rank(rows: int, width: int, hidden: int, blocks: int, rounds: int) -> None:
    group = distributed.init()
    context = group.create_context("cpu", threads=1)
    data = np.random.default_rng(0).standard_normal((2, rows, width), np.float32)
    part = _Trainer(context, data[:, group.rank :: group.size], hidden, blocks)
    group.broadcast(part.parameters)
    part.step(group)
    whole = _Trainer(context, data, hidden, blocks)
    whole.step()
    assert_close(part.gradients(), whole.gradients(), "the ranks' average gradient")
    steps: dict[str, Callable[[], None]] = {OURS: lambda: part.step(group), ALONE: whole.step}
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for number in range(rounds):
        timed = number // 2 % group.size  # One core may be slower, so each has its turn alone.
        for name in reversed(steps) if number % 2 else steps:
            group.barrier()
            start = time.perf_counter()
            if name == OURS or group.rank == timed:
                steps[name]()
            seconds = time.perf_counter() - start
            samples[name] += group.sum(seconds if group.rank == timed else 0)
    if group.rank == 0:
        print(json.dumps(samples))


# Four feed-forward blocks of a small language model: 7.1 million parameters.
WORKLOADS = [DataParallelWorkload(2048, 576, 1536, 4)]

if __name__ == "__main__":
    _run_rank(*map(int, sys.argv[1:]))
