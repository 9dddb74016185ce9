from mila_py.ops.dropout.cpu import CpuDropoutOp
from mila_py.ops.dropout.cuda import CudaDropoutOp
from mila_py.ops.dropout.op import DropoutConfig, DropoutOp

__all__ = ["CpuDropoutOp", "CudaDropoutOp", "DropoutConfig", "DropoutOp"]
