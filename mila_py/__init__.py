"""DNN operations with a hand-written forward and backward, on CUDA and the CPU."""

from mila_py.compute import (
    BinaryOperation,
    BuildContext,
    CpuExecutionContext,
    CudaExecutionContext,
    ExecutionContext,
    Operation,
    RuntimeMode,
    TrainingMode,
    UnaryOperation,
    create_context,
)
from mila_py.tensor import CpuTensor, CudaTensor, Device, DeviceType, Tensor, TensorDataType

__version__ = "0.1.0"

__all__ = [
    "BinaryOperation",
    "BuildContext",
    "CpuExecutionContext",
    "CpuTensor",
    "CudaExecutionContext",
    "CudaTensor",
    "Device",
    "DeviceType",
    "ExecutionContext",
    "Operation",
    "RuntimeMode",
    "Tensor",
    "TensorDataType",
    "TrainingMode",
    "UnaryOperation",
    "create_context",
]
