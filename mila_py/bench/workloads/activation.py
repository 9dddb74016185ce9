"""The activations that transformers use."""

from typing import Any

from mila_py.bench.workload import OpWorkload
from mila_py.ops.activation import ActivationConfig, ActivationOp


def gelu(torch: Any, input: Any) -> Any:
    return torch.nn.functional.gelu(input)


def silu(torch: Any, input: Any) -> Any:
    return torch.nn.functional.silu(input)


WORKLOADS = [
    OpWorkload(ActivationOp, ActivationConfig("gelu"), (2048, 1536), [gelu], note="gelu"),
    OpWorkload(ActivationOp, ActivationConfig("silu"), (2048, 1536), [silu], note="silu"),
]
