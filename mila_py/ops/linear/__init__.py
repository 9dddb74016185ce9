from mila_py.ops.linear.cpu import CpuLinearOp
from mila_py.ops.linear.cuda import CudaLinearOp
from mila_py.ops.linear.op import LinearConfig, LinearOp

__all__ = ["CpuLinearOp", "CudaLinearOp", "LinearConfig", "LinearOp"]
