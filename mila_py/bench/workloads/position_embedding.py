"""GPT-2's table of positions."""

from typing import Any

from mila_py.bench.workload import OpWorkload
from mila_py.ops.position_embedding import PositionEmbeddingConfig, PositionEmbeddingOp


def add_table(library: Any, input: Any, weight: Any) -> Any:
    return input + weight[: input.shape[1]]


_CONFIG, _SHAPE = PositionEmbeddingConfig(1024, 768), (4, 512, 768)

WORKLOADS = [OpWorkload(PositionEmbeddingOp, _CONFIG, _SHAPE, [add_table], array_code=add_table)]
