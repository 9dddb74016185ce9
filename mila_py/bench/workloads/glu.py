"""SwiGLU at the widths of SmolLM2-135M and Qwen2.5-0.5B."""

from typing import Any

from mila_py.bench.workload import OpWorkload
from mila_py.ops.glu import GluConfig, GluOp


def swiglu(torch: Any, input: Any) -> Any:
    gate, up = input.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def _arrays(cupy: Any, input: Any) -> Any:
    gate, up = cupy.split(input, 2, -1)
    return gate / (1 + cupy.exp(-gate)) * up


WORKLOADS = [
    OpWorkload(GluOp, GluConfig(), (2048, 2 * width), [swiglu], note="silu", array_code=_arrays)
    for width in (1536, 4864)
]
