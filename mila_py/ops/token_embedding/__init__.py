from mila_py.ops.token_embedding.cpu import CpuTokenEmbeddingOp
from mila_py.ops.token_embedding.cuda import CudaTokenEmbeddingOp
from mila_py.ops.token_embedding.op import TokenEmbeddingConfig, TokenEmbeddingOp

__all__ = [
    "CpuTokenEmbeddingOp",
    "CudaTokenEmbeddingOp",
    "TokenEmbeddingConfig",
    "TokenEmbeddingOp",
]
