"""Softmax along the last axis, at GPT-2's width and at a 7-billion-parameter model's."""

from typing import Any

from mila_py.bench.workload import OpWorkload
from mila_py.ops.softmax import SoftmaxConfig, SoftmaxOp


def softmax(torch: Any, input: Any) -> Any:
    return torch.softmax(input, -1)


WORKLOADS = [
    OpWorkload(SoftmaxOp, SoftmaxConfig(), (2048, width), [softmax]) for width in (768, 4096)
]
