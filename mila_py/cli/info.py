"""Print versions and devices, and what to do if CUDA cannot be used."""

import argparse
import importlib
import platform
from collections.abc import Callable

from mila_py import CpuExecutionContext, CudaExecutionContext, __version__
from mila_py.compute.cuda import driver


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace) -> int:
    _show("mila-py", lambda: __version__)
    _show("Python", lambda: f"{platform.python_version()} on {platform.platform()}")
    for package in ("numpy", "ml_dtypes", "numba", "cupy"):
        _show(package, _version, package)
    _show("cpu", _cpu)
    _show("threading", _threading)
    _show("driver", _driver)
    _show("NVRTC", _nvrtc)
    for index in range(max(1, _gpu_count())):
        _show(f"cuda:{index}", _gpu, index)
    return 0


def _show(label: str, describe: Callable[..., str], *arguments: object) -> None:
    """This command is for broken installations, so no line's failure may stop the others."""
    try:
        text = describe(*arguments)
    except ModuleNotFoundError as error:
        text = f"unavailable: {error.name} is not installed"
    except Exception as error:
        text = f"unavailable: {' '.join(str(error).split()) or repr(error)}"
    print(f"{label:<10} {text}", flush=True)


def _version(package: str) -> str:
    return str(importlib.import_module(package).__version__)


def _cpu() -> str:
    context = CpuExecutionContext()
    return f"{context.device_name}, {context.threads} thread(s)"


def _threading() -> str:
    from mila_py.compute.cpu.thread_pool import most_threads

    return f"at most {most_threads()} thread(s) in the process"


def _driver() -> str:
    version = driver.driver_version()
    return f"supports CUDA {version[0]}.{version[1]}" if version else "no NVIDIA driver found"


def _nvrtc() -> str:
    import cupy

    return ".".join(map(str, cupy.cuda.nvrtc.getVersion()))


def _gpu_count() -> int:
    try:
        import cupy

        return int(cupy.cuda.runtime.getDeviceCount())
    except Exception:
        return 0  # Making a context for the first GPU then gives the cause and its cure.


def _gpu(index: int) -> str:
    context = CudaExecutionContext(index)
    import cupy

    with cupy.cuda.Device(index) as device:
        free, total = device.mem_info
        return (
            f"{context.device_name}, sm_{device.compute_capability}, {context.multiprocessors} "
            f"multiprocessors, {free / 2**30:.1f} of {total / 2**30:.1f} GiB free"
        )
