"""The linear layer, at a small language model's widths. Arithmetic bounds it, not memory."""

from typing import Any

from mila_py.bench.workload import OpWorkload
from mila_py.ops.linear import LinearConfig, LinearOp


def linear(torch: Any, input: Any, weight: Any, bias: Any) -> Any:
    return torch.nn.functional.linear(input, weight, bias)


WORKLOADS = [OpWorkload(LinearOp, LinearConfig(576, 1536), (512, 576), [linear], note="to 1536")]
