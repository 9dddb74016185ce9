"""Memory as the system sees it, so that it is measured alike whoever allocates."""

from __future__ import annotations

import ctypes
import gc
import mmap
import platform
import re
import sys
import threading
from pathlib import Path

from mila_py.compute import CudaExecutionContext, ExecutionContext
from mila_py.tensor.naming import size_text
from mila_py.tuning.timer import Call

_STATM = Path("/proc/self/statm")
# Fresh pages are mapped at a few GB/s, so a peak is missed by a few MB at most.
_INTERVAL = 1e-3
_OUT_OF_MEMORY = re.compile("out of memory|ALLOC_FAILED")


def peak(context: ExecutionContext, call: Call, held: int = 0) -> int | None:
    """`held`, plus the most that `call()` adds. None on a CPU without Linux and glibc."""
    release(context)
    if isinstance(context, CudaExecutionContext):
        return held + _growth_on_gpu(context, call)
    if platform.libc_ver()[0] != "glibc" or not _STATM.exists():
        return None
    return held + _growth_on_host(call)


def release(context: ExecutionContext) -> None:
    """Free what is no longer used. On a GPU, CuPy's and PyTorch's pools then give it back."""
    gc.collect()
    if isinstance(context, CudaExecutionContext):
        import cupy

        with cupy.cuda.Device(context.device.index) as device:
            device.synchronize()
            cupy.get_default_memory_pool().free_all_blocks()
            if torch := sys.modules.get("torch"):
                torch.cuda.empty_cache()


def require(context: ExecutionContext, nbytes: int) -> None:
    """Raise MemoryError unless a GPU has this much free."""
    release(context)
    if isinstance(context, CudaExecutionContext) and (free := _free(context)) < nbytes:
        raise MemoryError(f"it needs at least {size_text(nbytes)}, and {size_text(free)} are free")


def shortage(error: Exception) -> str | None:
    """What to report if the error is a lack of memory, which CUDA's say only in words."""
    if not (isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error))):
        return None
    return f"too little memory: {str(error).partition('. ')[0].strip() or type(error).__name__}"


def _free(context: CudaExecutionContext) -> int:
    import cupy

    return int(cupy.cuda.Device(context.device.index).mem_info[0])


def _resident() -> int:
    return int(_STATM.read_text().split()[1]) * mmap.PAGESIZE


def _growth_on_host(call: Call) -> int:
    ctypes.CDLL(None).malloc_trim(0)  # Or the call could reuse freed pages unseen.
    sizes, done = [_resident()], threading.Event()

    def watch() -> None:
        while not done.wait(_INTERVAL):
            sizes.append(_resident())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = call()  # noqa: F841  Held, so that the last look sees it.
        sizes.append(_resident())
    finally:
        done.set()
        watcher.join()
    return max(sizes) - sizes[0]


def _growth_on_gpu(context: CudaExecutionContext, call: Call) -> int:
    """CuPy's and PyTorch's pools keep what is freed, so what they have at the end is their peak."""
    before = _free(context)
    result = call()  # noqa: F841
    context.synchronize()
    return max(0, before - _free(context))
