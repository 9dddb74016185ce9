"""Causal attention at GPT-2's and SmolLM2's heads. Arithmetic bounds it, not memory.

The pair of 256 and 2560 tokens shows how time and memory grow: the arithmetic grows 100 times.
"""

from typing import Any

from mila_py.bench.workload import BOTH, FORWARD, OpWorkload
from mila_py.ops.attention import AttentionConfig, AttentionOp


def _workload(
    rows: int, tokens: int, heads: int, kv_heads: int, passes: tuple[str, ...]
) -> OpWorkload:
    def scaled_dot_product_attention(torch: Any, input: Any) -> Any:
        parts = input.unflatten(2, (-1, 64)).split([heads, kv_heads, kv_heads], dim=2)
        output = torch.nn.functional.scaled_dot_product_attention(
            *(part.transpose(1, 2) for part in parts), is_causal=True, enable_gqa=kv_heads < heads
        )
        return output.transpose(1, 2).flatten(2)

    return OpWorkload(
        AttentionOp,
        AttentionConfig(heads, 64, num_kv_heads=kv_heads),
        (rows, tokens, (heads + 2 * kv_heads) * 64),
        [scaled_dot_product_attention],
        passes=passes,
        note=f"{heads}/{kv_heads} heads",
    )


WORKLOADS = [
    _workload(2, 1024, 12, 12, (FORWARD, BOTH)),
    _workload(4, 256, 9, 3, (FORWARD, BOTH)),
    _workload(1, 256, 4, 4, (BOTH,)),
    _workload(1, 2560, 4, 4, (BOTH,)),
]
