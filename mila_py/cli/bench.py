"""Time the ops beside PyTorch and the machine's limits. A wrong result gets no time.

The exit status is 1 if a result is wrong, or with --strict if a floor is missed, an op outgrows
its arithmetic, or the machine is too noisy to tell. It is 2 if the arguments or the device cannot
be used, or if no workload could run.
"""

import argparse
import dataclasses
import functools
import importlib.util
import io
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mila_py import DeviceType, ExecutionContext, __version__, bench, create_context
from mila_py.bench import Result, Workload, floors, pytorch, scaling, table
from mila_py.bench.workload import OURS
from mila_py.io.atomic_write import check_replaceable, is_special, replacing, through_link
from mila_py.testing import catalogue
from mila_py.tuning.timer import check_seconds

AS_INSTALLED, NO_FAULTS = "as installed", "with its page faults removed"
_FORMAT = 1
_PICTURES = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    dtypes = [dtype.value for dtype in catalogue.FLOAT_TYPES]
    add = parser.add_argument
    add(
        "ops",
        nargs="*",
        metavar="OP",
        help=f"any of {', '.join(bench.workload_names())}; by default all",
    )
    add("--device", default="auto", help="cpu, cuda or cuda:N; by default a GPU if one works")
    add("--dtype", action="append", choices=dtypes, help="may be repeated; by default fp32")
    add("--match", default="", metavar="TEXT", help="only workloads with this in their label")
    add("--seconds", type=float, default=0.2, help="the least time for each contender")
    add("--json", type=Path, metavar="FILE", help="also write every contender's timing here")
    add("--plot", type=Path, metavar="FILE", help=f"also draw the results: {', '.join(_PICTURES)}")
    add(
        "--page-faults",
        choices=("kept", "removed", "both"),
        default="both",
        help="PyTorch's, on the CPU; the floors are for 'removed'",
    )
    add("--no-peers", action="store_true", help="time only this package's ops and the limits")
    add("--scaling", action="store_true", help="compare each op with itself at ten times the size")
    add("--strict", action="store_true", help="fail on a missed floor or on too fast a growth")


def run(options: argparse.Namespace) -> int:
    try:
        _check(options)
        workloads = [] if options.scaling else _workloads(options)
        context = create_context(options.device)
    except (OSError, ValueError, RuntimeError) as error:
        print(f"mila-py bench: {error}", file=sys.stderr)
        return 2
    benchmark = _Benchmark(context, options)
    wrong, short = benchmark.scale() if options.scaling else benchmark.compare(workloads)
    if benchmark.ran_nothing:
        print("mila-py bench: no workload could run here", file=sys.stderr)
        return 2
    return int(wrong or (short and options.strict))


def _check(options: argparse.Namespace) -> None:
    """Everything that could fail at the end of a long run."""
    check_seconds("--seconds", options.seconds)
    for flag, path in (("--json", options.json), ("--plot", options.plot)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"{flag} must name a file in a folder that exists, got {path}")
        if path and not is_special(path):
            check_replaceable(through_link(path, _is_report))
    if options.scaling:
        if options.plot or options.match:
            raise ValueError("--scaling takes neither --plot nor --match")
        for name in options.ops:
            catalogue.cases_of(name)
    elif options.strict and options.page_faults == "kept":
        raise ValueError("--strict would check nothing: the floors are for --page-faults removed")
    if options.plot and options.plot.suffix.lower() not in _PICTURES:
        raise ValueError(f"--plot must end in one of {', '.join(_PICTURES)}, got {options.plot}")
    if options.plot and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: pip install matplotlib")


def _workloads(options: argparse.Namespace) -> list[Workload]:
    listed = [w for name in options.ops or bench.workload_names() for w in bench.workloads_of(name)]
    if options.dtype:
        listed = [w for dtype in options.dtype for each in listed for w in _in_dtype(each, dtype)]
    by_label = {workload.label: workload for workload in listed}
    wanted = options.match.replace("×", "x")
    chosen = [w for label, w in by_label.items() if wanted in label.replace("×", "x")]
    if not by_label:
        raise ValueError(f"{', '.join(options.ops)} has no workload in {', '.join(options.dtype)}")
    if not chosen:
        raise ValueError(f"--match {options.match!r} fits none of {list(by_label)}")
    return chosen


def _in_dtype(workload: Any, dtype: str) -> list[Workload]:
    if hasattr(workload, "dtype"):
        return [dataclasses.replace(workload, dtype=dtype)]
    return [workload] if dtype in workload.label.split() else []


