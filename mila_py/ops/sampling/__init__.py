from mila_py.ops.sampling.cpu import CpuSamplingOp
from mila_py.ops.sampling.cuda import CudaSamplingOp
from mila_py.ops.sampling.op import SamplingConfig, SamplingOp

__all__ = ["CpuSamplingOp", "CudaSamplingOp", "SamplingConfig", "SamplingOp"]
