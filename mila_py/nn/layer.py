"""A component made of one op."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self, TypeAlias, cast
from weakref import WeakSet

import numpy as np
from numpy.typing import ArrayLike

from mila_py.compute import BinaryOperation, ParameterSpec, UnaryOperation
from mila_py.compute.op.attributes import leaves, own_attributes
from mila_py.compute.op.specs import Initializer
from mila_py.compute.op.tensor_checks import check_tensor
from mila_py.nn.bindings import LayerOwner, Slot, layer_of
from mila_py.nn.component import Component, new_layer
from mila_py.nn.describing import Tracer, active_tracer
from mila_py.nn.parameter import Parameter
from mila_py.nn.running import unbuild
from mila_py.nn.steps import Node, Value
from mila_py.nn.tree import dotted
from mila_py.tensor import Shape, Tensor
from mila_py.tensor.naming import type_name

Given: TypeAlias = "Parameter | Layer | Tensor | ArrayLike | Initializer"


class Layer(Component):
    """Any unary op, with parameters, gradients and buffers of its own.

    Each keyword names one of the op's parameters. It gives an array to copy, a tensor or a
    `Parameter` to use, a `Layer` to tie it to, or an initialiser `(rng, shape) -> array`. Tensors
    that the op has already borrowed become its parameters' values. For a quantised weight, an array
    of floats is rounded, and so is what an initialiser gives.
    """

    _is_own, _is_layer = False, True
    _op_class: ClassVar[type[Any]] = UnaryOperation
    followers: WeakSet[Any]  # Each is told when a part of a component with this layer is replaced.

    def __init__(self, op: UnaryOperation | BinaryOperation, **parameters: Given) -> None:
        if not isinstance(op, self._op_class):
            wanted = self._op_class.__name__
            raise TypeError(f"{type_name(self)}: op must be a {wanted}, got {type_name(op)}")
        self.context = op.context
        self.followers = WeakSet()
        specs = {spec.name: spec for spec in op.parameter_specs()}
        for name in parameters.keys() - specs:
            raise ValueError(f"Layer: the parameters of {op.name} are {[*specs]}, got {name!r}")
        self._node = Node(op)
        self._node.slots = {n: self._slot_for(specs[n], parameters.get(n)) for n in specs}
        op.check_input(f"Layer({op.name})", None, self._node.values())
        for name in () if op.parameter_owner else op.frozen_parameters:
            self.slots[name].set_trainable(False)
        self.use_slots(self.slots)

    def _slot_for(self, spec: ParameterSpec, given: Given | None) -> Slot:
        op, name = self._node.op, spec.name
        if isinstance(given, Parameter):
            return Slot(given)
        if isinstance(given, Layer):
            if name not in given.slots:
                raise ValueError(f"Layer: {given.op.name} has no {name} to tie to")
            return given.slots[name]
        if callable(given):
            return Slot(initializer=given)
        value = op.parameter(name) if given is None else given
        if given is None and op.parameter_owner is not None:
            slot: Slot = op.parameter_owner.slots[name]
            is_its_value = value is None or (slot.parameter and slot.parameter.value is value)
            if op.parameter_owner or is_its_value:
                return slot
        slot = Slot(starts_trainable=name not in op.frozen_parameters)
        if isinstance(value, Tensor):
            slot.fill(value)
        elif isinstance(value, list | tuple) or hasattr(value, "shape"):
            slot.fill(self._copy_of(f"Layer({op.name})", spec, value))
        elif value is not None:
            raise TypeError(
                f"Layer: {name} must be an array, a tensor, a Parameter, a Layer or an "
                f"initialiser, got {type_name(given)}"
            )
        return slot

    def _copy_of(self, where: str, spec: ParameterSpec, values: Any) -> Tensor:
        """Values as the op stores them."""
        if spec.encode:
            values = self.context.tensor(values).numpy()
            if values.dtype != np.int32:
                if values.shape != spec.plain_shape:
                    raise ValueError(
                        f"{where}: {spec.name} must be {spec.plain_shape}, got {values.shape}"
                    )
                values = spec.encode(values)
        return self.context.tensor(values, spec.dtype or self.op.data_type)

    @property
    def op(self) -> UnaryOperation:
        """The op. To freeze it is to freeze the layer's parameters."""
        return cast(UnaryOperation, self._node.op)

    @property
    def slots(self) -> Mapping[str, Slot]:
        """Where each of the op's parameters is or will be."""
        return self._node.slots

    def share(self) -> Self:
        other = copy.copy(self)
        other._node, other.followers = Node(self.op.new_sibling()), WeakSet()
        other.use_slots(self.slots)
        return other

    def use_slots(self, slots: Mapping[str, Slot]) -> None:
        """Become the op's layer, unbuilt. An op has one at a time: the last to be made or built."""
        self._node.slots = slots
        self._forget_build()
        if (other := layer_of(self.op)) and other is not self:
            unbuild(other)
        self.op.parameter_owner = LayerOwner(self)

    def _initialise(self, path: str, shape: Shape, seed: int) -> None:
        """For a build: give a value to each parameter that has none."""
        op = self.op
        for spec in op.parameter_specs(shape):
            slot = self.slots[spec.name]
            if slot.parameter:
                slot.parameter._drop_unused_grad()
                continue
            # Seeded by name, so that adding a layer leaves the others' values as they were.
            rng = np.random.default_rng([seed, zlib.crc32(dotted(path, spec.name).encode())])
            if slot.initializer:
                values = slot.initializer(rng, spec.plain_shape or spec.shape)
            else:
                values = spec.initializer(rng, spec.shape)
            tensor = self._copy_of(path or op.name, spec, values)
            slot.fill(check_tensor(path or op.name, spec.name, tensor, op.context, (), spec.shape))

    def _refuse_hidden_parameters(self, path: str) -> None:
        held = (x for x in leaves(own_attributes(self.op)) if isinstance(x, Component))
        if any(layer._node.learns for x in held for layer in x.named_layers().values()):
            raise ValueError(
                f"{path or 'Layer'}: {self.op.name} holds a component with trainable parameters, "
                "which would be neither trained nor saved; subclass nn.Component, or freeze them"
            )

    def _describe_forward(self, tracer: Tracer, *inputs: Value) -> Any:
        return tracer.op_forward(self._node, *inputs)

    def _describe_backward(self, tracer: Tracer, inputs: Sequence[Value], given: Value) -> Any:
        return tracer.op_backward(self._node, inputs, given)

    def _own_nodes(self) -> Sequence[Node]:
        return [self._node]

    def _forget_build(self) -> None:
        super()._forget_build()
        self._node = Node(self.op, self.slots)

    def _require_built(self) -> tuple[Shape, Shape]:
        if layer_of(self.op) is not self:
            raise RuntimeError(
                f"{self._name} has been given to another Layer; build this one again, "
                "or to keep both, make the other with layer.share()"
            )
        return super()._require_built()

    def _pass_on(self, method: str, value: object) -> None:
        if hasattr(self.op, method):
            getattr(self.op, method)(value)

    @property
    def _name(self) -> str:
        return self.op.operation_type


class BinaryLayer(Layer):
    """An op of two inputs, as a part of a component of one's own. Its keywords are `Layer`'s."""

    _is_binary, _op_class = True, BinaryOperation

    def forward(self, a: Tensor, b: Tensor) -> Any:  # type: ignore[override]
        """The op's output."""
        return self._tracer().forward(self, [a, b])

    def backward(self, a: Tensor, b: Tensor, output_grad: Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        """The gradients of `a` and `b`. Integers have None. Only those used are computed."""
        return tuple(self._tracer().backward(self, [a, b], output_grad))

    def _tracer(self) -> Tracer:
        if tracer := active_tracer():
            return tracer
        raise RuntimeError(f"{self._name} has two inputs, so only its component can call it")


new_layer.register(UnaryOperation, Layer)
new_layer.register(BinaryOperation, BinaryLayer)
