"""A component's parts at every depth, by their dotted names."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from mila_py.compute import ExecutionContext, Operation
from mila_py.nn.parameter import Parameter

if TYPE_CHECKING:
    from mila_py.nn.component import Component

WHERE_PARTS_GO = "keep parts in attributes, or in lists, tuples or dicts there that hold only parts"


def dotted(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def walk(component: Component, path: str = "") -> Iterator[tuple[str, Any]]:
    yield path, component
    for name, part in component.own_parts().items():
        yield from walk(part, dotted(path, name))


def parent_of(component: Component, name: str, path: str = "") -> tuple[Component, str]:
    """The component that holds the part of this dotted name, and the part's name there."""
    if not isinstance(name, str):
        raise TypeError(f"{component._name} is indexed by a part's dotted name, got {name!r}")
    if name in (parts := component.own_parts()):
        return component, name
    for key, part in parts.items():
        if name.startswith(f"{key}."):
            return parent_of(part, name.removeprefix(f"{key}."), dotted(path, key))
    where = f"in {path}, " if path else ""
    raise KeyError(f"{where}the parts are {', '.join(parts) or 'none'}, got {name!r}")


def first_names(component: Component) -> dict[Parameter, str]:
    """Unlike `parameters()`, it does not tell a later optimiser that this is its model."""
    names: dict[Parameter, str] = {}
    for path, layer in component.named_layers().items():
        for name, slot in layer.slots.items():
            if slot.parameter is None:
                raise RuntimeError(
                    f"{component._name}: {dotted(path, name)} has no value yet; call build() first"
                )
            names.setdefault(slot.parameter, dotted(path, name))
    return names


def check_parts(component: Component, context: ExecutionContext | None = None) -> ExecutionContext:
    """Refuse parts that cannot work together, and give their context."""
    paths: dict[int, str] = {}
    for path, layer in component.named_layers().items():
        context = context or layer.context
        if layer.context is not context:
            raise TypeError(
                f"{component._name}: every part must have the context {context}, "
                f"but {path} has {layer.context}"
            )
        if paths.setdefault(id(layer.op), path) != path:
            raise ValueError(
                f"{component._name}: {paths[id(layer.op)]} and {path} are the same op; "
                "to use the same parameters twice, pass part.share()"
            )
    if context is None:
        hint = f"; {WHERE_PARTS_GO}" if component._is_own else ""
        raise ValueError(f"{component._name} needs at least one part{hint}")
    return context


def check_name(where: str, name: object, taken: Any = ()) -> None:
    if name in taken or not re.fullmatch(r"[\w-]+", str(name)):
        raise ValueError(
            f"{where}: a name must be new, and of letters, digits, _ and -; got {name!r}"
        )


def parts_in(value: Any, path: str) -> dict[str, Any] | None:
    """Those of an attribute. None if it holds anything else, as a list of data shows at once."""
    # A component is known by its method, since its module imports this one.
    if value is None or isinstance(value, Operation) or hasattr(type(value), "own_parts"):
        return {} if value is None else {path: value}
    if not isinstance(value, list | tuple | dict):
        return None
    found: dict[str, Any] = {}
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if (inner := parts_in(item, f"{path}.{key}")) is None:
            return None
        found |= inner
    return found


def with_parts(value: Any, path: str, change: Callable[[str, Any], Any], anew: bool = False) -> Any:
    """`value`, with `change(name, part)` for each part.

    Unless it is wanted `anew`, a list or a dict stays the one that the user may still be filling.
    """
    if isinstance(value, tuple):
        items = with_parts(list(value), path, change, anew)
        return getattr(value, "_make", type(value))(items)
    if not isinstance(value, list | dict):
        return None if value is None else change(path, value)
    found = copy.copy(value) if anew else value
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        check_name(path, key)
        found[key] = with_parts(value[key], f"{path}.{key}", change, anew)
    return found
