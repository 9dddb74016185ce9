"""Choosing a context by the name of its device."""

import re
import warnings
from typing import Any

from mila_py.compute.context import ExecutionContext
from mila_py.compute.cpu.context import CpuExecutionContext
from mila_py.compute.cuda.context import CudaExecutionContext
from mila_py.compute.cuda.driver import driver_version, gpu_count
from mila_py.tensor import Device


def create_context(device: str | Device = "auto", **options: Any) -> ExecutionContext:
    """A context for "cpu", "cuda", "cuda:N" or "auto"; `options` go to its constructor.

    "cuda" never falls back. "auto" takes a GPU that works, else the CPU, and passes on the
    options of the device that it took.
    """
    if not isinstance(device, str | Device):
        raise TypeError(f"device must be a string or a Device, got {type(device).__name__}")
    name = str(device).strip().lower()
    if name == "cpu":
        return CpuExecutionContext(**options)
    if name == "cuda":
        return CudaExecutionContext(**options)
    if match := re.fullmatch(r"cuda:([0-9]+)", name):
        return CudaExecutionContext(int(match[1]), **options)
    if name != "auto":
        raise ValueError(f'device must be "auto", "cpu", "cuda" or "cuda:N", got {device!r}')

    def without(*names: str) -> dict[str, Any]:
        return {key: value for key, value in options.items() if key not in names}

    try:
        return CudaExecutionContext(**without("threads"))
    except RuntimeError as error:
        if driver_version() is not None and gpu_count() != 0:
            warnings.warn(f"Using the CPU. {error}", RuntimeWarning, stacklevel=2)
    return CpuExecutionContext(**without("index", "stream", "tf32"))
