"""Components one after another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, overload

from mila_py.compute import Operation, UnaryOperation
from mila_py.nn.component import Component
from mila_py.nn.describing import Tracer
from mila_py.nn.running import ProgramKey
from mila_py.nn.steps import Value
from mila_py.nn.tree import check_name, check_parts
from mila_py.tensor.shape import Shape, is_integer


class Sequential(Component):
    """Ops and components in order: first `parts`, named "0", "1" and so on, then `named`.

    It is indexed by dotted name, position or slice. A slice has the same parts under the same
    names, not copies, so it is built if they are, and building it builds them.
    """

    _is_own = False

    def __init__(
        self, /, *parts: Component | UnaryOperation, **named: Component | UnaryOperation
    ) -> None:
        given = {str(position): part for position, part in enumerate(parts)}
        for name in named:
            check_name(self._name, name, given)
        self._part_table = {
            name: self._as_part(f"{self._name}: part {name}", part)
            for name, part in (given | named).items()
        }
        self._forget_build()
        self.context = check_parts(self)

    @overload
    def __getitem__(self, key: slice) -> Sequential: ...
    @overload
    def __getitem__(self, key: int | str) -> Any: ...
    def __getitem__(self, key: int | str | slice) -> Any:
        if isinstance(key, slice):
            if key.step not in (None, 1):
                raise ValueError(f"{self._name}: a slice must have no step, got {key}")
            parts = dict(list(self._part_table.items())[key])
            cut = Sequential(**parts)
            # So that a slice which is taken anew for each call is not described anew.
            cut._program_key = self._slice_keys.setdefault(tuple(parts), ProgramKey())
            return cut
        return super().__getitem__(self._name_at(key))

    def __setitem__(self, key: int | str, part: Component | Operation) -> None:
        """Replace the part of this dotted name or position. Then build the component again."""
        super().__setitem__(self._name_at(key), part)

    def _name_at(self, key: int | str) -> str:
        if isinstance(key, str):
            return key
        if not is_integer(key):
            raise TypeError(f"{self._name} is indexed by name, position or slice, got {key!r}")
        if not -len(self) <= key < len(self):
            raise IndexError(f"{self._name} has {len(self)} parts, got position {key}")
        return list(self._part_table)[key]

    def __len__(self) -> int:
        return len(self._part_table)

    def __iter__(self) -> Iterator[Component]:
        return iter(self._part_table.values())

    def _describe_forward(self, tracer: Tracer, *inputs: Value) -> Any:
        (x,) = inputs
        for part in self:
            x = tracer.forward(part, [x])
        return x

    def _describe_backward(self, tracer: Tracer, inputs: Sequence[Value], given: Any) -> Any:
        each_input = [*inputs, *map(tracer.output_of, self)]
        for part, x in reversed(list(zip(self, each_input, strict=False))):
            (given,) = tracer.backward(part, [x], given) if given else [None]
        return [given]

    @property
    def _built_for(self) -> tuple[Shape, Shape] | None:  # type: ignore[override]
        """Those of its parts, since a slice is never built itself."""
        first, last = self[0]._built_for, self[-1]._built_for
        return first and last and (first[0], last[1])

    def _forget_build(self) -> None:
        super()._forget_build()
        self._slice_keys: dict[tuple[str, ...], ProgramKey] = {}
