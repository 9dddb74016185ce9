"""Timing the ops beside PyTorch and a plain copy. A wrong result gets no time."""

from mila_py.bench.engine import Result, run
from mila_py.bench.workload import OpWorkload, Workload
from mila_py.bench.workloads import workload_names, workloads_of

__all__ = ["OpWorkload", "Result", "Workload", "run", "workload_names", "workloads_of"]
