"""One figure for each variant and architecture, from what the compiler made of the kernels."""

from collections.abc import Callable, Mapping

from .resources import Resources
from .variants import Kernel

Compiled = Mapping[tuple[Kernel, int], Mapping[str, Resources]]


def by_variant(
    found: Compiled, figure_of: Callable[[Kernel, str, Resources], float | None]
) -> dict[str, dict[int, float]]:
    """By expression and then by architecture. A figure of None is left out."""
    table: dict[str, dict[int, float]] = {}
    for (kernel, architecture), variants in found.items():
        for expression, used in variants.items():
            if (figure := figure_of(kernel, expression, used)) is not None:
                table.setdefault(expression, {})[architecture] = figure
    return table
