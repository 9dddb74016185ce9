"""Layer normalisation at GPT-2's width and at a 7-billion-parameter model's."""

from typing import Any

from mila_py.bench.workload import OpWorkload
from mila_py.ops.layer_norm import LayerNormConfig, LayerNormOp


def layer_norm(torch: Any, input: Any, weight: Any, bias: Any) -> Any:
    return torch.nn.functional.layer_norm(input, weight.shape, weight, bias)


WORKLOADS = [
    OpWorkload(LayerNormOp, LayerNormConfig(width), (2048, width), [layer_norm])
    for width in (768, 4096)
]
