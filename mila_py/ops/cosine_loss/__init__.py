from mila_py.ops.cosine_loss.cpu import CpuCosineLossOp
from mila_py.ops.cosine_loss.cuda import CudaCosineLossOp
from mila_py.ops.cosine_loss.op import CosineLossConfig, CosineLossOp

__all__ = ["CosineLossConfig", "CosineLossOp", "CpuCosineLossOp", "CudaCosineLossOp"]
