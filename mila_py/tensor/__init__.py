"""Dense tensors, typed by device."""

from mila_py.tensor.cpu_tensor import CpuTensor
from mila_py.tensor.cuda_tensor import CudaTensor
from mila_py.tensor.data_type import TensorDataType
from mila_py.tensor.device import Device, DeviceType
from mila_py.tensor.shape import Shape
from mila_py.tensor.tensor import Tensor

__all__ = ["CpuTensor", "CudaTensor", "Device", "DeviceType", "Shape", "Tensor", "TensorDataType"]