class _Benchmark:
    """Prints each line, and rewrites the JSON, as soon as there is something new."""

    def __init__(self, context: ExecutionContext, options: argparse.Namespace) -> None:
        self._context, self._options = context, options
        self.ran_nothing = False
        self._on_gpu = context.device.type is DeviceType.CUDA
        threads = getattr(context, "threads", None)
        self._machine = context.device_name + (f", {threads} thread(s)" if threads else "")
        self._report: dict[str, Any] = {
            "format": _FORMAT,
            "version": __version__,
            "device": context.device_name,
            "threads": threads,
        }
        print(self._machine, flush=True)

    def compare(self, workloads: Sequence[Workload]) -> tuple[bool, bool]:
        """Whether a result was wrong, and whether one missed its floor."""
        options, sections = self._options, {}
        torch = None if options.no_peers else pytorch.load(self._context)
        self._report |= {"pytorch": torch and torch.__version__, "results": {}, "floors": []}
        peer = f"PyTorch {torch.__version__}" if torch else "Without PyTorch"
        removing = not self._on_gpu and options.page_faults != "kept"
        # In this order, because malloc's settings cannot be put back.
        if not removing or (torch and options.page_faults == "both"):
            title = f"{peer} {AS_INSTALLED}" if torch else peer
            sections[AS_INSTALLED] = title, self._section(AS_INSTALLED, title, workloads)
        if removing and (not torch or pytorch.remove_page_faults()):
            title = f"{peer} {NO_FAULTS}" if torch else peer
            sections[NO_FAULTS] = title, self._section(NO_FAULTS, title, workloads)
        elif removing:
            print("\nPage faults can be removed only with glibc, so no floor is checked.")
            if not sections:
                sections[AS_INSTALLED] = peer, self._section(AS_INSTALLED, peer, workloads)
        title, last = list(sections.values())[-1]
        self.ran_nothing = all(result.not_run for result in last)
        held = [v for result in last for v in floors.verdicts(result) if NO_FAULTS in sections]
        if held:
            print("\nFloors", *held, sep="\n")
        self._report["floors"] = [v._asdict() | {"outcome": v.outcome} for v in held]
        self._save(final=True)
        if options.plot and any(result.seconds() for result in last):
            from mila_py.bench.plot import draw

            figure, picture = draw(last, f"{self._machine}\n{title}"), io.BytesIO()
            figure.savefig(picture, format=options.plot.suffix[1:], dpi=120)
            _write(options.plot, picture.getvalue())
        elif options.plot:
            print("\nNothing was timed, so there is no plot.")
        wrong = any(OURS in r.rejected for _, results in sections.values() for r in results)
        return wrong, any(verdict.outcome in ("missed", floors.NOISY) for verdict in held)

    def scale(self) -> tuple[bool, bool]:
        """Whether a result was wrong, and whether an op outgrew its arithmetic."""
        options, found = self._options, []
        print(f"\nForward + backward at ten times the size\n{scaling.HEADING}", flush=True)
        for dtype in dict.fromkeys(options.dtype or ["fp32"]):
            for name in dict.fromkeys(options.ops or catalogue.op_names()):
                found.append(scaling.grow(self._context, name, dtype, options.seconds))
                print(found[-1], flush=True)
                self._report["scaling"] = [growth.as_json() for growth in found]
                self._save()
        self._save(final=True)
        outcomes = {growth.outcome for growth in found}
        return scaling.WRONG in outcomes, bool(outcomes & {scaling.TOO_FAST, floors.NOISY})

    def _section(self, name: str, title: str, workloads: Sequence[Workload]) -> list[Result]:
        print(f"\n{title}\n{table.heading(self._on_gpu)}", flush=True)
        options, results = self._options, []
        strict = options.strict and name == NO_FAULTS
        run = functools.partial(bench.run, seconds=options.seconds, peers=not options.no_peers)
        for workload in workloads:
            for result in run(self._context, workload, strict=strict):
                print(*table.lines(result, self._on_gpu), sep="\n", flush=True)
                results.append(result)
                self._report["results"][name] = [each.as_json() for each in results]
                self._save()
        return results

    def _save(self, final: bool = False) -> None:
        path = self._options.json
        if path and (final or not is_special(path)):  # A pipe's reader wants one report.
            _write(path, json.dumps(self._report, indent=1).encode() + b"\n")


def _write(path: Path, data: bytes) -> None:
    if is_special(path):  # Such as /dev/stdout, which is written to and never replaced.
        path.write_bytes(data)
        return
    with replacing(through_link(path, _is_report)) as (draft,):
        draft.write_bytes(data)


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return re.match(rb'{\s*"format": \d+,\s*"version": ', file.read(64)) is not None
