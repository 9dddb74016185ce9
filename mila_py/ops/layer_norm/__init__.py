from mila_py.ops.layer_norm.cpu import CpuLayerNormOp
from mila_py.ops.layer_norm.cuda import CudaLayerNormOp
from mila_py.ops.layer_norm.op import LayerNormConfig, LayerNormOp

__all__ = ["CpuLayerNormOp", "CudaLayerNormOp", "LayerNormConfig", "LayerNormOp"]
