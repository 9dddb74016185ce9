from mila_py.ops.activation.cpu import CpuActivationOp
from mila_py.ops.activation.cuda import CudaActivationOp
from mila_py.ops.activation.op import ActivationConfig, ActivationOp

__all__ = ["ActivationConfig", "ActivationOp", "CpuActivationOp", "CudaActivationOp"]
