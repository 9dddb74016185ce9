"""Row-major matrix products by cuBLAS, summed in FP32.

The library is bound with ctypes, because CuPy's own binding refuses to run during a capture.
"""

from __future__ import annotations

import ctypes
import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from typing import TYPE_CHECKING, Any, NamedTuple

from mila_py.compute.cuda import driver
from mila_py.tensor import Tensor, TensorDataType

if TYPE_CHECKING:
    from mila_py.compute.cuda.context import CudaExecutionContext

LARGEST_SIZE = 2**31 - 1  # Sizes and leading dimensions are ints; a matrix may hold more elements.

# Named as in cublas_api.h and library_types.h, against which they are tested.
CUBLAS_OP_N, CUBLAS_OP_T = 0, 1
CUBLAS_GEMM_DEFAULT = -1
CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32F_FAST_TF32 = 68, 77
CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
CUDA_R_32F, CUDA_R_16F, CUDA_R_16BF = 0, 2, 14

_START = (c_void_p, *[c_int] * 5, c_void_p)  # handle, transa, transb, m, n, k, alpha
_MATRIX = (c_void_p, c_int, c_int)  # address, type, leading dimension
_BATCH = (*_MATRIX, c_longlong)
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cublasCreate_v2": (c_void_p,),
    "cublasSetStream_v2": (c_void_p, c_void_p),
    "cublasSetWorkspace_v2": (c_void_p, c_void_p, c_size_t),
    "cublasSetMathMode": (c_void_p, c_int),
    "cublasGemmEx": (*_START, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, c_int, c_int),
    "cublasGemmStridedBatchedEx": (*_START, *_BATCH, *_BATCH, c_void_p, *_BATCH, *[c_int] * 3),
    "cublasGetStatusName": (c_int,),
}
_DATA_TYPES = {
    TensorDataType.FP32: CUDA_R_32F,
    TensorDataType.FP16: CUDA_R_16F,
    TensorDataType.BF16: CUDA_R_16BF,
}

# Handles that no context has, by device. They are reused and never destroyed: that waits for the
# whole device, and the collector could ask for it in the middle of a capture.
_idle_handles: defaultdict[int, list[int]] = defaultdict(list)


@functools.cache
def _functions() -> dict[str, Callable[..., Any]]:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        functions = {name: library[name] for name in PROTOTYPES}
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        raise RuntimeError(f"cuBLAS cannot be loaded: {error}. {driver.cure()}.") from error
    for name, function in functions.items():
        function.argtypes = PROTOTYPES[name]
        function.restype = ctypes.c_char_p if name == "cublasGetStatusName" else c_int
    return dict(functions)


def _call(name: str, *arguments: Any) -> None:
    functions = _functions()
    if status := functions[name](*arguments):
        raise RuntimeError(
            f"{name} failed with {functions['cublasGetStatusName'](status).decode()}"
        )


class Matrix(NamedTuple):
    """A row-major matrix inside a tensor, or a batch of them. Distances count elements."""

    tensor: Tensor
    rows: int
    columns: int
    offset: int = 0
    leading: int | None = None  # From one row to the next; by default `columns`.
    stride: int = 0  # From one matrix of a batch to the next; with 0 they are all the same one.
    transposed: bool = False  # The other fields describe it as stored, before this.

    @property
    def T(self) -> Matrix:
        return self._replace(transposed=not self.transposed)

    @property
    def shape(self) -> tuple[int, int]:
        return (self.columns, self.rows) if self.transposed else (self.rows, self.columns)


