"""The CUDA back end. CuPy is imported when the first context is made."""

from mila_py.compute.cuda.context import CudaExecutionContext
from mila_py.compute.cuda.operation import CudaLossOperation, CudaOperation, CudaRowOperation

__all__ = ["CudaExecutionContext", "CudaLossOperation", "CudaOperation", "CudaRowOperation"]
