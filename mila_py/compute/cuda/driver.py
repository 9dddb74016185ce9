"""What the NVIDIA driver says without CuPy, so that advice is right when CuPy is the problem."""

import ctypes
import sys

_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE


def _library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA version that the driver supports; None if there is no driver."""
    library, version = _library(), ctypes.c_int()
    if library is None or library.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000, version.value % 1000 // 10


def gpu_count() -> int | None:
    """How many GPUs the driver offers; None if it is missing or fails to start."""
    library, count = _library(), ctypes.c_int()
    if library is None:
        return None
    status = library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count))
    return count.value if status in (0, _NO_DEVICE) else None


def _oldest_architecture() -> int:
    """The lowest compute capability among the GPUs, as in 75 for sm_75."""
    library, found = _library(), []
    for index in range(gpu_count() or 0):
        major, minor = ctypes.c_int(), ctypes.c_int()
        if library and not library.cuDeviceComputeCapability(
            ctypes.byref(major), ctypes.byref(minor), index
        ):
            found.append(major.value * 10 + minor.value)
    return min(found, default=75)


def cupy_extra() -> str | None:
    """The extra that suits this machine's driver and GPUs; None if there is no driver."""
    version = driver_version()
    if version is None:
        return None
    # NVRTC 13 compiles for nothing older than sm_75.
    return "cuda13" if version[0] >= 13 and _oldest_architecture() >= 75 else "cuda12"


def cure() -> str:
    """What to do when a CUDA context cannot be made."""
    version = driver_version()
    if version is None:
        return (
            'No NVIDIA driver was found: use create_context("cpu"), or install the driver and '
            "then this package's cuda12 or cuda13 extra"
        )
    if version[0] < 12:
        return f"The driver supports CUDA {version[0]}.{version[1]}: update it for CUDA 12 or 13"
    if not gpu_count():
        return "The driver offers no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES"
    return (
        f"The driver supports CUDA {version[0]}.{version[1]}: install this package with "
        f'`pip install ".[{cupy_extra()}]"` in its folder, and no other CuPy wheel beside it'
    )


if __name__ == "__main__":
    print(cupy_extra() or "")
