"""What is timed: a file for each op, named as its folder is, with a list `WORKLOADS`."""

import importlib
import pkgutil

from mila_py.bench.workload import Workload


def workload_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__))


def workloads_of(name: str) -> list[Workload]:
    if name not in workload_names():
        raise ValueError(f"the benchmarks are {', '.join(workload_names())}, got {name!r}")
    return list(importlib.import_module(f"{__name__}.{name}").WORKLOADS)
