"""Checks a workload, then times it beside its peers and the machine's limits."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator

from mila_py.bench import floors, memory, pytorch, solo
from mila_py.bench.result import Result, first_line
from mila_py.bench.workload import GRAPH, OURS, Contest, Workload
from mila_py.compute import CudaExecutionContext, ExecutionContext
from mila_py.tuning.limits import Yardsticks
from mila_py.tuning.timer import check_seconds, clock_for, measure, tells_time
from mila_py.tuning.work import Work

_ATTEMPTS = 8  # At a timing that is noisy. On a shared host, noise lasts for seconds.
# On such a host, two quiet timings of a row differ by this much. One cannot judge a nearer floor.
_CLEAR_MARGIN = 1.15
_LEAST_TIMINGS, _MOST_TIMINGS, _PATIENCE_SECONDS = 3, 9, 90


def run(
    context: ExecutionContext,
    workload: Workload,
    *,
    seconds: float = 0.2,
    peers: bool = True,
    strict: bool = False,
) -> Iterator[Result]:
    """A result for each of the workload's passes, each contender timed for at least `seconds`.

    If `strict`, a result that is near a floor, or below it, is the median of several.
    """
    check_seconds("run: seconds", seconds)
    torch = pytorch.load(context) if peers else None
    settle = _median_near_a_floor if strict else _quiet
    with contextlib.ExitStack() as stack:
        if torch:
            stack.enter_context(pytorch.beside(torch, context))
        if isinstance(context, CudaExecutionContext):
            stack.enter_context(context.as_current())  # For CuPy's array code.
            memory.release(context)  # One library's pool may hold what the other now needs.
        try:
            for contest in workload.contests(context, torch):
                if isinstance(contest, Result):
                    yield contest
                elif isinstance(contest, solo.SoloContest):
                    yield solo.hold(context, workload.label, contest, seconds)
                elif isinstance(contest, Contest):
                    contest = contest if peers else dataclasses.replace(contest, peers=())
                    yield settle(_timer(context, workload.label, contest, seconds))
                else:
                    yield settle(contest) if strict else contest()  # It starts the job anew.
        except AssertionError as error:
            yield Result(workload.label, "", rejected={OURS: str(error)})
        except Exception as error:  # Which need not end a long run.
            why = memory.shortage(error)
            failure = {} if why else {OURS: f"{type(error).__name__}: {error}"}
            yield Result(workload.label, "", rejected=failure, not_run=why)


def _quiet(timer: Callable[[], Result]) -> Result:
    for _ in range(_ATTEMPTS):
        if not (result := timer()).any_noise:
            break
    return result


def _median_near_a_floor(timer: Callable[[], Result]) -> Result:
    """A narrow pass is repeated as a miss is. Of an even number, the worse middle one counts."""
    deadline, results = time.monotonic() + _PATIENCE_SECONDS, [_quiet(timer)]
    if floors.margin(results[0]) < _CLEAR_MARGIN:
        while not _are_enough(results, is_late=time.monotonic() > deadline):
            results.append(_quiet(timer))
    return sorted(results, key=floors.margin)[(len(results) - 1) // 2]


def _are_enough(results: list[Result], *, is_late: bool) -> bool:
    """On a machine that stays busy, more would only take longer to say "too noisy to tell"."""
    noisy = sum(floors.margin(result) == 0 for result in results)
    if 2 * noisy > len(results):
        return is_late or noisy >= _LEAST_TIMINGS
    return len(results) >= (_LEAST_TIMINGS if is_late else _MOST_TIMINGS)


def _timer(
    context: ExecutionContext, label: str, contest: Contest, seconds: float
) -> Callable[[], Result]:
    """Prepares the contenders. Each call of what it gives then times them all."""
    contenders, gauges, rejected = {OURS: contest.calls}, {OURS: contest.peak}, {}
    for peer in contest.peers:
        name = f"{peer.mode} {peer.form}"
        try:
            contenders[name], gauges[name] = peer.prepare(), peer.peak
        except Exception as error:  # Wrong, no C++ compiler, no kernel for the dtype, and so on.
            if isinstance(error, AssertionError) and not contest.checked:
                raise AssertionError(f"it differs from {name}: {error}") from error
            rejected[name] = first_line(error)
    used, checked = set(contenders), contest.checked or len(contenders) > 1
    if isinstance(context, CudaExecutionContext):
        try:
            contenders[GRAPH] = [context.capture(call).replay for call in contest.calls]
        except RuntimeError as error:
            rejected[GRAPH] = first_line(error)
    sizes = {name: gauge(contenders[name][0]) for name, gauge in gauges.items() if gauge}
    peaks = {name: size for name, size in sizes.items() if size is not None}
    work = Work(*(getattr(contest, field.name) for field in dataclasses.fields(Work)))
    clock, counted = clock_for(context), work if work.bytes_moved else None
    yardsticks = Yardsticks(context, work) if counted and tells_time(clock) else None
    if yardsticks:
        contenders |= yardsticks.contenders

    def timer() -> Result:
        timings = measure(clock, contenders, seconds, used=used)
        limits = yardsticks.limits(timings) if yardsticks else None
        figures = timings, rejected, peaks, counted, limits
        return Result(label, contest.passes, *figures, checked=checked)

    return timer
