"""Checks a workload, then times it beside its peers and a plain copy."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from mila_py.bench import pytorch
from mila_py.bench.workload import COMPILED, EAGER, Contest, Workload
from mila_py.compute import ExecutionContext
from mila_py.tuning.limits import bare_transfers
from mila_py.tuning.timer import Timing, clock_for, measure

OURS = "ours"


@dataclass(frozen=True)
class Result:
    """One line of the benchmark. A figure that could not be measured is None."""

    label: str
    passes: str
    bytes_moved: int = 0
    bytes_copied: int = 0
    #: By contender: "ours", a peer's mode and form, "read", or a kind of copy.
    timings: Mapping[str, Timing] = field(default_factory=dict)
    #: Contenders that got no time because they were wrong or did not run, with the reason.
    rejected: Mapping[str, str] = field(default_factory=dict)

    def seconds(self, kind: str = OURS) -> float | None:
        """The time of the fastest contender of a kind: "ours", "eager", "copy" and so on."""
        times = [t.seconds for name, t in self.timings.items() if name.split()[0] == kind]
        return min(times, default=None)

    def ratio(self, kind: str) -> float | None:
        """Their time over ours."""
        theirs, ours = self.seconds(kind), self.seconds()
        return theirs / ours if theirs and ours else None

    @property
    def bandwidth(self) -> float | None:
        """Bytes a second."""
        seconds = self.seconds()
        return self.bytes_moved / seconds if seconds else None

    @property
    def share_of_copy(self) -> float | None:
        """Our bandwidth over that of a copy within as much memory."""
        ratio = self.ratio("copy")
        return ratio * self.bytes_moved / self.bytes_copied if ratio else None

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {
            "seconds": self.seconds(),
            "bytes_per_second": self.bandwidth,
            "share_of_copy": self.share_of_copy,
            "ratios": {mode: self.ratio(mode) for mode in (EAGER, COMPILED)},
        }


def run(
    context: ExecutionContext, workload: Workload, *, seconds: float = 0.2, peers: bool = True
) -> Iterator[Result]:
    """A result for each of the workload's passes, each contender timed for at least `seconds`.

    With `peers`, and PyTorch installed, this clears `torch.compile`'s caches in the process.
    """
    torch = pytorch.load(context) if peers else None
    with pytorch.beside(torch, context) if torch else contextlib.nullcontext():
        try:
            for contest in workload.contests(context, torch):
                if torch:
                    # Or calls would try the guards of earlier shapes first, and hit their limit.
                    torch.compiler.reset()
                yield _hold(context, workload.label, contest, seconds)
        except AssertionError as error:
            yield Result(workload.label, "", rejected={OURS: str(error)})


def _hold(context: ExecutionContext, label: str, contest: Contest, seconds: float) -> Result:
    contenders, rejected = {OURS: contest.calls}, {}
    for peer in contest.peers:
        name = f"{peer.mode} {peer.form}"
        try:
            contenders[name] = peer.prepare()
        except (AssertionError, RuntimeError) as error:  # The second, with no C++ compiler.
            rejected[name] = str(error).strip().partition("\n")[0]
    bytes_copied, transfers = bare_transfers(context, contest.footprint)
    timings = measure(clock_for(context), {**contenders, **transfers}, seconds)
    return Result(label, contest.passes, contest.bytes_moved, bytes_copied, timings, rejected)
