"""DLPack for host arrays, BF16 included.

NumPy exchanges no BF16, so such data crosses it as uint16 and the capsule is relabelled.
"""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mila_py.tensor.data_type import TensorDataType, is_bf16

CPU, CUDA, CUDA_HOST = 1, 2, 3  # DLDeviceType
_UINT, _BFLOAT = 1, 4  # DLDataTypeCode
# In a DLTensor the type code follows a pointer, a device (two int32) and ndim (int32). The
# versioned capsule puts a version, two pointers and 64 flag bits before its DLTensor.
_POINTER = ctypes.sizeof(ctypes.c_void_p)
_CODE_OFFSETS = {b"dltensor": _POINTER + 12, b"dltensor_versioned": 3 * _POINTER + 28}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: object) -> ctypes.c_uint8:
    name = _capsule_name(capsule)
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _CODE_OFFSETS[name])


def export_array(array: NDArray[Any], **options: Any) -> Any:
    if not is_bf16(array.dtype):
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _type_code(capsule).value = _BFLOAT
    return capsule


class _Relabelled:
    """An exporter that shows another's BF16 as uint16."""

    def __init__(self, exporter: Any) -> None:
        self._exporter = exporter
        self.was_bf16 = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._exporter.__dlpack__(**options)
        code = _type_code(capsule)
        if code.value == _BFLOAT:
            code.value, self.was_bf16 = _UINT, True
        return capsule


def import_array(exporter: Any) -> NDArray[Any]:
    source = _Relabelled(exporter)
    array: NDArray[Any] = np.from_dlpack(source)
    return array.view(TensorDataType.BF16.numpy_dtype) if source.was_bf16 else array


def device_kind(value: Any) -> int | None:
    """The DLDeviceType of an exporter; None for anything else."""
    return int(value.__dlpack_device__()[0]) if hasattr(value, "__dlpack_device__") else None
