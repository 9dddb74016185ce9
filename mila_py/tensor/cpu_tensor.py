"""Tensors in host memory."""

from typing import Any

from mila_py.tensor import dlpack
from mila_py.tensor.tensor import Tensor


class CpuTensor(Tensor):
    """A tensor whose `data` is a NumPy array."""

    __slots__ = ()

    @staticmethod
    def _locate(array: Any) -> tuple[int, bool]:
        return array.ctypes.data, array.flags.writeable

    def __dlpack__(self, **options: Any) -> Any:
        return dlpack.export_array(self.data, **options)
