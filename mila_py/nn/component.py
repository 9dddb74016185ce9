"""The base of layers, of their compositions, and of users' own components."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, cast

from mila_py.compute import BuildContext, ExecutionContext, Operation, RuntimeMode, TrainingMode
from mila_py.compute.documents import Documents
from mila_py.compute.op.sequence import documents_for
from mila_py.compute.op.tensor_checks import check_tensor
from mila_py.compute.runtime.settable import Settable
from mila_py.nn import building, replacing
from mila_py.nn.bindings import layer_of
from mila_py.nn.describing import Tracer, active_tracer, describe, traceable
from mila_py.nn.parameter import Parameter
from mila_py.nn.running import Program, ProgramKey, program_of, programs
from mila_py.nn.steps import Node, Value
from mila_py.nn.summary import summarize
from mila_py.nn.tree import check_parts, dotted, first_names, parent_of, parts_in, walk
from mila_py.tensor import Shape, Tensor
from mila_py.tensor.naming import type_name
from mila_py.tensor.shape import ShapeLike, as_shape

if TYPE_CHECKING:
    from mila_py.nn.layer import Layer

# An enclosing component does the work of these for its parts.
_NOT_CALLED_FROM_OUTSIDE = ("forward", "backward", "build", "parameters", "persistent_state")


@functools.singledispatch
def new_layer(op: object) -> object:
    """A layer for an op, or the op if no kind takes it. Each kind of layer registers its ops."""
    return op


class Component(Settable):
    """Owns what ops borrow: parameters, their gradients, and the buffers between ops.

    `Layer`, `Sequential` and `Skip` cover most networks. For any other shape, subclass this: keep
    ops and components in attributes, and write `forward(x)` and `backward(x, output_grad)` as
    calls of theirs. Those two run once for each input shape, on tensors that hold no values, and
    the calls that they made are then repeated without them.

    A component serves one thread at a time.
    """

    context: ExecutionContext
    _part_table: Mapping[str, Component] = {}
    _built_for: tuple[Shape, Shape] | None = None  # The shapes of the input and the output.
    _program_key = ProgramKey()

    def build(
        self,
        input_shape: ShapeLike,
        *,
        seed: int = 0,
        runtime_mode: RuntimeMode = RuntimeMode.TRAINING,
        cache_length: int | None = None,
        recompute: bool | Literal["blocks"] = True,
    ) -> None:
        """Allocate for inputs up to this shape, and initialise parameters that have no value yet.

        `cache_length` gives attention, built for inference, a KV cache. With `recompute`, backward
        computes some cheap outputs again, and with "blocks", all within each outermost `Skip`.
        """
        shape = as_shape(input_shape, f"{self._name}.build: input_shape")
        options = BuildContext(shape, runtime_mode, cache_length=cache_length)
        building.build(self, options, seed, recompute)

    @property
    def is_built(self) -> bool:
        """True if `forward` can be called."""
        if self._is_layer or active_tracer():  # A trace would start another, without end.
            return self._built_for is not None
        try:
            program_of(self, self._name, self.built_shape)
        except (RuntimeError, TypeError, ValueError):  # Whatever `forward` would raise.
            return False
        return True

    @property
    def built_shape(self) -> Shape:
        """The input shape that it was built for."""
        return self._require_built()[0]

    def output_shape(self, input_shape: ShapeLike) -> Shape:
        """The shape that `forward` gives for this one. Nothing is built."""
        check_parts(self)
        return describe(self, as_shape(input_shape), f"{self._name}.output_shape").output.shape

    def forward(self, x: Tensor) -> Tensor:
        """The output, as a view that is good until a later call overwrites it."""
        tracer, where = active_tracer(), f"{self._name}.forward"
        y: Tensor = tracer.forward(self, [x]) if tracer else self._program_for(where, x).forward(x)
        return y

    def backward(self, x: Tensor, output_grad: Tensor, *, input_grad: bool = True) -> Tensor | None:
        """Add to the parameters' gradients, and give x's as a view like `forward`'s.

        It is None if x holds integers or `input_grad` is False. Then the leading layers that have
        nothing to train are passed over.
        """
        gradient: Tensor | None
        if tracer := active_tracer():
            (gradient,) = tracer.backward(self, [x], output_grad)
        else:
            program = self._program_for(where := f"{self._name}.backward", x)
            gradient = program.backward(where, x, output_grad, input_grad and x.dtype.is_floating)
        return gradient if input_grad else None

    def _program_for(self, where: str, x: Tensor) -> Program:
        if "context" not in vars(self):  # Its parts were appended to a list.
            check_parts(self)
        return program_of(self, where, check_tensor(where, "x", x, self.context).shape)

    # The tree of parts

    def own_parts(self) -> Mapping[str, Component]:
        """The direct parts, by name."""
        if self._is_own and not active_tracer():
            replacing.follow_attributes(self)
        return self._part_table

    def named_parts(self) -> dict[str, Component]:
        """Every part at any depth, by dotted name. A part comes before its own parts."""
        return {path: part for path, part in walk(self) if path}

    def named_layers(self) -> dict[str, Layer]:
        """The parts that are one op each. A layer is its own, with the name ""."""
        return {path: part for path, part in walk(self) if part._is_layer}

    def __getitem__(self, name: str) -> Any:
        """The part of this dotted name, such as "blocks.0.mlp"."""
        parent, last = parent_of(self, name)
        return parent._part_table[last]

    def __setitem__(self, name: str, part: Component | Operation) -> None:
        """Replace the part of this dotted name. The component must then be built again."""
        replacing.replace_part(self, name, part)

    def parameters(self) -> dict[str, Parameter]:
        """By dotted name. A tied parameter is listed once, under its first name."""
        names = first_names(self)
        for layer in self.named_layers().values():
            for slot in layer.slots.values():
                cast(Parameter, slot.parameter).listed_by = weakref.ref(layer)
        return {name: parameter for parameter, name in names.items()}

    def persistent_state(self) -> dict[str, Tensor]:
        """What forward itself advances, such as dropout's counters, by dotted name."""
        return {
            dotted(path, name): tensor
            for path, layer in self.named_layers().items()
            if layer._built_for
            for name, tensor in layer.op.persistent_state().items()
        }

    def zero_gradients(self) -> None:
        """One launch a parameter; an optimiser's `zero_gradients` is one in all."""
        for parameter in first_names(self):
            if parameter.allocated_grad is not None:
                parameter.allocated_grad.fill(0)

    def set_training_mode(self, mode: TrainingMode) -> None:
        """Put every op in this mode. `TrainingMode.EVAL` turns dropout off."""
        self._pass_on("set_training_mode", mode)

    @property
    def is_eval_mode(self) -> bool:
        """True if every op is in `TrainingMode.EVAL`, or was built for inference."""
        return all(layer.op.is_eval_mode for layer in self.named_layers().values())

    def set_lengths(self, lengths: Tensor | None) -> None:
        """Give every sequence op the valid tokens of each right-padded row: INT32 [B], or None."""
        self._pass_on("set_lengths", lengths)

    def set_positions(self, positions: Tensor | None) -> None:
        """Give every sequence op the position of each row's first token: INT32 [B], or None."""
        self._pass_on("set_positions", positions)

    def set_documents(
        self,
        documents: Tensor | Documents | None,
        count: int | None = None,
        *,
        longest: int | None = None,
    ) -> None:
        """Pack documents into rows: in INT32 [B, T], equal neighbours are one. Or None.

        Pooling gives `count` rows, one for each document. `longest` promises a limit to their size.
        """
        ops = [layer.op for layer in self.named_layers().values()]
        self._pass_on("set_documents", documents_for(ops, documents, count, longest))

    def share(self) -> Self:
        """An unbuilt component with the same parameters and mode, but its own ops and buffers."""
        parts = {name: part.share() for name, part in self.own_parts().items()}
        other = copy.copy(self)
        other._forget_build()
        replacing.set_parts(other, parts, is_copy=True)
        return other

    def held_tensors(self) -> set[Tensor]:
        """Parameters, gradients, buffers and the ops' own memory."""
        return {t for _, part in walk(self) for node in part._own_nodes() for t in node.tensors()}

    @property
    def memory_size(self) -> int:
        """The bytes of parameters, gradients, buffers and the ops' own memory."""
        return sum(tensor.nbytes for tensor in self.held_tensors())

    def __repr__(self) -> str:
        return summarize(self)

    # What each kind supplies. These serve a user's subclass.

    _is_own: ClassVar[bool] = True
    _is_layer: ClassVar[bool] = False
    _is_binary: ClassVar[bool] = False
    _is_block: ClassVar[bool] = False

    def _describe_forward(self, tracer: Tracer, *inputs: Value) -> Any:
        return tracer.own_forward(self, *inputs)

    def _describe_backward(self, tracer: Tracer, inputs: Sequence[Value], given: Value) -> Any:
        return [tracer.own_backward(self, inputs[0], given)]

    def _own_nodes(self) -> Sequence[Node]:
        return ()

    def _forget_build(self) -> None:
        vars(self).update(_built_for=None, _program_key=ProgramKey())

    def _require_built(self) -> tuple[Shape, Shape]:
        if self._built_for is None:
            raise RuntimeError(f"{self._name} is not built; call build(input_shape) first")
        return self._built_for

    def _pass_on(self, method: str, value: object) -> None:
        """Through each part's own method, which a subclass may override."""
        for part in self.own_parts().values():
            getattr(part, method)(value)

    # The attributes of a user's subclass

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls._is_own:
            for name in filter(_is_reserved, vars(cls)):
                raise TypeError(f"{cls.__name__}: Component uses the name {name}; rename it")
            for name in ("forward", "backward"):
                setattr(cls, name, traceable(getattr(cls, name), getattr(Component, name)))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _NOT_CALLED_FROM_OUTSIDE and not active_tracer():
            raise AttributeError(
                f"{type_name(self)}.{name} cannot be set, since a parent would not call it"
            )
        if not self._is_own or active_tracer():
            return super().__setattr__(name, value)
        has_parts = parts_in(value, name)
        if _is_reserved(name) or (has_parts and hasattr(Component, name)):
            raise ValueError(f"{self._name}: Component uses the name {name}; rename it")
        super().__setattr__(name, replacing.adopted(self, name, value) if has_parts else value)
        replacing.follow_attributes(self)
        if self._built_for:  # The user's methods may read the attribute.
            programs.clear()

    def __delattr__(self, name: str) -> None:
        if self._is_own:
            setattr(self, name, None)  # Which forgets whatever rested on the old value.
        super().__delattr__(name)

    # Internals

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _setting_hint(self, name: str) -> str:
        is_part = name in self._part_table
        return f"assign to component[{name!r}] to replace that part" if is_part else ""

    def _as_part(self, where: str, part: object) -> Component:
        """An op becomes the layer that it already has, or else a new one."""
        if isinstance(part, Operation):
            part = layer_of(part) or new_layer(part)
        if not isinstance(part, Component):
            raise TypeError(f"{where} must be a Component or an op, got {type_name(part)}")
        if part._is_binary and not self._is_own:
            raise TypeError(f"{where} has two inputs; call it from a subclass of nn.Component")
        for name in _NOT_CALLED_FROM_OUTSIDE:
            is_call = name in ("forward", "backward")
            if is_call and (self._is_own or part._is_own):
                continue  # A trace calls it.
            if getattr(type(part), name) is not getattr(Component, name):
                cure = "subclass nn.Component itself" if is_call else "give it another name"
                raise TypeError(
                    f"{where}: {type(part).__name__}.{name} is an override, which {self._name} "
                    f"would not call; {cure}"
                )
        return part

    def copy_for_op(self) -> Component:
        """For the copy of an op that holds this: as ready to run, with buffers of its own."""
        twin = self.share()
        if self.is_built:
            shape = self.built_shape
            built = next(iter(self.named_layers().values())).op.build_context
            twin.build(shape, runtime_mode=built.runtime_mode, cache_length=built.cache_length)
        return twin


def _is_reserved(name: str) -> bool:
    return name.startswith("_") and not name.startswith("__") and hasattr(Component, name)
