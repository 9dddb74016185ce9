from mila_py.ops.rms_norm.cpu import CpuRmsNormOp
from mila_py.ops.rms_norm.cuda import CudaRmsNormOp
from mila_py.ops.rms_norm.op import RmsNormConfig, RmsNormOp

__all__ = ["CpuRmsNormOp", "CudaRmsNormOp", "RmsNormConfig", "RmsNormOp"]
