"""Results as a picture. Only this module needs matplotlib."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter

from mila_py.bench.result import Result
from mila_py.bench.workload import COMPILED, CUPY, EAGER
from mila_py.tuning.work import ARITHMETIC, LAUNCH, MEMORY

_BOUNDS = {MEMORY: "#0072b2", ARITHMETIC: "#e69f00", LAUNCH: "#999999"}
_PEERS = {
    EAGER: ("PyTorch eager", "o", "#009e73"),
    COMPILED: ("torch.compile", "D", "#cc79a7"),
    CUPY: ("CuPy arrays", "s", "#d55e00"),
}


def draw(results: Sequence[Result], title: str) -> Figure:
    """A row for each timed result: its share of the limit, and each peer's time over ours."""
    rows = list(enumerate(result for result in results if result.seconds()))
    figure = Figure(figsize=(12, 1.9 + 0.24 * len(rows)), layout="constrained")
    figure.suptitle(title)
    shares, ratios = figure.subplots(1, 2, sharey=True)
    shares.set_yticks([y for y, _ in rows], [f"{r.label}, {r.passes}" for _, r in rows], size=8)
    shares.set_ylim(len(rows) - 0.5, -0.5)
    for bound, colour in _BOUNDS.items():
        if bars := {y: r.share_of_limit or 0.0 for y, r in rows if r.bound == bound}:
            shares.barh(list(bars), list(bars.values()), 0.6, color=colour, label=f"{bound} bound")
    shares.xaxis.set_major_formatter(PercentFormatter(1))
    shares.set_xlabel("share of the measured limit")
    for kind, (name, marker, colour) in _PEERS.items():
        if points := {y: ratio for y, r in rows if (ratio := r.ratio(kind))}:
            ratios.scatter([*points.values()], [*points], 24, colour, marker=marker, label=name)
    ratios.set_xscale("log", base=2)
    ratios.xaxis.set_major_formatter("{x:g}×")
    ratios.xaxis.set_minor_formatter(NullFormatter())
    ratios.set_xlabel("their time over ours")
    for axes in (shares, ratios):
        axes.axvline(1, color="black", linewidth=0.8)
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
    if any(axes.get_legend_handles_labels()[0] for axes in (shares, ratios)):
        figure.legend(loc="outside lower center", ncols=6, frameon=False)
    return figure
