from mila_py.ops.linear_cross_entropy.cpu import CpuLinearCrossEntropyOp
from mila_py.ops.linear_cross_entropy.cuda import CudaLinearCrossEntropyOp
from mila_py.ops.linear_cross_entropy.op import LinearCrossEntropyConfig, LinearCrossEntropyOp

__all__ = [
    "CpuLinearCrossEntropyOp",
    "CudaLinearCrossEntropyOp",
    "LinearCrossEntropyConfig",
    "LinearCrossEntropyOp",
]
