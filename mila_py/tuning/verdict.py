"""What bounds an op, and so what tuning can and cannot gain, in plain words."""

from __future__ import annotations

from dataclasses import dataclass

from mila_py.compute import ElementwiseOperation, Operation
from mila_py.tensor.naming import size_text
from mila_py.tuning.timer import Timing, duration
from mila_py.tuning.work import ARITHMETIC, LAUNCH, Limits, Work

_AT_THE_LIMIT, _FAR = 0.85, 0.5
# Any GPU moves this many bytes, and does this many operations, well within one launch's time.
_SURELY_SMALL = 1 << 16


@dataclass(frozen=True)
class Verdict:
    """`bound` is "launch", "memory" or "arithmetic"; `share` is the least time over ours."""

    bytes_moved: int
    flops: int
    bound: str | None
    share: float | None
    text: str

    def __str__(self) -> str:
        return self.text

    @staticmethod
    def of(
        op: Operation,
        work: Work,
        timing: Timing | None,
        limits: Limits | None,
        noise: str | None = None,
    ) -> Verdict:
        """`noise` says why the times cannot be trusted, if they cannot."""
        bound, share = None, None
        if noise := noise or (timing.noise if timing else None):
            sentences = [f"None: the machine was too busy to trust. For one timing, {noise}."]
        elif timing and limits:
            bound, share = limits.bound(work), limits.share(work, timing.seconds)
            sentences = _measured(work, timing.seconds, limits)
        else:
            sentences = [f"A step moves {size_text(work.bytes_moved)}. Nothing was timed."]
            if max(work.bytes_moved, work.flops) <= _SURELY_SMALL:
                bound = LAUNCH
                sentences.append("That is so little that launch cost dominates on any GPU.")
        if isinstance(op, ElementwiseOperation):
            sentences.append(
                "Shared memory cannot help, nor can tiling, because nothing is reused: each "
                "element is read once."
            )
        return Verdict(work.bytes_moved, work.flops, bound, share, " ".join(sentences))


def _measured(work: Work, seconds: float, limits: Limits) -> list[str]:
    rate, bound, share = work.bytes_moved / seconds, limits.bound(work), limits.share(work, seconds)
    sentences = [
        f"A step moves {size_text(work.bytes_moved)} in {duration(seconds)}: "
        f"{rate / 1e9:.1f} GB/s, {rate / limits.bytes_per_second:.0%} of the measured bandwidth "
        f"of {limits.bytes_per_second / 1e9:.1f} GB/s."
    ]
    if limits.flops_per_second:
        rate = work.flops / seconds
        sentences.append(
            f"Its products run at {rate / 1e9:.1f} GFLOP/s, {rate / limits.flops_per_second:.0%} "
            f"of the measured arithmetic peak of {limits.flops_per_second / 1e9:.1f} GFLOP/s."
        )
    if bound == LAUNCH:
        least = duration(limits.least_seconds(work)[LAUNCH])
        return [
            *sentences,
            f"It is bound by launch: launch cost dominates, at {least} with no work to do.",
            "No schedule changes that. Give each call more work, or capture many as one graph.",
        ]
    sentences.append(f"It is bound by {bound}.")
    if share >= _AT_THE_LIMIT:
        cure = "less arithmetic" if bound == ARITHMETIC else "fewer bytes (16 bits, or fused ops)"
        sentences.append(f"That is about all that the machine gives: only {cure} can gain much.")
    else:
        sentences.append(f"A perfect kernel would be at most {1 / share:.1f} times as fast.")
    if share < _FAR:
        sentences.append(
            "So far from the limit, the time goes on what is not counted here, such as "
            "exponentials, conversions or a second pass."
        )
    return sentences
