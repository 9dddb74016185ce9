"""Each activation that takes arithmetic, and ReLU for those that do not."""

from typing import Any

from mila_py.bench.workload import OpWorkload
from mila_py.ops.activation import ActivationConfig, ActivationOp
from mila_py.ops.activation.reference import Function


def _workload(function: Function) -> OpWorkload:
    name, options = ("gelu", {"approximate": "tanh"}) if function == "gelu_tanh" else (function, {})

    def functional(torch: Any, input: Any) -> Any:
        return getattr(torch.nn.functional, name)(input, **options)

    config = ActivationConfig(function)
    return OpWorkload(ActivationOp, config, (2048, 1536), [functional], note=function)


_TIMED: list[Function] = ["gelu", "gelu_tanh", "silu", "tanh", "sigmoid", "mish", "relu"]
WORKLOADS = [_workload(function) for function in _TIMED]
