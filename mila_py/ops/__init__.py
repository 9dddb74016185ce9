"""The operations. `XOp(ctx, config)` gives the `CpuXOp` or `CudaXOp` that fits the context."""

from mila_py.ops.cosine_loss import (
    CosineLossConfig,
    CosineLossOp,
    CpuCosineLossOp,
    CudaCosineLossOp,
)
from mila_py.ops.residual import CpuResidualOp, CudaResidualOp, ResidualConfig, ResidualOp
from mila_py.ops.rms_norm import CpuRmsNormOp, CudaRmsNormOp, RmsNormConfig, RmsNormOp

__all__ = [
    "CosineLossConfig",
    "CosineLossOp",
    "CpuCosineLossOp",
    "CpuResidualOp",
    "CpuRmsNormOp",
    "CudaCosineLossOp",
    "CudaResidualOp",
    "CudaRmsNormOp",
    "ResidualConfig",
    "ResidualOp",
    "RmsNormConfig",
    "RmsNormOp",
]
