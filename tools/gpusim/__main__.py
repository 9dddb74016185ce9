"""Runs a script or a module with two simulated GPUs."""

import runpy
import sys
from pathlib import Path

from . import install

USAGE = (
    "usage: python -m tools.gpusim SCRIPT [ARGS]\n       python -m tools.gpusim -m MODULE [ARGS]"
)


def main(arguments: list[str]) -> None:
    if arguments[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return
    as_module = arguments[:1] == ["-m"]
    sys.argv = arguments[as_module:]
    if not sys.argv:
        sys.exit(USAGE)
    target = sys.argv[0]
    if not as_module and not Path(target).exists():
        sys.exit(f"gpusim: no such script: {target}\n{USAGE}")
    simulator = install()
    try:
        if as_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, str(Path(target).resolve().parent))
            runpy.run_path(target, run_name="__main__")
    except SystemExit as exit_:
        if exit_.code:
            raise
    simulator.synchronize()  # a fault in work that the script never waited for still fails the run


if __name__ == "__main__":
    main(sys.argv[1:])
