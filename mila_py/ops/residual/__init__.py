from mila_py.ops.residual.cpu import CpuResidualOp
from mila_py.ops.residual.cuda import CudaResidualOp
from mila_py.ops.residual.op import ResidualConfig, ResidualOp

__all__ = ["CpuResidualOp", "CudaResidualOp", "ResidualConfig", "ResidualOp"]
