"""Results as lines of text."""

from mila_py.bench.engine import OURS, Result
from mila_py.bench.workload import COMPILED, EAGER

_LINE = "{:<44}{:<20}{:>10}{:>8}{:>7}{:>9}{:>9}{:>10}"
HEADING = _LINE.format("", "", "time", "spread", "GB/s", "of copy", EAGER, COMPILED)


def lines(result: Result) -> list[str]:
    """The figures, then the reason for each contender that has none."""
    reasons = [f"  no time for {name}: {why}" for name, why in result.rejected.items()]
    if OURS in result.rejected:
        return [f"{result.label:<44}WRONG", *reasons]
    if OURS not in result.timings:
        return [f"{result.label:<44}{result.passes:<20}right; the device tells no time", *reasons]
    timing = result.timings[OURS]
    figures = (
        _duration(timing.seconds),
        f"{timing.spread:.0%}",
        f"{result.bytes_moved / timing.seconds / 1e9:.1f}",
        _figure("{:.0%}", result.share_of_copy),
        *(_figure("{:.2f}×", result.ratio(mode)) for mode in (EAGER, COMPILED)),
    )
    return [_LINE.format(result.label, result.passes, *figures), *reasons]


def _figure(form: str, value: float | None) -> str:
    return "-" if value is None else form.format(value)


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.2f} µs"
