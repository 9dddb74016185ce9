from mila_py.ops.glu.cpu import CpuGluOp
from mila_py.ops.glu.cuda import CudaGluOp
from mila_py.ops.glu.op import GluConfig, GluOp

__all__ = ["CpuGluOp", "CudaGluOp", "GluConfig", "GluOp"]
