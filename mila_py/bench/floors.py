"""The least speed that the CPU ops must have, against PyTorch with its page faults removed."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from mila_py.bench.result import Result
from mila_py.bench.workload import ALONE, BOTH, COMPILED, EAGER, FORWARD, LLAMA_CPP

COPY, LIMIT, MEMORY = "copy", "limit", "memory"
NOISY = "too noisy to tell"
AT_LIMIT = "met at its limit"
# An op that is ahead of a peer and has this share of its measured limit has no more to gain.
_NEAR_LIMIT = 0.9
_ROW_OPS = {EAGER: 1.3, COMPILED: 1.3}
_LARGE_ROWS = {EAGER: 5, COMPILED: 1.6, COPY: 0.85}
# The cosine loss reads each input once, so memory bounds it, and a compiled peer nearly as much.
_COSINE = {LIMIT: 0.7}
_LARGE_COSINE = {EAGER: 5, COPY: 0.85, **_COSINE}

# A peer's time over ours, eager PyTorch's peak memory over ours, or our share of a copy's speed or
# of the measured limit.
FLOORS: dict[tuple[str, str], dict[str, float]] = {
    ("CosineLossOp 128×4096 fp32", FORWARD): {EAGER: 7, **_COSINE},
    ("CosineLossOp 128×4096 fp32", BOTH): {COMPILED: 5, **_COSINE},
    ("CosineLossOp 128×4096 both sides fp32", BOTH): _COSINE,
    ("CosineLossOp 4096×4096 fp32", FORWARD): _COSINE,
    ("CosineLossOp 4096×4096 fp32", BOTH): _LARGE_COSINE,
    ("CosineLossOp 4096×4096 both sides fp32", BOTH): _LARGE_COSINE,
    ("RmsNormOp 128×4096 fp32", FORWARD): {EAGER: 3, COMPILED: 3},
    ("RmsNormOp 128×4096 fp32", BOTH): {EAGER: 8, COMPILED: 3},
    ("RmsNormOp 4096×4096 fp32", FORWARD): {COPY: 0.85},
    ("RmsNormOp 4096×4096 fp32", BOTH): _LARGE_ROWS,
    ("ResidualOp 256 fp32", FORWARD): {EAGER: 1},
    ("ResidualOp 33554432 fp32", FORWARD): {EAGER: 0.95},
    ("LinearOp 512×576 to 1536 fp32", FORWARD): {EAGER: 0.95},
    ("LinearOp 512×576 to 1536 fp32", BOTH): {EAGER: 0.95},
    ("LayerNormOp 2048×768 fp32", BOTH): _ROW_OPS,
    ("LayerNormOp 2048×4096 fp32", BOTH): _ROW_OPS,
    ("SoftmaxOp 2048×768 fp32", BOTH): _ROW_OPS,
    ("SoftmaxOp 2048×4096 fp32", BOTH): _ROW_OPS,
    ("GluOp 2048×3072 silu fp32", BOTH): _ROW_OPS,
    ("GluOp 2048×9728 silu fp32", BOTH): _ROW_OPS,
    ("RopeOp 2×1024×960 fp32", BOTH): _ROW_OPS,
    ("RopeOp 2×1024×6144 fp32", BOTH): _ROW_OPS,
    ("CrossEntropyOp 512×50257 fp32", BOTH): {EAGER: 1.7, COMPILED: 1.7},
    ("LinearCrossEntropyOp 4096×576 to 49152 fp32", BOTH): {EAGER: 1, COMPILED: 1, MEMORY: 4},
    ("SmolLM2-135M 4×256 fp32", "step"): {EAGER: 1.1, MEMORY: 1 / 0.8},
    ("SmolLM2-135M LoRA 4×256 fp32", "step"): {EAGER: 1.3, MEMORY: 1 / 0.7},
    ("SmolLM2-135M 8 conversations fp32", "step"): {EAGER: 1.5},
    ("SmolLM2-135M 64 tokens fp32", "greedy decoding"): {EAGER: 2.5},
    ("MiniLM-L6 256 sentences fp32", "encoding"): {EAGER: 1.5},
    ("MiniLM-L6 256 strings fp32", "encoding"): {EAGER: 1.5},
    ("MPNet-base 128 strings fp32", "encoding"): {EAGER: 1.3},
    ("MiniLM-L6 100 passages fp32", "reranking"): {EAGER: 1.3},
    ("MiniLM-L6 32 pairs fp32", "two steps"): {EAGER: 1.3},
    ("SmolLM2-135M int8 weights fp32", "greedy decoding"): {LLAMA_CPP: 1.2},
    ("SmolLM2-135M int4 weights fp32", "greedy decoding"): {LLAMA_CPP: 1.2},
    ("SmolLM2-135M int8 weights fp32", "long prompt"): {LLAMA_CPP: 1},
    ("SmolLM2-135M int4 weights fp32", "long prompt"): {LLAMA_CPP: 1},
    ("AttentionOp 2×1024×2304 12/12 heads fp32", BOTH): {EAGER: 1},
    ("AdamW 7086336 in 16 tensors fp32", "step"): {EAGER: 0.95},
    ("SGD 7086336 in 16 tensors fp32", "step"): {EAGER: 0.95},
    ("Data parallel 2048×576 on 2 CPU ranks fp32", "step"): {ALONE: 1.7},
    **{
        (f"{label} fp32", passes): {EAGER: 1, COMPILED: 1}
        for label in (
            "PoolingOp 32×64×384",
            "PoolingOp 64×256×768",
            "L2NormalizeOp 256×384",
            "L2NormalizeOp 16384×768",
            "InfoNceLossOp 64×384",
            "InfoNceLossOp 1024×768",
            "MseLossOp 256×384",
            "MseLossOp 4096×4096",
            "BinaryCrossEntropyOp 256×1000",
            "BinaryCrossEntropyOp 32×512×512",
        )
        for passes in (FORWARD, BOTH)
    },
}


class Verdict(NamedTuple):
    label: str
    passes: str
    against: str
    floor: float
    figure: float | None
    noisy: bool = False
    share_of_limit: float | None = None

    @property
    def outcome(self) -> str:
        if self.figure is None:
            return NOISY if self.noisy else "not measured"
        if self.figure >= self.floor:
            return "met"
        return AT_LIMIT if self.margin >= 1 else "missed"

    @property
    def margin(self) -> float:
        """How many times over it is met, in either way. 0 if it is too noisy to tell."""
        if self.figure is None:
            return 0 if self.noisy else math.inf
        is_ahead = self.against not in (COPY, LIMIT, MEMORY) and self.figure > 1
        at_limit = min(self.figure, (self.share_of_limit or 0) / _NEAR_LIMIT) if is_ahead else 0
        return max(self.figure / self.floor, at_limit)

    def __str__(self) -> str:
        form = "{:.0%}" if self.against in (COPY, LIMIT) else "{:.2f}×"
        figure = "-" if self.figure is None else form.format(self.figure)
        return (
            f"{self.label:<44}{self.passes:<20}{self.against:<9}{figure:>8}, "
            f"floor {form.format(self.floor):>6}  {self.outcome}"
        )


def verdicts(result: Result) -> Iterator[Verdict]:
    theirs, ours = result.peak(EAGER), result.peak()
    others = {
        COPY: result.share_of_copy,
        LIMIT: result.share_of_limit,
        MEMORY: theirs / ours if theirs and ours else None,
    }
    for against, floor in FLOORS.get((result.label, result.passes), {}).items():
        figure = others[against] if against in others else result.ratio(against)
        noise = result.limit_noise if against == LIMIT else result.noise(against)
        noisy = against != MEMORY and bool(noise)
        yield Verdict(
            result.label, result.passes, against, floor, figure, noisy, result.share_of_limit
        )


def margin(result: Result) -> float:
    """The least of those that depend on a timing."""
    return min((v.margin for v in verdicts(result) if v.against != MEMORY), default=math.inf)
