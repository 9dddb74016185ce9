from mila_py.ops.softmax.cpu import CpuSoftmaxOp
from mila_py.ops.softmax.cuda import CudaSoftmaxOp
from mila_py.ops.softmax.op import SoftmaxConfig, SoftmaxOp

__all__ = ["CpuSoftmaxOp", "CudaSoftmaxOp", "SoftmaxConfig", "SoftmaxOp"]
