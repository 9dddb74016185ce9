"""The token embedding. PyTorch's backward makes a gradient as large as the table."""

from typing import Any

from mila_py.bench.workload import OpWorkload
from mila_py.ops.token_embedding import TokenEmbeddingConfig, TokenEmbeddingOp


def embedding(torch: Any, input: Any, weight: Any) -> Any:
    return torch.nn.functional.embedding(input, weight)


_CONFIG = TokenEmbeddingConfig(16384, 576)

WORKLOADS = [OpWorkload(TokenEmbeddingOp, _CONFIG, (4, 512), [embedding], note="of 16384×576")]
