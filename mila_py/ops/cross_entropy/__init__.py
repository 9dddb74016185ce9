from mila_py.ops.cross_entropy.cpu import CpuCrossEntropyOp
from mila_py.ops.cross_entropy.cuda import CudaCrossEntropyOp
from mila_py.ops.cross_entropy.op import CrossEntropyConfig, CrossEntropyOp

__all__ = ["CpuCrossEntropyOp", "CrossEntropyConfig", "CrossEntropyOp", "CudaCrossEntropyOp"]