class Cublas:
    """A context's handle and workspace. An op takes `context.cublas` when it is built."""

    def __init__(self, context: CudaExecutionContext) -> None:
        self._context = context
        # One thread may be capturing while another launches, and a handle has only one stream.
        self._lock = threading.Lock()
        self._stream: int | None = None
        idle = _idle_handles[context.device.index]
        with context._current():
            self._architecture = int(context._cupy.cuda.Device().compute_capability)
            # The sizes that cuBLAS recommends from Hopper on, and before it.
            self._workspace = context.empty(((32 if self._architecture >= 90 else 4) << 20) // 4)
            self._handle = idle.pop() if idle else _new_handle()
        weakref.finalize(self, idle.append, self._handle)

    def gemm(
        self,
        a: Matrix,
        b: Matrix,
        c: Matrix,
        *,
        alpha: float = 1.0,
        beta: float = 0.0,
        batches: int = 1,
    ) -> None:
        """Launch C = alpha · A B + beta · C, for each of `batches`. If beta is 0, C is not read.

        A and B have one dtype, and C has that or FP32. C must overlap neither them nor itself.
        """
        (m, k), n = a.shape, b.shape[1]
        if (b.shape[0], c.shape) != (k, (m, n)):
            raise ValueError(f"gemm: {a.shape} times {b.shape} cannot give {c.shape}")
        if c.transposed:
            return self.gemm(b.T, a.T, c.T, alpha=alpha, beta=beta, batches=batches)
        described = [self._describe(*named, batches) for named in (("a", a), ("b", b), ("c", c))]
        dtype = a.tensor.dtype
        if b.tensor.dtype is not dtype or c.tensor.dtype not in (dtype, TensorDataType.FP32):
            raise TypeError(
                f"gemm: b must be {dtype} like a, and c that or fp32, "
                f"got {b.tensor.dtype} and {c.tensor.dtype}"
            )
        if 0 in (m, n, batches):
            return
        batched = batches > 1
        name = "cublasGemmStridedBatchedEx" if batched else "cublasGemmEx"
        left, right, result = (fields if batched else fields[:-1] for fields in described)
        tf32 = self._context.tf32 and dtype is TensorDataType.FP32
        # Read by columns, each matrix is its transpose, so cuBLAS is asked for Cᵀ = Bᵀ Aᵀ.
        arguments = (
            self._handle,
            *(CUBLAS_OP_T if matrix.transposed else CUBLAS_OP_N for matrix in (b, a)),
            *(n, m, k),
            *(ctypes.byref(ctypes.c_float(alpha)), *right, *left),
            *(ctypes.byref(ctypes.c_float(beta)), *result),
            *([batches] if batched else []),
            CUBLAS_COMPUTE_32F_FAST_TF32 if tf32 else CUBLAS_COMPUTE_32F,
            CUBLAS_GEMM_DEFAULT,
        )
        launch = functools.partial(self._launch, name, arguments, dtype=dtype)
        self._context._submit(launch, [a.tensor, b.tensor, c.tensor])

    def _describe(self, name: str, matrix: Matrix, batches: int) -> tuple[int, int, int, int]:
        """A checked matrix's address, type, leading dimension and stride."""
        tensor, rows, columns, offset, leading, stride, _ = matrix
        if not (self._context._accepts(tensor) and tensor.dtype.is_floating):
            raise TypeError(f"gemm: {name} must hold floats of {self._context}, got {tensor!r}")
        leading = columns if leading is None else leading
        sizes = {"rows": rows, "columns": columns, "leading": leading, "batches": batches}
        for what, size in sizes.items():
            if not 0 <= size <= LARGEST_SIZE:
                raise ValueError(
                    f"gemm: {name} must have {what} in [0, {LARGEST_SIZE}], got {size}"
                )
        if leading < columns or min(offset, stride) < 0:
            raise ValueError(
                f"gemm: {name} needs leading ≥ {columns}, offset ≥ 0 and stride ≥ 0, "
                f"got {leading}, {offset} and {stride}"
            )
        if name == "c" and batches > 1 and stride == 0:
            raise ValueError("gemm: c needs a stride, or every batch would write the same matrix")
        end = offset + (batches - 1) * stride + (rows - 1) * leading + columns
        if rows * columns * batches and end > tensor.size:
            raise ValueError(f"gemm: {name} needs {end} elements, got a tensor of {tensor.size}")
        address = tensor.address + offset * tensor.dtype.itemsize
        return address, _DATA_TYPES[tensor.dtype], max(1, leading), stride

    def _launch(
        self, name: str, arguments: tuple[Any, ...], stream: Any, *, dtype: TensorDataType
    ) -> None:
        with self._lock:
            if stream.ptr != self._stream:
                self._stream, workspace = None, self._workspace
                # In this order, because setting the stream discards the workspace.
                _call("cublasSetStream_v2", self._handle, stream.ptr)
                _call("cublasSetWorkspace_v2", self._handle, workspace.address, workspace.nbytes)
                self._stream = stream.ptr
            try:
                _call(name, *arguments)
            except RuntimeError as error:
                if dtype is not TensorDataType.BF16 or self._architecture >= 80:
                    raise
                raise RuntimeError(
                    f"{error}: not all bf16 products exist before sm_80, and this GPU is "
                    f"sm_{self._architecture}; use fp16 or fp32"
                ) from None


def _new_handle() -> int:
    handle = c_void_p()
    _call("cublasCreate_v2", ctypes.byref(handle))
    # Otherwise the parts of a split sum may be kept in the result's 16-bit type.
    _call("cublasSetMathMode", handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)
    return handle.value or 0
