"""RMS normalisation with no bias, since PyTorch's has none."""

from typing import Any

from mila_py.bench.workload import OpWorkload
from mila_py.ops.rms_norm import RmsNormConfig, RmsNormOp

_CONFIG = RmsNormConfig(4096, has_bias=False)


def rms_norm(torch: Any, input: Any, weight: Any) -> Any:
    return torch.nn.functional.rms_norm(input, weight.shape, weight, _CONFIG.epsilon)


WORKLOADS = [OpWorkload(RmsNormOp, _CONFIG, (rows, 4096), [rms_norm]) for rows in (128, 4096)]
