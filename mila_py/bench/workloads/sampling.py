"""One greedy token from a vocabulary of SmolLM2's size."""

from typing import Any

from mila_py.bench.workload import FORWARD, OpWorkload
from mila_py.ops.sampling import SamplingConfig, SamplingOp


def argmax(library: Any, input: Any) -> Any:
    return input.argmax(-1)


WORKLOADS = [
    OpWorkload(
        SamplingOp,
        SamplingConfig(),
        (1, 49152),
        [argmax],
        passes=(FORWARD,),
        note="greedy",
        array_code=argmax,
    )
]
