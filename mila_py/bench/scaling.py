"""Whether an op's time and memory, at ten times the size, grow no faster than its arithmetic."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from mila_py.bench.engine import run
from mila_py.bench.floors import NOISY
from mila_py.bench.result import Result
from mila_py.bench.table import figure
from mila_py.bench.workload import BOTH, FORWARD, OURS, OpWorkload
from mila_py.bench.workloads import workload_names, workloads_of
from mila_py.compute import ExecutionContext, Operation, SequenceOperation
from mila_py.tensor import Shape
from mila_py.tensor.naming import size_text
from mila_py.testing import catalogue
from mila_py.tuning.timer import duration

FACTOR = 10
FINE, TOO_FAST, WRONG, UNTIMED = "in step", "GROWS TOO FAST", "WRONG", "right, not timed"

# The larger size is bounded by what the float64 reference can check in a few seconds.
_MOST_ELEMENTS, _MOST_FLOPS = 5 << 20, 4e10
# For the noise of two timings taken apart, and for memory that comes in pages and tiles.
_TIME_SLACK, _MEMORY_SLACK = 1.3, 1.1

_LINE = "{:<27}{:<38}{:>22}{:>8}{:>7}{:>7}{:>22}{:>7}  {}"
HEADING = _LINE.format("", "shape", "time", "growth", "work", "limit", "peak memory", "growth", "")


@dataclass(frozen=True)
class Growth:
    """One op at two sizes. Each figure is the larger's over the smaller's."""

    name: str
    shapes: tuple[Shape, Shape]
    small: Result
    large: Result

    @property
    def time(self) -> float | None:
        return None if self.noise else _over(self.large.seconds(), self.small.seconds())

    @property
    def noise(self) -> str | None:
        return self.small.any_noise or self.large.any_noise

    @property
    def memory(self) -> float | None:
        return _over(self.large.peak(), self.small.peak())

    @property
    def work(self) -> float | None:
        """Of the products' arithmetic, or with no products of the bytes moved."""
        small, large = self.small.work, self.large.work
        if not (small and large):
            return None
        return _over(large.flops, small.flops) or _over(large.bytes_moved, small.bytes_moved)

    @property
    def limit(self) -> float | None:
        """Of the least possible time, which outgrows the work when that leaves a cache."""
        small, large = (
            (r.share_of_limit or 0) * (r.seconds() or 0) for r in (self.small, self.large)
        )
        return _over(large, small)

    @property
    def outcome(self) -> str:
        if OURS in {*self.small.rejected, *self.large.rejected}:
            return WRONG
        if (self.memory or 0) > _MEMORY_SLACK * FACTOR:
            return TOO_FAST
        if self.time is None:
            return NOISY if self.noise else UNTIMED
        allowed = max(FACTOR, self.work or 0, self.limit or 0)
        return FINE if self.time <= _TIME_SLACK * allowed else TOO_FAST

    def as_json(self) -> dict[str, Any]:
        figures = ("name", "shapes", "time", "work", "limit", "memory", "outcome")
        sizes = {"small": self.small.as_json(), "large": self.large.as_json()}
        return {name: getattr(self, name) for name in figures} | sizes

    def __str__(self) -> str:
        pair = self.small, self.large
        line = _LINE.format(
            self.name,
            " to ".join("×".join(map(str, shape)) for shape in self.shapes),
            " to ".join(duration(seconds) for r in pair if (seconds := r.seconds())) or "-",
            *(figure("{:.1f}×", value) for value in (self.time, self.work, self.limit)),
            " to ".join(size_text(peak) for r in pair if (peak := r.peak())) or "-",
            figure("{:.1f}×", self.memory),
            self.outcome,
        )
        return "\n  ".join([line, *(r.rejected[OURS] for r in pair if OURS in r.rejected)])


def grow(context: ExecutionContext, name: str, dtype: str, seconds: float) -> Growth:
    """The op of folder `name`, with the widths of its first workload or else of its first case."""
    case = catalogue.cases_of(name)[0]
    listed = workloads_of(name) if name in workload_names() else []
    config, shape = next(
        ((w.config, w.shape) for w in listed if isinstance(w, OpWorkload)),
        (case.config, case.input_shape),
    )
    op = case.op_class(context, config, dtype)
    small, large = _two_shapes(op, shape)
    passes = BOTH if op.output_type.is_floating else FORWARD
    workload = OpWorkload(
        case.op_class, config, small, (), dtype=dtype, passes=(passes,), peak_memory=True
    )
    first, second = (
        list(run(context, dataclasses.replace(workload, shape=each), seconds=seconds, peers=False))
        for each in (small, large)
    )
    return Growth(f"{name} {dtype}", (small, large), first[0], second[0])


def _two_shapes(op: Operation, shape: Shape) -> tuple[Shape, Shape]:
    """A sequence op gets longer, which is where attention is quadratic; the rest get more rows."""
    axis = 1 if isinstance(op, SequenceOperation) else 0

    def resized(count: int) -> Shape:
        return (*shape[:axis], count, *shape[axis + 1 :])

    def fits(count: int) -> bool:
        large = resized(FACTOR * count)
        try:
            op.extent(large)
            op._check_bindings("", large)
        except ValueError:
            return False
        elements, cost = max(map(math.prod, (large, op.output_shape(large)))), op.cost(large)
        return (
            elements <= _MOST_ELEMENTS and cost.forward_flops + cost.backward_flops <= _MOST_FLOPS
        )

    count = 1
    while fits(2 * count):
        count *= 2
    return resized(count), resized(FACTOR * count)


def _over(large: float | None, small: float | None) -> float | None:
    return large / small if large and small else None
