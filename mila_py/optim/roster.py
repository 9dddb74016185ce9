"""Whether an optimiser's parameters are still those of their model."""

from collections.abc import Iterable, Mapping

from mila_py.nn import Layer, Parameter
from mila_py.nn.bindings import Slot


class Roster:
    """Some parameters, and what replacing parts has since taken from their model or added to it.

    Their model is the one whose layers listed them, and not a `share()` of it.
    """

    def __init__(self, parameters: Iterable[Parameter]) -> None:
        self._parameters = set(parameters)
        for parameter in self._parameters:
            if layer := parameter.listed_by and parameter.listed_by():
                layer.followers.add(self)
        self._lost: dict[Parameter, str] = {}
        self._gained: dict[Slot, str] = {}
        self._replaced: str | None = None

    def fault(self) -> str | None:
        """Why training these parameters no longer trains the model."""
        for slot, name in self._gained.items():
            if slot.is_trainable:
                return f"it does not have the new parameter {name}"
        for parameter, name in self._lost.items():
            if parameter.trainable:
                return f"the {name} that it has is no longer in the model"
        if self._replaced and not any(parameter.trainable for parameter in self._parameters):
            return f"none of its parameters has been trainable since {self._replaced} was replaced"
        return None

    def follow(
        self, name: str, gone: set[Layer], before: Mapping[Layer, str], after: Mapping[Layer, str]
    ) -> None:
        """`gone` stood at `name`, in a component that had the layers `before` and has `after`."""
        self._replaced = name
        old, new = _slots(before), _slots(after)
        trained = [slot for slot in old if slot.is_trainable]
        has_all = all(
            slot.parameter in self._parameters or slot in self._gained for slot in trained
        )
        # One that was given only other parts of the model is as right as it was.
        if has_all or any(self in layer.followers for layer in gone):
            for slot, path in new.items():
                if slot not in old and slot.parameter not in self._parameters:
                    self._gained[slot] = path
            for layer in after.keys() - before:
                layer.followers.add(self)
        kept = {slot.parameter for slot in new}
        for slot, path in old.items():
            if slot.parameter and slot.parameter in self._parameters:
                self._lost[slot.parameter] = path
            if slot not in new:
                self._gained.pop(slot, None)
        self._lost = {p: path for p, path in self._lost.items() if p not in kept}


def _slots(layers: Mapping[Layer, str]) -> dict[Slot, str]:
    return {s: f"{path}.{n}" for layer, path in layers.items() for n, s in layer.slots.items()}
