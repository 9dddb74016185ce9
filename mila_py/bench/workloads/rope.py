"""RoPE on the packed heads of SmolLM2-135M and Llama 3 8B. The peers' tables are made just once."""

from typing import Any

import numpy as np

from mila_py.bench.workload import OpWorkload
from mila_py.ops.rope import RopeConfig, RopeOp, reference

_ROWS, _TOKENS, _BASE = 2, 1024, 500_000.0


def _workload(queries: int, keys: int, head_dim: int) -> OpWorkload:
    turned, half = queries + keys, head_dim // 2
    tables: dict[Any, tuple[Any, ...]] = {}

    def angles() -> Any:
        return np.arange(_TOKENS)[:, None, None] * reference.frequencies(_BASE, head_dim)

    def unpack(torch: Any, input: Any) -> tuple[Any, ...]:
        if input.device.type not in tables:  # An eager call comes before any compiled one.
            both = torch.tensor(np.tile(angles(), 2))
            tables[input.device.type] = both.cos().to(input), both.sin().to(input)
        heads = input.unflatten(2, (-1, head_dim))
        return *heads.split([turned, keys], 2), *tables[input.device.type]

    def rotate_half(torch: Any, input: Any) -> Any:
        """As in Hugging Face's models."""
        qk, v, cos, sin = unpack(torch, input)
        a, b = qk.chunk(2, 3)
        return torch.cat([qk * cos + torch.cat([-b, a], 3) * sin, v], 2).flatten(2)

    def halves(torch: Any, input: Any) -> Any:
        qk, v, cos, sin = unpack(torch, input)
        (a, b), cos, sin = qk.chunk(2, 3), cos[..., :half], sin[..., :half]
        qk = torch.cat([a * cos - b * sin, b * cos + a * sin], 3)
        return torch.cat([qk, v], 2).flatten(2)

    def arrays(cupy: Any, input: Any) -> Any:
        if cupy not in tables:
            tables[cupy] = tuple(cupy.asarray(f(angles()), input.dtype) for f in (np.cos, np.sin))
        cos, sin = tables[cupy]
        heads = input.reshape(_ROWS, _TOKENS, -1, head_dim)
        a, b = cupy.split(heads[:, :, :turned], 2, 3)
        qk = cupy.concatenate([a * cos - b * sin, b * cos + a * sin], 3)
        return cupy.concatenate([qk, heads[:, :, turned:]], 2).reshape(input.shape)

    config = RopeConfig(queries, head_dim, num_kv_heads=keys, base=_BASE)
    shape = _ROWS, _TOKENS, (turned + keys) * head_dim
    return OpWorkload(RopeOp, config, shape, [rotate_half, halves], array_code=arrays)


WORKLOADS = [_workload(9, 3, 64), _workload(32, 8, 128)]
