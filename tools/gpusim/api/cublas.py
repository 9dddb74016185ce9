"""Stands in for cuBLAS at its C interface.

What cuBLAS documents as refused is refused with its status, and the reason is logged. What it
leaves undefined (a bad pointer, unwritten operands, the wrong device) raises a fault.
"""

import ctypes
import logging
from dataclasses import dataclass

import numpy as np

from .. import shadow
from ..errors import OutOfBoundsError, WrongDeviceError
from ..instructions.formats import FORMATS
from ..memory import Array, Memory, Region
from ..ptx.decoding import DType
from ..streams import CudaError, Work
from .machine import Machine

# Named as in cublas_api.h and library_types.h, against which they are tested.
CUBLAS_STATUS_SUCCESS = 0
CUBLAS_STATUS_NOT_INITIALIZED = 1
CUBLAS_STATUS_INVALID_VALUE = 7
CUBLAS_STATUS_EXECUTION_FAILED = 13
CUBLAS_STATUS_NOT_SUPPORTED = 15
CUBLAS_OP_N, CUBLAS_OP_T, CUBLAS_OP_C = 0, 1, 2
CUBLAS_GEMM_DEFAULT, CUBLAS_GEMM_ALGO23 = -1, 23
CUBLAS_GEMM_DEFAULT_TENSOR_OP, CUBLAS_GEMM_ALGO15_TENSOR_OP = 99, 115
CUBLAS_DEFAULT_MATH, CUBLAS_TF32_TENSOR_OP_MATH = 0, 3
CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
CUBLAS_COMPUTE_16F, CUBLAS_COMPUTE_16F_PEDANTIC = 64, 65
CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32F_PEDANTIC = 68, 69
CUBLAS_COMPUTE_64F, CUBLAS_COMPUTE_64F_PEDANTIC = 70, 71
CUBLAS_COMPUTE_32F_FAST_16F, CUBLAS_COMPUTE_32F_FAST_16BF = 74, 75
CUBLAS_COMPUTE_32F_FAST_TF32 = 77
CUDA_R_32F, CUDA_R_64F, CUDA_R_16F, CUDA_R_16BF = 0, 1, 2, 14

# The parameters of each function: "L" for a pointer or a long long, "K" for size_t, "i" for int.
PROTOTYPES = {
    "cublasCreate_v2": "L",
    "cublasDestroy_v2": "L",
    "cublasGetVersion_v2": "LL",
    "cublasSetStream_v2": "LL",
    "cublasSetWorkspace_v2": "LLK",
    "cublasSetMathMode": "Li",
    "cublasGemmEx": "LiiiiiLLiiLiiLLiiii",
    "cublasGemmStridedBatchedEx": "LiiiiiLLiiLLiiLLLiiLiii",
}

_HALF, _BFLOAT, _SINGLE, _DOUBLE = (FORMATS[name] for name in ("f16", "bf16", "f32", "f64"))
_TYPES = {CUDA_R_16F: _HALF, CUDA_R_16BF: _BFLOAT, CUDA_R_32F: _SINGLE, CUDA_R_64F: _DOUBLE}
_MIXED = [(_HALF, _HALF), (_BFLOAT, _BFLOAT), (_HALF, _SINGLE), (_BFLOAT, _SINGLE)]
# For each compute type: the type of alpha and beta, and the allowed types of (A and B, C).
_COMBINATIONS = {
    CUBLAS_COMPUTE_16F: (_HALF, [(_HALF, _HALF)]),
    CUBLAS_COMPUTE_16F_PEDANTIC: (_HALF, [(_HALF, _HALF)]),
    CUBLAS_COMPUTE_32F: (_SINGLE, [*_MIXED, (_SINGLE, _SINGLE)]),
    CUBLAS_COMPUTE_32F_PEDANTIC: (_SINGLE, [*_MIXED, (_SINGLE, _SINGLE)]),
    CUBLAS_COMPUTE_32F_FAST_16F: (_SINGLE, [(_SINGLE, _SINGLE)]),
    CUBLAS_COMPUTE_32F_FAST_16BF: (_SINGLE, [(_SINGLE, _SINGLE)]),
    CUBLAS_COMPUTE_32F_FAST_TF32: (_SINGLE, [(_SINGLE, _SINGLE)]),
    CUBLAS_COMPUTE_64F: (_DOUBLE, [(_DOUBLE, _DOUBLE)]),
    CUBLAS_COMPUTE_64F_PEDANTIC: (_DOUBLE, [(_DOUBLE, _DOUBLE)]),
}
# Fraction bits that the tensor-core modes keep of a float32 input.
_INPUT_BITS = {
    CUBLAS_COMPUTE_32F_FAST_16F: 10,
    CUBLAS_COMPUTE_32F_FAST_16BF: 7,
    CUBLAS_COMPUTE_32F_FAST_TF32: 10,
}
_WORKSPACE_ALIGNMENT = 256

