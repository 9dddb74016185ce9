"""Time the ops beside PyTorch. The exit status is 1 if one is wrong or misses a floor."""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path

import mila_py as mila
from benchmarks.floors import verdicts
from mila_py.bench import Result, Workload, pytorch, run, table, workload_names, workloads_of
from mila_py.bench.engine import OURS

AS_INSTALLED, NO_FAULTS = "as installed", "with its page faults removed"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("ops", nargs="*", metavar="OP", help=f"any of {', '.join(workload_names())}; default: all")
    add("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    add("--json", type=Path, metavar="FILE", help="also write every contender's timing here")
    add("--match", default="", metavar="TEXT", help="only workloads with this in their label")
    add("--seconds", type=float, default=0.2, help="the least time for each contender")
    add(
        "--page-faults",
        choices=("kept", "removed", "both"),
        default="both",
        help="PyTorch's, on the CPU; the floors are for 'removed'",
    )
    return parser


def _section(
    context: mila.ExecutionContext, workloads: Sequence[Workload], title: str, seconds: float
) -> list[Result]:
    print(f"\n{title}\n{table.HEADING}", flush=True)
    results = []
    for workload in workloads:
        for result in run(context, workload, seconds=seconds):
            print(*table.lines(result), sep="\n", flush=True)
            results.append(result)
    return results


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if not 0 < options.seconds < math.inf:
        parser.error(f"--seconds must be positive, got {options.seconds}")
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"--json must name a file in a folder that exists, got {options.json}")
    try:
        workloads = [w for name in options.ops or workload_names() for w in workloads_of(name)]
        context = mila.create_context(options.device)
    except (ValueError, RuntimeError) as error:
        parser.error(str(error))
    chosen = [w for w in workloads if options.match.replace("×", "x") in w.label.replace("×", "x")]
    if not chosen:
        parser.error(f"--match {options.match!r} fits none of {[w.label for w in workloads]}")

    torch, threads = pytorch.load(context), getattr(context, "threads", None)
    print(context.device_name + (f", {threads} threads" if threads else ""))
    peer = f"PyTorch {torch.__version__}" if torch else f"No PyTorch for {context.device}"
    on_cpu, sections = context.device.type is mila.DeviceType.CPU, {}
    removing = on_cpu and (options.page_faults != "kept")
    # In this order, because malloc's settings cannot be put back.
    if not removing or (torch and options.page_faults == "both"):
        title = f"{peer} {AS_INSTALLED}" if torch else peer
        sections[AS_INSTALLED] = _section(context, chosen, title, options.seconds)
    if removing and pytorch.remove_page_faults():
        title = f"{peer} {NO_FAULTS}" if torch else peer
        sections[NO_FAULTS] = _section(context, chosen, title, options.seconds)
    elif removing:
        print("\nPage faults can be removed only with glibc, so no floor is checked.")
        sections = sections or {AS_INSTALLED: _section(context, chosen, peer, options.seconds)}

    floors = [verdict for result in sections.get(NO_FAULTS, ()) for verdict in verdicts(result)]
    if floors:
        print("\nFloors", *floors, sep="\n")
    if options.json:
        report = {
            "device": context.device_name,
            "threads": threads,
            "pytorch": torch and torch.__version__,
            "results": {name: [r.as_json() for r in rows] for name, rows in sections.items()},
            "floors": [verdict._asdict() | {"outcome": verdict.outcome} for verdict in floors],
        }
        options.json.write_text(json.dumps(report, indent=1) + "\n")
    wrong = any(OURS in result.rejected for results in sections.values() for result in results)
    return int(wrong or any(verdict.outcome == "missed" for verdict in floors))


if __name__ == "__main__":
    sys.exit(main())
