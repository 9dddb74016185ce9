"""The operations. `XOp(ctx, config)` gives the `CpuXOp` or `CudaXOp` that fits the context."""

from mila_py.ops.activation import ActivationConfig, ActivationOp, CpuActivationOp, CudaActivationOp
from mila_py.ops.cosine_loss import (
    CosineLossConfig,
    CosineLossOp,
    CpuCosineLossOp,
    CudaCosineLossOp,
)
from mila_py.ops.linear import CpuLinearOp, CudaLinearOp, LinearConfig, LinearOp
from mila_py.ops.residual import CpuResidualOp, CudaResidualOp, ResidualConfig, ResidualOp
from mila_py.ops.rms_norm import CpuRmsNormOp, CudaRmsNormOp, RmsNormConfig, RmsNormOp

__all__ = [
    "ActivationConfig",
    "ActivationOp",
    "CosineLossConfig",
    "CosineLossOp",
    "CpuActivationOp",
    "CpuCosineLossOp",
    "CpuLinearOp",
    "CpuResidualOp",
    "CpuRmsNormOp",
    "CudaActivationOp",
    "CudaCosineLossOp",
    "CudaLinearOp",
    "CudaResidualOp",
    "CudaRmsNormOp",
    "LinearConfig",
    "LinearOp",
    "ResidualConfig",
    "ResidualOp",
    "RmsNormConfig",
    "RmsNormOp",
]