_log = logging.getLogger("gpusim")


def _refuse(reason: str, status: int = CUBLAS_STATUS_INVALID_VALUE) -> int:
    _log.warning("cuBLAS refuses the call with status %d: %s", status, reason)
    return status


@dataclass
class _Handle:
    device: int
    stream: int = 0
    math_mode: int = CUBLAS_DEFAULT_MATH
    workspace: tuple[int, int] = (0, 0)


@dataclass
class _Matrices:
    """A batch of column-major matrices. The leading dimension and the stride count elements."""

    name: str
    address: int
    dtype: DType
    rows: int
    columns: int
    leading: int
    stride: int
    count: int

    def access(self, memory: Memory, device: int, mode: int) -> Array:
        """Checks the access, and returns a view of shape (count, rows, columns)."""
        who, size = f"cuBLAS matrix {self.name}", self.dtype.itemsize
        reach = (self.count - 1) * self.stride * size
        extent = ((self.columns - 1) * self.leading + self.rows) * size + abs(reach)
        region, offset = _locate(memory, self.address + min(reach, 0), extent, device, who)
        offset -= min(reach, 0)
        runs = 1 if self.leading == self.rows else self.columns
        starts = np.arange(self.count)[:, None] * self.stride + np.arange(runs) * self.leading
        length = self.rows * self.columns // runs * size
        # A and B are worker 0 and each C has a worker of its own, so any overlap is a race.
        if self.name == "C":
            memory.touch(region, offset + starts * size, length, mode, who, worker=1)
        else:
            memory.touch(region, offset + starts.reshape(1, -1) * size, length, mode, who)
        shape = (self.count, self.rows, self.columns)
        strides = (self.stride * size, size, self.leading * size)
        return np.ndarray(shape, self.dtype, region.data, offset, strides)


def _locate(memory: Memory, address: int, size: int, device: int, who: str) -> tuple[Region, int]:
    region, offset = memory.locate(address, size, who)
    if region.device != device:
        raise WrongDeviceError(f"{who} is on device {region.device}, and the handle on {device}")
    return region, offset


def _keep_bits(values: Array, bits: int) -> Array:
    fraction, exponent = np.frexp(values)
    result: Array = np.ldexp(np.rint(fraction * (2 << bits)) / (2 << bits), exponent)
    return result


