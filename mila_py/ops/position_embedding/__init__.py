from mila_py.ops.position_embedding.cpu import CpuPositionEmbeddingOp
from mila_py.ops.position_embedding.cuda import CudaPositionEmbeddingOp
from mila_py.ops.position_embedding.op import PositionEmbeddingConfig, PositionEmbeddingOp

__all__ = [
    "CpuPositionEmbeddingOp",
    "CudaPositionEmbeddingOp",
    "PositionEmbeddingConfig",
    "PositionEmbeddingOp",
]
