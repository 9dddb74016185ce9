"""The flat list that a component builds: calls of ops, and the values that pass between them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

from mila_py.compute.runtime.recording import Stamp
from mila_py.compute.runtime.writes import Moment
from mila_py.nn.bindings import Slot
from mila_py.tensor import Shape, Tensor, TensorDataType
from mila_py.tensor.shape import ShapeLike, reshaped


@dataclass(eq=False)
class Node:
    """An op in one build. It does not refer to its layer, which so goes with its last user."""

    op: Any
    slots: Mapping[str, Slot] = field(default_factory=dict)
    trains: bool = False
    repeats: bool = False  # Whether backward computes its output again.
    buffers: dict[int | str, Any] = field(default_factory=dict)  # By `Source.which`.
    # If it repeats: each tensor that forward advances, and room for two values of it.
    advancing: Sequence[tuple[Tensor, Tensor, Tensor]] = ()
    shared_cache: object = None  # The same for all nodes whose ops cache in the same memory.
    last_forward: Stamp = field(default_factory=Stamp)
    moment: Moment = field(default_factory=Moment)

    @property
    def learns(self) -> bool:
        return any(slot.parameter and slot.parameter.trainable for slot in self.slots.values())

    def values(self) -> dict[str, Tensor]:
        return {name: slot.parameter.value for name, slot in self.slots.items() if slot.parameter}

    def tensors(self) -> Iterator[Tensor]:
        yield from self.values().values()
        grads = (slot.parameter and slot.parameter.allocated_grad for slot in self.slots.values())
        yield from filter(None, grads)
        yield from (buffer.tensor for buffer in self.buffers.values())
        yield from (copy for _, *copies in self.advancing for copy in copies)
        yield from self.op.held_tensors()


class Source(NamedTuple):
    """A node's output (0) or the gradient of an input (1, 2). With no node, a name or address."""

    node: Node | None
    which: int | str

    @property
    def buffer(self) -> Any:
        return self.node and self.node.buffers.get(self.which)


INPUT, OUTPUT_GRAD = Source(None, "x"), Source(None, "output_grad")


@dataclass(eq=False)
class Value:
    """What stands for a tensor while calls are described. Its reshapes have the same `source`."""

    source: Source
    shape: Shape
    dtype: TensorDataType
    takes_gradient: bool = True
    tensor: Tensor | None = None  # If a user's component passed one of its own.

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))

    def reshape(self, shape: ShapeLike, *more: int) -> Value:
        return replace(self, shape=reshaped(self.shape, (shape, *more) if more else shape))

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            "the tensors in a component's forward and backward hold no values: they can only be "
            "reshaped and passed to its parts; add with a ResidualOp, and for other arithmetic, "
            "write an op"
        )

    data = property(_refuse)
    numpy = item = fill = copy_from = __getitem__ = __array__ = __dlpack__ = _refuse
    __add__ = __radd__ = __sub__ = __mul__ = __rmul__ = __truediv__ = _refuse


def stop_gradient(x: Any) -> Any:
    """For a component's `forward`: `x` as a constant, whose gradient `backward` may leave out."""
    return replace(x, takes_gradient=False) if isinstance(x, Value) else x


@dataclass(eq=False)
class Call:
    """Of a part's `forward`, or if it has an `output_grad`, of its `backward`."""

    name: str
    inputs: Sequence[Value]
    output_grad: Value | None
    results: Sequence[Any]  # The output, or for each input a gradient or None.

    @property
    def given(self) -> Sequence[Value]:
        return [*self.inputs, self.output_grad] if self.output_grad else self.inputs

    @property
    def writes(self) -> set[Source]:
        return {result.source for result in self.results if result}


@dataclass(eq=False)
class PartCall(Call):
    """A call of a component, with the calls that it makes of its own parts."""

    part: Any
    calls: list[PartCall] = field(default_factory=list)


@dataclass(eq=False)
class Step(Call):
    """A call of one op."""

    node: Node
    block: int | None  # Stands for the outermost `Skip` around it.
    is_repeat: bool = False

    op = property(lambda self: self.node.op)
    shape = property(lambda self: self.inputs[0].shape)

    @property
    def reads(self) -> set[Source]:
        """Some ops take their forward's input only for its shape."""
        if self.output_grad and not self.op.backward_reads_input:
            return {self.output_grad.source}
        return {value.source for value in self.given}

    @property
    def is_tied(self) -> bool:
        """Whether an input that is computed again must pass through forward again too."""
        return bool(self.op.is_tied_to_its_input(self.shape))


@dataclass
class Description:
    """All that a component does for one input shape."""

    input_type: TensorDataType
    output: Value
    forward: Sequence[Step]
    input_grad: Value | None = None
    backward: list[Step] = field(default_factory=list)
    idle: list[Step] = field(default_factory=list)  # Of users' backwards that nothing calls.
    # Values whose gradients users' backwards leave out, with what to say if one is needed.
    dropped: list[tuple[Source, str]] = field(default_factory=list)