class Cublas:
    def __init__(self, machine: Machine, cuda_version: int) -> None:
        self._machine = machine
        self._version = cuda_version // 1000 * 10000 + cuda_version % 1000 * 10
        self._handles: dict[int, _Handle] = {}

    def cublasCreate_v2(self, result: int) -> int:
        if not result:
            return _refuse("the result pointer is null")
        state = _Handle(self._machine.thread.device)
        handle = ctypes.c_int64.from_address(result).value = self._machine.register(state)
        self._handles[handle] = state
        return CUBLAS_STATUS_SUCCESS

    def cublasDestroy_v2(self, handle: int) -> int:
        if self._handles.pop(handle, None) is None:
            return CUBLAS_STATUS_NOT_INITIALIZED
        self._machine.forget(handle)
        return CUBLAS_STATUS_SUCCESS

    def cublasGetVersion_v2(self, handle: int, result: int) -> int:
        if not result:
            return _refuse("the result pointer is null")
        ctypes.c_int.from_address(result).value = self._version
        return CUBLAS_STATUS_SUCCESS

    def cublasSetStream_v2(self, handle: int, stream: int) -> int:
        if (state := self._handles.get(handle)) is None:
            return CUBLAS_STATUS_NOT_INITIALIZED
        state.stream, state.workspace = stream, (0, 0)
        return CUBLAS_STATUS_SUCCESS

    def cublasSetWorkspace_v2(self, handle: int, address: int, size: int) -> int:
        if (state := self._handles.get(handle)) is None:
            return CUBLAS_STATUS_NOT_INITIALIZED
        if address % _WORKSPACE_ALIGNMENT:
            return _refuse(f"the workspace is not aligned to {_WORKSPACE_ALIGNMENT} bytes")
        state.workspace = (address, size)
        return CUBLAS_STATUS_SUCCESS

    def cublasSetMathMode(self, handle: int, mode: int) -> int:
        if (state := self._handles.get(handle)) is None:
            return CUBLAS_STATUS_NOT_INITIALIZED
        base = mode & ~CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION
        if not CUBLAS_DEFAULT_MATH <= base <= CUBLAS_TF32_TENSOR_OP_MATH:
            return _refuse(f"unknown math mode {mode}")
        state.math_mode = mode
        return CUBLAS_STATUS_SUCCESS

    def cublasGemmEx(self, *arguments: int) -> int:
        up_to_a, b, c, modes = arguments[:10], arguments[10:13], arguments[13:17], arguments[17:]
        return self.cublasGemmStridedBatchedEx(*up_to_a, 0, *b, 0, *c, 0, 1, *modes)

    def cublasGemmStridedBatchedEx(self, handle: int, *arguments: int) -> int:
        op_a, op_b, m, n, k, alpha = arguments[:6]
        beta, (count, compute, algorithm) = arguments[14], arguments[19:]
        if (state := self._handles.get(handle)) is None:
            return CUBLAS_STATUS_NOT_INITIALIZED
        if min(m, n, k, count) < 0:
            return _refuse(f"a negative size in m={m}, n={n}, k={k}, batchCount={count}")
        if not {op_a, op_b} <= {CUBLAS_OP_N, CUBLAS_OP_T, CUBLAS_OP_C}:
            return _refuse(f"unknown operation {op_a} or {op_b}")
        if not (
            CUBLAS_GEMM_DEFAULT <= algorithm <= CUBLAS_GEMM_ALGO23
            or CUBLAS_GEMM_DEFAULT_TENSOR_OP <= algorithm <= CUBLAS_GEMM_ALGO15_TENSOR_OP
        ):
            return _refuse(f"unknown algorithm {algorithm}")
        if not (alpha and beta):
            return _refuse("alpha or beta is null")
        operands = []
        for name, (address, code, leading, stride), (rows, columns) in (
            ("A", arguments[6:10], (k, m) if op_a else (m, k)),
            ("B", arguments[10:14], (n, k) if op_b else (k, n)),
            ("C", arguments[15:19], (m, n)),
        ):
            if leading < max(1, rows):
                return _refuse(f"ld{name.lower()} is {leading}, and {name} has {rows} rows")
            if code not in _TYPES:
                return _refuse(f"{name} has data type {code}", CUBLAS_STATUS_NOT_SUPPORTED)
            dtype = _TYPES[code]
            if address % dtype.itemsize:
                return _refuse(f"{name} is not aligned to its type", CUBLAS_STATUS_NOT_SUPPORTED)
            operands.append(_Matrices(name, address, dtype, rows, columns, leading, stride, count))
        a, b, c = operands
        scale, allowed = _COMBINATIONS.get(compute, (_SINGLE, []))
        if a.dtype != b.dtype or (a.dtype, c.dtype) not in allowed:
            reason = f"compute type {compute} with A {a.dtype}, B {b.dtype} and C {c.dtype}"
            return _refuse(reason, CUBLAS_STATUS_NOT_SUPPORTED)
        if any(map(Memory.is_device_address, (alpha, beta))):
            raise OutOfBoundsError("cuBLAS reads alpha and beta on the host, not on the device")
        if 0 in (m, n, count):
            return CUBLAS_STATUS_SUCCESS
        factors = [
            float(np.frombuffer(ctypes.string_at(p, scale.itemsize), scale)[0])
            for p in (alpha, beta)
        ]
        return self._submit(
            state, _Product(a, b, c, op_a, op_b, factors[0], factors[1], compute, state.math_mode)
        )

    def _submit(self, state: _Handle, product: "_Product") -> int:
        machine, device, (workspace, workspace_size) = self._machine, state.device, state.workspace
        stream = machine.stream(state.stream)
        if not device == stream.device == machine.thread.device:
            raise WrongDeviceError(
                f"a cuBLAS handle of device {device} is used with a stream of device"
                f" {stream.device} while device {machine.thread.device} is current"
            )

        def run() -> None:
            if workspace_size:
                # Its first bytes stand for all of it: two streams must not share one.
                who = "the cuBLAS workspace"
                _locate(machine.memory, workspace, workspace_size, device, who)
                machine.memory.write(workspace, min(workspace_size, 256), who, 0, written=0)
            with np.errstate(all="ignore"):
                product.run(machine.memory, device)

        try:
            machine.scheduler.submit(stream, Work("a cuBLAS product", run, is_cublas=True))
        except CudaError as error:
            return _refuse(f"CUDA error {error.status}", CUBLAS_STATUS_EXECUTION_FAILED)
        return CUBLAS_STATUS_SUCCESS


