"""The CPU as a device. Its work is done by the time a call returns."""

from __future__ import annotations

import functools
import math
import platform
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mila_py.compute.cpu.cores import available_cores
from mila_py.compute.runtime.context import ExecutionContext
from mila_py.compute.runtime.launch_info import LaunchInfo
from mila_py.compute.runtime.range_flags import RangeFlag
from mila_py.compute.runtime.recording import Program, active_recording
from mila_py.compute.runtime.tuning_records import PathLike
from mila_py.interrupts import uninterrupted
from mila_py.tensor import CpuTensor, Device, DeviceType, Shape, Tensor, TensorDataType, dlpack
from mila_py.tensor.shape import is_integer

if TYPE_CHECKING:
    from mila_py.compute.cpu.launcher import CpuKernel

_CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
# Handing work to another thread costs about as much as streaming this many elements.
_LEAST_PER_CHUNK = 1 << 15


class CpuExecutionContext(ExecutionContext):
    """Runs ops on up to `threads` threads; by default one for each core that it may use.

    With `tuning_records`, an op's `build` takes the schedule that the tuner chose in that file.
    """

    def __init__(
        self, threads: int | None = None, *, seed: int = 0, tuning_records: PathLike | None = None
    ) -> None:
        if threads is not None and not is_integer(threads):
            raise TypeError(f"CpuExecutionContext: threads must be an int or None, got {threads!r}")
        if threads is not None and threads < 1:
            raise ValueError(f"CpuExecutionContext: threads must be at least 1, got {threads}")
        super().__init__(Device(DeviceType.CPU), seed, tuning_records)
        self._threads = available_cores() if threads is None else int(threads)

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def device_name(self) -> str:
        info = Path("/proc/cpuinfo")
        for line in info.read_text().splitlines() if info.exists() else ():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
        return platform.processor() or platform.machine()

    def kernel(self, function: Callable[..., None], *constants: int) -> CpuKernel:
        """A `@cpu_kernel`, compiled with `constants` as its first arguments after the chunks."""
        kernel_class, _ = _back_end()
        return kernel_class(self, function, constants)

    def chunks(self, elements: int) -> int:
        """How many threads pay for themselves on a job that streams this many elements."""
        return max(1, min(self._threads, elements // _LEAST_PER_CHUNK))

    def _accepts(self, tensor: Tensor) -> bool:
        return isinstance(tensor, CpuTensor)

    def _allocate(self, shape: Shape, dtype: TensorDataType) -> Tensor:
        nbytes = math.prod(shape) * dtype.itemsize
        # NumPy asks for huge pages from 4 MiB up, and only aligned ones can be granted. They
        # spare TLB misses and map evenly onto the cache. Padding is never touched, so is free.
        alignment = _HUGE_PAGE if nbytes >= _HUGE_PAGE else _CACHE_LINE
        memory = np.empty(nbytes + alignment, np.uint8)
        start = -memory.ctypes.data % alignment
        array = memory[start : start + nbytes].view(dtype.numpy_dtype).reshape(shape)
        return self._adopt(array, dtype)

    def _as_native(self, exporter: Any) -> Any:
        if isinstance(exporter, np.ndarray):
            return np.asarray(exporter)
        on_host = dlpack.device_kind(exporter) in (dlpack.CPU, dlpack.CUDA_HOST)
        return dlpack.import_array(exporter) if on_host else None

    def _adopt(self, array: Any, dtype: TensorDataType) -> Tensor:
        return CpuTensor(self, array, dtype)

    def _upload(self, target: Tensor, array: NDArray[Any]) -> None:
        np.copyto(target._array, array)

    def _download(self, tensor: Tensor) -> NDArray[Any]:
        return np.array(tensor._array)

    def _copy(self, target: Tensor, source: Tensor) -> None:
        if active_recording() is None and target.dtype is source.dtype:
            self._upload(target, source._array)
            return
        from mila_py.compute.cpu import memory_kernels

        context = self._recorder()
        context.kernel(memory_kernels.copy).launch(context.chunks(target.size), source, target)

    def _fill(self, target: Tensor, value: NDArray[Any]) -> None:
        if active_recording() is None:
            self._upload(target, value)
            return
        from mila_py.compute.cpu import memory_kernels

        number = float(value) if target.dtype.is_floating else int(value)
        context = self._recorder()
        context.kernel(memory_kernels.fill).launch(context.chunks(target.size), target, number)

    def _recorder(self) -> CpuExecutionContext:
        """The CPU context that is recording, or else this one: any of them takes any CPU tensor."""
        context = getattr(active_recording(), "context", None)
        return context if isinstance(context, CpuExecutionContext) else self

    def _wait(self) -> None:
        pass

    def _compile(self, launches: Sequence[Any], *, as_graph: bool = False) -> Program:
        _, compile_program = _back_end()
        return compile_program(launches, self._threads)

    def _describe(self, launch: Any) -> LaunchInfo:
        from mila_py.compute.cpu.launch_info import describe

        return describe(launch)

    def _prompt_check(self, flags: Sequence[RangeFlag]) -> Program:
        # The results may be read through another CPU context, which knows nothing of these flags.
        values = [flag.value._array for flag in flags]

        def check() -> None:
            if any(values):
                self.synchronize()

        return check


@functools.cache
def _back_end() -> tuple[type[CpuKernel], Callable[[Sequence[Any], int], Program]]:
    """What needs Numba, which is imported on first use."""
    with uninterrupted():
        from mila_py.compute.cpu.launcher import CpuKernel
        from mila_py.compute.cpu.program import compile_program
    return CpuKernel, compile_program
