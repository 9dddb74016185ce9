"""Components one after another."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, overload

from mila_py.compute import Operation, UnaryOperation
from mila_py.nn.activations import Activation, Saved
from mila_py.nn.arrangement import Branches
from mila_py.nn.component import Component
from mila_py.nn.fusion import forward_steps
from mila_py.nn.memory_planner import Buffer, Buffers, MemoryPlanner, Need, Site
from mila_py.nn.tree import dotted
from mila_py.tensor import Shape, Tensor
from mila_py.tensor.shape import is_integer


class Sequential(Component):
    """Ops and components in order: first `parts`, named "0", "1" and so on, then `named`.

    It is indexed by dotted name, position or slice. A slice has the same parts under the same
    names, not copies, so it is built if they are, and building it builds them.
    """

    _is_traced = False

    def __init__(
        self, /, *parts: Component | UnaryOperation, **named: Component | UnaryOperation
    ) -> None:
        given = {str(position): part for position, part in enumerate(parts)}
        for name in named:
            if name in given or not re.fullmatch(r"[\w-]+", name):
                raise ValueError(
                    f"{self._name}: a name must be new, and of letters, digits, _ and -; "
                    f"got {name!r}"
                )
        self._named = {
            name: self._as_part(f"{self._name}: part {name}", part)
            for name, part in (given | named).items()
        }
        self._arrange()
        self.context = self._check_parts()

    @overload
    def __getitem__(self, key: slice) -> Sequential: ...
    @overload
    def __getitem__(self, key: int | str) -> Any: ...
    def __getitem__(self, key: int | str | slice) -> Any:
        if isinstance(key, slice):
            if key.step not in (None, 1):
                raise ValueError(f"{self._name}: a slice must have no step, got {key}")
            return Sequential(**dict(list(self._named.items())[key]))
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
        return list(self._named)[key]

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[Component]:
        return iter(self._order)

    def _set_part(self, name: str, part: Component) -> None:
        self._named = self._named | {name: part}  # A new dict, since a copy may have the old one.
        self._arrange()

    def _arrange(self) -> None:
        self._order = list(self._named.values())
        self._steps = forward_steps(self._order)

    def _buffer_owners(self, within: Branches = ()) -> Iterator[tuple[Component | None, Branches]]:
        for part in self._order:
            yield from part._buffer_owners(within)

    @property
    def _output_shape(self) -> Shape:  # type: ignore[override]
        return self._order[-1]._output_shape

    @property
    def _parts(self) -> Mapping[str, Component]:
        return self._named

    @property
    def _output_buffer(self) -> Buffer:
        return self._order[-1]._output_buffer

    @property
    def _gradient_buffer(self) -> Buffer:
        return self._order[0]._gradient_buffer

    def _check_shape(self, where: str, path: str, shape: Shape) -> Shape:
        for name, part in self._named.items():
            shape = part._check_shape(where, dotted(path, name), shape)
        for (name, part), (next_name, following) in itertools.pairwise(self._named.items()):
            if part._output_type is not following._input_type:
                raise TypeError(
                    f"{where}: {dotted(path, next_name)} takes {following._input_type}, "
                    f"but {dotted(path, name)} gives {part._output_type}"
                )
        first = self._order[0]
        self._input_type, self._output_type = first._input_type, self._order[-1]._output_type
        self._input_need, self._takes_addend = first._input_need, first._takes_addend
        # A repeat would come before the later parts' backward, whose repeats may take its buffer.
        if self._input_need is Need.VALUES and self._may_repeat:
            self._input_need = Need.KEPT
        return shape

    def _build(self, plan: MemoryPlanner, site: Site) -> tuple[Shape, Buffers]:
        shape, inputs = site.shape, site.inputs
        followers = [*self._order[1:], None]
        for (name, part), following in zip(self._named.items(), followers, strict=True):
            here = site._replace(path=dotted(site.path, name), shape=shape, inputs=inputs)
            if following is not None:
                here = here._replace(need=following._input_need, is_last=False)
            shape, inputs = part._build(plan, here)
        return shape, inputs

    def _build_backward(self, plan: MemoryPlanner, output_grad: Buffers, held: Buffers) -> Buffers:
        for part in reversed(self._order):
            output_grad = part._build_backward(plan, output_grad, held)
        return output_grad

    def _forward(self, x: Activation) -> Activation:
        for step in self._steps:
            x = step._forward(x)
        return x

    def _output_of(self, x: Tensor) -> Tensor:
        return self._inputs_of(x)[-1]

    def _inputs_of(self, x: Tensor) -> list[Tensor]:
        """Each part's input, and then the output."""
        inputs = [x]
        for part in self._order:
            inputs.append(part._output_of(inputs[-1]))
        return inputs

    def _check_backward(self, where: str, x: Saved, wanted: bool) -> Saved:
        for part in self._order:
            x = part._check_backward(where, x, wanted)
            wanted = wanted or part._learns
        return x

    def _restore_output(self, x: Tensor) -> None:
        self._order[-1]._restore_output(self._inputs_of(x)[-2])

    def _backward(
        self, x: Tensor, output_grad: Tensor, wanted: bool, addend: Tensor | None
    ) -> Tensor | None:
        parts, inputs = self._order, self._inputs_of(x)
        first = 0 if wanted else next((n for n, part in enumerate(parts) if part._learns), None)
        gradient: Tensor | None = None if first is None else output_grad
        for n in reversed(range(len(parts))):
            if gradient is None:
                break
            if n:
                parts[n - 1]._restore_output(inputs[n - 1])
            goes_on = wanted or n != first
            gradient = parts[n]._backward(inputs[n], gradient, goes_on, None if n else addend)
        return gradient
