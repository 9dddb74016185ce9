"""Runs everything that needs a real GPU, from a copy of the tree, with nothing installed.

Each step has a time limit and a log, and a failure does not stop the steps after it. The exit
status is 0 if all passed, 1 if any failed or timed out, and 2 if none did but some could not run.
"""

# The standard library only, because the Python that starts this need not be the one it tests.
from __future__ import annotations

import argparse
import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
SANITIZERS = ("memcheck", "racecheck", "initcheck", "synccheck")
STEPS = ("info", "check", "suite", *SANITIZERS, "benchmark")

_HAS_GPU = "import sys, cupy; sys.exit(not cupy.cuda.runtime.getDeviceCount())"
# CuPy's pool rounds sizes up and reuses memory, which would hide overruns and unwritten reads.
_CHECK_WITHOUT_POOL = (
    "import sys, cupy; cupy.cuda.set_allocator(None); from mila_py.cli import main; "
    "sys.exit(main(['check', '--device', 'cuda', '--full']))"
)


class Step(NamedTuple):
    command: list[str]
    seconds: float
    lacks: str | None = None  # Why it cannot run here.


def _environment() -> dict[str, str]:
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}


def _execute(command: Sequence[str], seconds: float, log: Path) -> str:
    with log.open("a") as file:
        print("$", shlex.join(command), file=file, flush=True)
        try:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=_environment(),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            return f"not run: {error}"
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        return f"TIMED OUT after {seconds:.0f} s"
    finally:
        # A worker that outlived its step would hold the GPU during the next.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return f"FAILED with status {status}" if status else "passed"


def _find_sanitizer() -> str | None:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [os.environ.get("PATH", ""), *(f"{home}/bin" for home in homes if home)]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders))


def _plan(python: str, sanitizer: str | None, out: Path) -> dict[str, Step]:
    def lacking(code: str, reason: str) -> str | None:
        passed = _execute([python, "-c", code], 120, out / "probes.log") == "passed"
        return None if passed else f"{reason} (see probes.log)"

    # With no GPU the suite would pass on the simulator, which must not count here.
    no_gpu = lacking(_HAS_GPU, "CuPy finds no GPU")
    no_pytest = lacking("import pytest, hypothesis", "pytest or hypothesis is missing")
    workers = [] if lacking("import xdist", "") else ["-n", str(min(8, os.cpu_count() or 1))]
    pytest = [python, "-m", "pytest", "-q", "-ra", "--continue-on-collection-errors", *workers]
    cli = [python, "-m", "mila_py"]
    steps = {
        "info": Step([*cli, "info"], 120),
        "check": Step([*cli, "check", "--device", "cuda", "--full"], 600, no_gpu),
        "suite": Step([*pytest, f"--junitxml={out / 'suite.xml'}"], 1200, no_gpu or no_pytest),
    }
    found = shutil.which(sanitizer) if sanitizer else _find_sanitizer()
    for tool in SANITIZERS:
        command = [os.path.abspath(found or ""), "--tool", tool, "--error-exitcode", "1"]
        lacks = no_gpu or (None if found else "compute-sanitizer was not found")
        steps[tool] = Step([*command, python, "-c", _CHECK_WITHOUT_POOL], 600, lacks)
    benchmark = ["bench", "--device", "cuda", "--json", str(out / "benchmark.json")]
    steps["benchmark"] = Step([*cli, *benchmark], 900, no_gpu)
    return steps


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("steps", nargs="*", metavar="STEP", help=f"any of {', '.join(STEPS)}; by default all")
    add("--python", default=sys.executable, help="the interpreter to test; by default this one")
    add("--sanitizer", help="the path of compute-sanitizer")
    add("--out", type=Path, default=os.environ.get("OUT") or ROOT / "gpu-results")
    add("--limit", type=float, metavar="SECONDS", help="the time limit of each step")
    options = parser.parse_args(arguments)
    if unknown := sorted(set(options.steps) - set(STEPS)):
        parser.error(f"the steps are {', '.join(STEPS)}, got {', '.join(unknown)}")
    if options.limit is not None and not options.limit > 0:
        parser.error(f"--limit must be positive, got {options.limit}")
    python = shutil.which(options.python)
    if python is None:
        parser.error(f"--python: {options.python} is not an executable")
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    (out / "probes.log").write_text("")
    # Not resolved: a virtual environment's interpreter is a link, and is known by its own path.
    steps = _plan(os.path.abspath(python), options.sanitizer, out)
    results = dict.fromkeys(options.steps or STEPS, "not run: the visit ended first")

    def summarise() -> None:
        (out / "summary.txt").write_text("".join(f"{n:<10} {r}\n" for n, r in results.items()))

    for name in results:
        summarise()  # The machine may be taken away at any moment.
        step, log, start = steps[name], out / f"{name}.log", time.monotonic()
        log.unlink(missing_ok=True)
        if step.lacks:
            results[name] = f"not run: {step.lacks}"
        else:
            results[name] = _execute(step.command, options.limit or step.seconds, log)
        print(f"{name:<10} {results[name]} [{time.monotonic() - start:.0f} s]", flush=True)
    summarise()
    print(f"The summary and logs are in {out}")
    if any(result.startswith(("FAILED", "TIMED OUT")) for result in results.values()):
        return 1
    return 0 if set(results.values()) == {"passed"} else 2


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    sys.exit(main())