@dataclass
class _Product:
    """C = alpha op(A) op(B) + beta C, no more precisely than the modes promise."""

    a: _Matrices
    b: _Matrices
    c: _Matrices
    transpose_a: int
    transpose_b: int
    alpha: float
    beta: float
    compute: int
    math_mode: int

    def run(self, memory: Memory, device: int) -> None:
        wide = _DOUBLE if self.c.dtype == _DOUBLE else _SINGLE
        total = np.zeros((self.c.count, self.c.rows, self.c.columns), wide)
        if self.alpha != 0 and self.a.rows * self.a.columns:
            a, b = (x.access(memory, device, shadow.LOAD).astype(wide) for x in (self.a, self.b))
            total = self.alpha * self._multiply(
                a.mT if self.transpose_a else a, b.mT if self.transpose_b else b
            )
        if self.beta != 0:
            total += self.beta * self.c.access(memory, device, shadow.LOAD).astype(wide)
        self.c.access(memory, device, shadow.STORE)[...] = total.astype(self.c.dtype)

    def _multiply(self, a: Array, b: Array) -> Array:
        strict = self.math_mode & CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION
        bits = _INPUT_BITS.get(self.compute)
        if (
            self.compute == CUBLAS_COMPUTE_32F
            and self.math_mode - strict == CUBLAS_TF32_TENSOR_OP_MATH
        ):
            bits = _INPUT_BITS[CUBLAS_COMPUTE_32F_FAST_TF32]
        if bits and self.a.dtype == _SINGLE:
            a, b = _keep_bits(a, bits), _keep_bits(b, bits)
        half_sums = self.compute in (CUBLAS_COMPUTE_16F, CUBLAS_COMPUTE_16F_PEDANTIC)
        if self.c.dtype.itemsize > 2 or (strict and not half_sums):
            return np.matmul(a, b)  # type: ignore[no-any-return]
        # cuBLAS may split the sum and keep the parts in the output's type.
        middle = a.shape[2] // 2
        first, second = a[..., :middle] @ b[:, :middle], a[..., middle:] @ b[:, middle:]
        result: Array = first.astype(self.c.dtype).astype(a.dtype)
        result += second.astype(self.c.dtype).astype(a.dtype)
        return result
