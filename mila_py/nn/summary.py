"""A component as a table."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from mila_py.tensor.naming import size_text

if TYPE_CHECKING:
    from mila_py.nn.component import Component
    from mila_py.nn.layer import Layer
    from mila_py.nn.parameter import Parameter

_Row = tuple[str, str, str, str]


def summarize(component: Component) -> str:
    """A row for each part, with repeats folded. What parts share counts once in their parent."""
    rows = [("", "output", "parameters", "memory"), *_rows(component, "", "")]
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    form = "{:<%d}  {:<%d}  {:>%d}  {:>%d}" % tuple(widths)  # noqa: UP031
    return "\n".join(form.format(*row) for row in rows)


def _rows(component: Component, name: str, indent: str) -> Iterator[_Row]:
    layers = component.named_layers().values()
    sizes = {parameter: size for layer in layers for parameter, size in _sizes(layer)}
    count = "?" if None in sizes else f"{sum(sizes.values()):,}"
    shape = str(component._built_for[1]) if component._built_for else "?"
    title = f"{indent}{name}: {component._name}" if name else component._name
    yield title, shape, count, size_text(component.memory_size)

    indent += "  "
    runs: list[tuple[list[str], list[_Row]]] = []
    for part_name, part in component.own_parts().items():
        rows = list(_rows(part, "*", indent))
        # Memory is left out of the comparison: alike parts may take their turns at other buffers.
        alike = runs and [row[:3] for row in rows] == [row[:3] for row in runs[-1][1]]
        if alike and len(rows) > 1 and part_name.rpartition(".")[2].isdigit():
            runs[-1][0].append(part_name)
        else:
            runs.append(([part_name], rows))
    for names, (first, *rest) in runs:
        label = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}, each"
        yield first[0].replace("*", label, 1), *first[1:]
        yield from rest


def _sizes(layer: Layer) -> Iterator[tuple[Parameter | None, int]]:
    """A quantised matrix counts by its weights, and not by the words that hold them."""
    for spec in layer.op.parameter_specs():
        parameter = layer.slots[spec.name].parameter
        yield parameter, math.prod(spec.plain_shape or parameter.value.shape) if parameter else 0
