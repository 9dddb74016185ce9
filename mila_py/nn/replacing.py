"""Replacing a part, and what follows from it: for the new one, for graphs and for optimisers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from mila_py.compute import TrainingMode
from mila_py.nn.parameter import Parameter
from mila_py.nn.running import programs, unbuild
from mila_py.nn.tree import check_parts, parent_of, parts_in, walk, with_parts

if TYPE_CHECKING:
    from mila_py.nn.component import Component
    from mila_py.nn.layer import Layer

    Names = Mapping[Layer, str]


def replace_part(root: Component, name: str, part: object) -> None:
    parent, last = parent_of(root, name)
    old, new = parent._part_table[last], parent._as_part(f"{root._name}: {name}", part)
    if any(inner is parent for _, inner in walk(new)):
        raise ValueError(f"{root._name}: {name} cannot be a component that holds it")
    before = _layers_in(root._part_table)
    set_parts(parent, {last: new})
    try:
        check_parts(root, root.context)
        _take_settings(new, old, before)
    except BaseException:
        set_parts(parent, {last: old})
        raise
    unbuild(parent)
    _note_replaced(name, old, before, _layers_in(root._part_table))


def set_parts(parent: Component, parts: Mapping[str, Component], *, is_copy: bool = False) -> None:
    """A copy starts with the original's table and containers, which must stay as they are."""
    held = vars(parent)
    table = held["_part_table"] = {**parent._part_table, **parts}
    for name in {path.partition(".")[0] for path in parts if parent._is_own}:
        held[name] = with_parts(held[name], name, lambda path, _: table[path], is_copy)


def adopted(parent: Component, name: str, value: Any) -> Any:
    """The value for an attribute of a user's component, with a layer for each op in it."""

    def adopt(path: str, given: object) -> Component:
        part = parent._as_part(f"{parent._name}: {path}", given)
        vars(parent).setdefault("context", check_parts(part))
        return part

    return with_parts(value, name, adopt)


def follow_attributes(parent: Component) -> None:
    """Make the table of parts what the attributes hold now. A list may change unseen."""
    attributes, old, new = vars(parent), parent._part_table, dict[str, Any]()
    for name in [name for name in attributes if name != "_part_table"]:
        if inside := parts_in(attributes[name], name):
            if any(old.get(path) is not part for path, part in inside.items()):
                attributes[name] = adopted(parent, name, attributes[name])
            new |= parts_in(attributes[name], name) or {}
    changed = [name for name in {**old, **new} if old.get(name) is not new.get(name)]
    if not changed and list(old) == list(new):
        return
    attributes["_part_table"], was_built = new, parent._built_for is not None
    parent._forget_build()
    if was_built or not old.keys().isdisjoint(changed):  # Or it is still being put together.
        programs.clear()
        before, after = _layers_in(old), _layers_in(new)
        for name in changed:
            _note_replaced(name, old.get(name), before, after)
            if name in new:
                _take_settings(new[name], old.get(name), before)


def _layers_in(parts: Mapping[str, Component]) -> Names:
    found = (pair for name, part in parts.items() for pair in walk(part, name))
    return {part: path for path, part in found if part._is_layer}


def _note_replaced(name: str, old: Component | None, before: Names, after: Names) -> None:
    gone = _layers_of(old)
    for layer in gone:
        layer.op.outdate_graphs()
    for follower in {follower for layer in (*before, *after) for follower in layer.followers}:
        follower.follow(name, gone, before, after)
    Parameter.epoch = object()


def _take_settings(new: Component, old: Component | None, before: Names) -> None:
    """Or dropout would run in an evaluation, and attention would read the padding."""
    gone = _layers_of(old)
    for name in ("documents", "lengths", "positions"):
        given = _bound(gone, name) or _bound(before, name)
        if len(given) == 1 and _bound(_layers_of(new), name) <= given:
            getattr(new, f"set_{name}")(*given)
    if {layer.op.training_mode for layer in gone or before} == {TrainingMode.EVAL}:
        new.set_training_mode(TrainingMode.EVAL)


def _layers_of(part: Component | None) -> set[Layer]:
    return set() if part is None else set(part.named_layers().values())


def _bound(layers: Iterable[Layer], name: str) -> set[Any]:
    if name == "documents":
        return {getattr(layer.op, name, None) for layer in layers} - {None}
    return {layer.op.side_input(name) for layer in layers} - {None}
