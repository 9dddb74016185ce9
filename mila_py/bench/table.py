"""Results as lines of text."""

from mila_py.bench.result import Result
from mila_py.bench.workload import ALONE, COMPILED, CUPY, EAGER, GRAPH, LLAMA_CPP, OURS
from mila_py.tensor.naming import size_text
from mila_py.tuning.timer import duration

_LINE = "{:<47} {:<18}{:>11}{:>7}{:>8}{:>10}{:>7} {:<10}{:>8}{:>9}"
_ON_GPU = "{:>9}{:>11}"


def heading(on_gpu: bool = False) -> str:
    line = _LINE.format(
        "", "", "time", "spread", "GB/s", "GFLOP/s", "share", "of limit", EAGER, COMPILED
    )
    return line + (_ON_GPU.format("CuPy", "as graph") if on_gpu else "")


HEADING = heading()


def lines(result: Result, on_gpu: bool = False) -> list[str]:
    """The figures, then peak memory, then the reason for each contender that has no time."""
    notes = [f"  no time for {name}: {why}" for name, why in result.rejected.items()]
    if OURS in result.rejected:
        return [f"{result.label:<47} WRONG", *notes]
    if result.not_run:
        return [f"{result.label:<47} not run: {result.not_run}"]
    if (alone := result.seconds(ALONE)) and (ratio := result.ratio(ALONE)):
        notes.insert(0, f"  {ratio:.2f}× as fast as one rank, which takes {duration(alone)}")
    if (theirs := result.seconds(LLAMA_CPP)) and (ratio := result.ratio(LLAMA_CPP)):
        notes.insert(0, f"  {ratio:.2f}× as fast as llama.cpp, which takes {duration(theirs)}")
    if not result.checked:
        notes.append("  not checked: no peer ran")
    if noise := result.any_noise:
        notes.append(f"  too noisy to compare: {noise}")
    if result.peak_bytes:
        peaks = ", ".join(f"{name} {size_text(peak)}" for name, peak in result.peak_bytes.items())
        notes.insert(0, f"  peak memory: {peaks}")
    if OURS not in result.timings:
        outcome = f"{'right' if result.checked else 'ran'}; the device tells no time"
        return [f"{result.label:<47} {result.passes:<20}{outcome}", *notes]
    timing = result.timings[OURS]
    line = _LINE.format(
        result.label,
        result.passes,
        duration(timing.seconds),
        f"{timing.spread:.0%}",
        *(figure("{:.1f}", r and r / 1e9) for r in (result.bandwidth, result.flops_per_second)),
        figure("{:.0%}", result.share_of_limit),
        result.bound or "",
        *(figure("{:.2f}×", result.ratio(mode)) for mode in (EAGER, COMPILED)),
    )
    if on_gpu:
        replay = result.seconds(GRAPH)
        line += _ON_GPU.format(
            figure("{:.2f}×", result.ratio(CUPY)), duration(replay) if replay else "-"
        )
    return [line, *notes]


def figure(form: str, value: float | None) -> str:
    return "-" if value is None else form.format(value)
