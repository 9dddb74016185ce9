"""Cross-entropy over GPT-2's vocabulary."""

from typing import Any

from mila_py.bench.workload import OpWorkload
from mila_py.ops.cross_entropy import CrossEntropyConfig, CrossEntropyOp


def cross_entropy(torch: Any, logits: Any, labels: Any) -> Any:
    return torch.nn.functional.cross_entropy(logits, labels.long())


WORKLOADS = [OpWorkload(CrossEntropyOp, CrossEntropyConfig(), (512, 50257), [cross_entropy])]
