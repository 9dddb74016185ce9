"""Timing the ops beside PyTorch and the machine's limits. A wrong result gets no time."""

from mila_py.bench.engine import run
from mila_py.bench.result import Result
from mila_py.bench.steps import StepWorkload
from mila_py.bench.workload import OpWorkload, Workload
from mila_py.bench.workloads import workload_names, workloads_of

__all__ = [
    "OpWorkload",
    "Result",
    "StepWorkload",
    "Workload",
    "run",
    "workload_names",
    "workloads_of",
]
