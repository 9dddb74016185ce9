"""The cosine loss against a fixed target, and between two sides that both learn."""

from typing import Any

from mila_py.bench.workload import BOTH, OpWorkload
from mila_py.ops.cosine_loss import CosineLossConfig, CosineLossOp


def cosine_similarity(torch: Any, a: Any, b: Any) -> Any:
    return (1 - torch.nn.functional.cosine_similarity(a, b, dim=-1)).mean()


def cosine_embedding_loss(torch: Any, a: Any, b: Any) -> Any:
    return torch.nn.functional.cosine_embedding_loss(a, b, a.new_ones(len(a)))


def arrays(cupy: Any, a: Any, b: Any) -> Any:
    return (1 - (a * b).sum(-1) / cupy.sqrt((a * a).sum(-1)) / cupy.sqrt((b * b).sum(-1))).mean()


_CONFIG, _FORMULAS = CosineLossConfig(), [cosine_similarity, cosine_embedding_loss]

WORKLOADS = [
    workload
    for shape in ((128, 4096), (4096, 4096))
    for workload in (
        OpWorkload(CosineLossOp, _CONFIG, shape, _FORMULAS, fixed=("b",), array_code=arrays),
        OpWorkload(CosineLossOp, _CONFIG, shape, _FORMULAS, passes=(BOTH,), note="both sides"),
    )
]
