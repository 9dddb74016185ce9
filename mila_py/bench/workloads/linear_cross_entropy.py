"""SmolLM2-135M's output layer and loss. A call takes seconds, and PyTorch takes gigabytes."""

from typing import Any

from mila_py.bench.workload import BOTH, OpWorkload
from mila_py.ops.linear_cross_entropy import LinearCrossEntropyConfig, LinearCrossEntropyOp

_CONFIG = LinearCrossEntropyConfig(576, 49152, has_bias=False)


def separate_ops(torch: Any, hidden: Any, labels: Any, weight: Any) -> Any:
    return torch.nn.functional.cross_entropy(hidden @ weight.T, labels.long())


WORKLOADS = [
    OpWorkload(
        LinearCrossEntropyOp,
        _CONFIG,
        (4096, 576),
        [separate_ops],
        passes=(BOTH,),
        note="to 49152",
        peak_memory=True,
    )
]
