"""The CPU back end. `mila_py.compute.cpu.lanes` and its neighbours import Numba; this does not."""

from mila_py.compute.cpu.context import CpuExecutionContext
from mila_py.compute.cpu.operation import CpuLossOperation, CpuOperation, CpuRowOperation

__all__ = ["CpuExecutionContext", "CpuLossOperation", "CpuOperation", "CpuRowOperation"]
