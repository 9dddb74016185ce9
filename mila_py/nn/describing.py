"""From calls to steps: runs components' `forward` and `backward` on values that hold nothing."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from mila_py.compute import Operation
from mila_py.compute.op.attributes import leaves
from mila_py.compute.op.tensor_checks import check_tensor
from mila_py.compute.runtime.recording import Recording
from mila_py.nn.gradient_flow import dropped_gradients
from mila_py.nn.parameter import Parameter
from mila_py.nn.steps import INPUT, OUTPUT_GRAD, Description, Node, PartCall, Source, Step, Value
from mila_py.nn.tree import WHERE_PARTS_GO, walk
from mila_py.tensor import Shape, TensorDataType

if TYPE_CHECKING:
    from mila_py.nn.component import Component

_active: ContextVar[Tracer | None] = ContextVar("tracer", default=None)
active_tracer = _active.get


class _NoWork(Recording):
    """Catches whatever a user's method would do once, in a trace, and then never again."""

    refusal = (
        "in a component's forward or backward, which only describe calls and do not run at each "
        "step; do it outside them, on a tensor that the component keeps, or write an op"
    )


def traceable(method: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    """The user's `method` while its component is being traced, and otherwise `ours`."""

    @functools.wraps(method)
    def either(self: Component, *arguments: Any, **options: Any) -> Any:
        tracer = active_tracer()
        is_traced = tracer and any(self is subject for subject in tracer.subjects.values())
        return (method if is_traced else ours)(self, *arguments, **options)

    return ours if method is ours else either


def describe(component: Component, shape: Shape, where: str = "describe") -> Description:
    """Raises, with nothing changed, if the parts do not suit each other or this shape."""
    return Tracer(component, where, is_call=False).describe(shape)


class Tracer:
    """Checks the calls of a component's parts at every depth, and writes down their ops' steps.

    If it `is_call`, the parts must be built, and the shape must fit what they were built for.
    Its dicts know a component by its `id`, since a user's may be a dataclass.
    """

    def __init__(self, root: Component, where: str, *, is_call: bool) -> None:
        self.where, self._root, self._is_call = where, root, is_call
        self._paths = {id(part): path for path, part in walk(root)}
        self._open: list[PartCall] = []  # Those that are running, from the outermost.
        self._steps: list[Step] = []
        self._input_type: TensorDataType | None = None  # The first op to read x settles it.
        self.forwards: dict[int, PartCall] = {}
        self.backwards: dict[int, PartCall] = {}
        self.public: set[Source] = set()  # Outputs at which a slice may end.
        # Copies of users' components, so that what forward keeps in attributes stays here.
        self.subjects: dict[int, Component] = {}

    def describe(self, shape: Shape) -> Description:
        found, outer = [], _active.get()
        try:
            _active.set(self)
            work = _NoWork(self._root.context, lambda: found.append(self._describe(shape)))
        except TypeError as error:
            held = leaves([vars(call.part) for call in self._open if call.part._is_own])
            if any(isinstance(leaf, Operation) for leaf in held):
                raise TypeError(f"{self.here}: {error}; {WHERE_PARTS_GO}") from error
            raise
        finally:
            _active.set(outer)
        if work.launches:
            raise RuntimeError(f"{self.where}: a tensor cannot be written {work.refusal}")
        return found[0]

    def _describe(self, shape: Shape) -> Description:
        root, layers = self._root, self._root.named_layers()
        x = Value(INPUT, shape, next(iter(layers.values())).op.data_type)
        output = self.forward(root, [x])
        found = Description(self._type_of(x), output, self._steps)
        if self._is_call and not any(step.node.trains for step in found.forward):
            return found
        self._steps = found.backward
        (found.input_grad,) = self.backward(root, [x], self._gradient(output, OUTPUT_GRAD))
        for key, call in self.backwards.items():
            if call.part._is_own and call.calls:
                found.dropped += dropped_gradients(self.forwards[key], call)
        self._steps = found.idle
        for key in list(self.subjects):  # Their backward may have parts of its own to build.
            if key not in self.backwards:
                call = self.forwards[key]
                self.backward(call.part, call.inputs, self._gradient(call.results[0], OUTPUT_GRAD))
        if idle := [name for name, layer in layers.items() if id(layer) not in self.forwards]:
            raise ValueError(f"{self.where}: forward never calls {idle[0]}")
        return found

    # The calls of parts

    def forward(self, part: Component, arguments: Sequence[Any]) -> Any:
        name, inputs = self._arguments(part, arguments)
        if id(part) in self.forwards:
            raise ValueError(
                f"{self.here}: {name} is called twice; to use the same parameters twice, "
                f"keep {name}.share() as another part"
            )
        if self._is_call:
            part._require_built()
        call = self.forwards[id(part)] = PartCall(name, inputs, None, (), part)
        self._enter(call)
        call.results = [part._describe_forward(self, *inputs)]
        self._open.pop()
        if not any(outer.part._is_own or outer.part._is_block for outer in self._open):
            self.public |= call.writes
        return call.results[0]

    def backward(self, part: Component, arguments: Sequence[Any], output_grad: Any) -> Any:
        name, (*inputs, given) = self._arguments(part, [*arguments, output_grad])
        forward = self.forwards.get(id(part))
        if id(part) in self.backwards or not forward or _ids(inputs) != _ids(forward.inputs):
            raise ValueError(
                f"{self.here}: {name}.backward must be called once, "
                f"with what {name}.forward was given"
            )
        (output,) = forward.results
        self._check(f"the output_grad of {name}", given, output.dtype, output.shape)
        call = self.backwards[id(part)] = PartCall(name, inputs, given, (), part)
        self._enter(call)
        call.results = part._describe_backward(self, inputs, given)
        self._open.pop()
        return call.results

    def output_of(self, part: Component) -> Any:
        return self.forwards[id(part)].results[0]

    def _enter(self, call: PartCall) -> None:
        if self._open:
            self._open[-1].calls.append(call)
        self._open.append(call)

    def _arguments(self, part: Component, arguments: Sequence[Any]) -> tuple[str, list[Value]]:
        """The part's name in its caller, and a value for each argument."""
        prefix, path = self._path and f"{self._path}.", self._paths.get(id(part))
        if path is None or not path.startswith(prefix):
            raise ValueError(
                f"{self.here}: it calls a {part._name} that is not one of its parts; "
                + WHERE_PARTS_GO
            )
        name, values = path.removeprefix(prefix), []
        for x in arguments:
            if not isinstance(x, Value):
                check_tensor(self.here, f"an argument of {name}", x, self._root.context)
                x = Value(Source(None, x.address), x.shape, x.dtype, False, x)
            values.append(x)
        return name, values

    # What the kinds of component describe themselves with

    def op_forward(self, node: Node, *inputs: Value, into: Source | None = None) -> Value:
        op, shape = node.op, inputs[0].shape
        name = self._path or self._open[-1].part._name
        if not self._is_call:
            op.check_input(self.here, shape, node.values())
        elif op.is_built:
            op.check_call(f"{op.name}.forward", shape)
        for x, spec in zip(inputs, op.input_specs(shape), strict=True):
            self._check(f"the input of {name}", x, spec.dtype, spec.shape)
        output = Value(into or Source(node, 0), op.output_shape(shape), op.output_type)
        self._add(node, inputs, None, [output])
        return output

    def op_backward(
        self, node: Node, inputs: Sequence[Value], output_grad: Value, *, first: int = 0
    ) -> list[Any]:
        """The gradients of the inputs from the `first` on."""
        gradients = [
            self._gradient(x, Source(node, n + 1)) if n >= first else None
            for n, x in enumerate(inputs)
        ]
        self._add(node, inputs, output_grad, gradients)
        return gradients

    def own_forward(self, part: Component, x: Value) -> Any:
        if not hasattr(part.forward, "__wrapped__"):
            raise TypeError(f"{self.here}: the class must define forward(self, x)")
        slots = [slot for layer in part.named_layers().values() for slot in layer.slots.values()]
        for name, value in vars(part).items():
            if isinstance(value, Parameter) and all(s.parameter is not value for s in slots):
                raise TypeError(f"{self.here}: no op uses {name}; give it to one with nn.Layer")
        self.subjects[id(part)] = copy.copy(part)
        return self._run_own(part, "forward", [x], True)

    def own_backward(self, part: Component, x: Value, output_grad: Value) -> Any:
        if not hasattr(part.backward, "__wrapped__"):  # It is refused if a step needs this.
            return self._gradient(x, Source(None, f"{part._name} defines no backward"))
        dtype = self._type_of(x)
        if result := self._run_own(part, "backward", [x, output_grad], dtype.is_floating):
            self._check("backward's result", result, dtype, x.shape)
        return result

    def _run_own(self, part: Component, method: str, given: list[Value], gives: bool) -> Any:
        result = getattr(self.subjects[id(part)], method)(*given)
        made = set().union(*(call.writes for call in self._open[-1].calls))
        if gives and not (isinstance(result, Value) and result.source in made):
            raise TypeError(
                f"{self.here}: {method} must return what a call in it gave, or a reshape of it"
            )
        return result if gives else None

    @property
    def here(self) -> str:
        """For messages."""
        path = self._path
        return f"{self.where}: {path} ({self._open[-1].part._name})" if path else self.where

    @property
    def _path(self) -> str:
        return self._paths[id(self._open[-1].part)] if self._open else ""

    def _add(self, node: Node, inputs: Sequence[Value], given: Value | None, results: Any) -> None:
        block = next((id(outer.part) for outer in self._open[:-1] if outer.part._is_block), None)
        self._steps.append(Step(self._path, inputs, given, results, node, block))

    def _gradient(self, x: Value, source: Source) -> Any:
        dtype = self._type_of(x)
        return Value(source, x.shape, dtype) if dtype.is_floating or source is OUTPUT_GRAD else None

    def _type_of(self, x: Value) -> TensorDataType:
        return (self._input_type if x.source is INPUT else None) or x.dtype

    def _check(self, what: str, x: Value, dtype: TensorDataType, shape: Shape) -> None:
        if x.source is INPUT:
            self._input_type = self._input_type or dtype
        if self._type_of(x) is not dtype:
            raise TypeError(f"{self.where}: {what} must be {dtype}, got {self._type_of(x)}")
        if x.shape != shape:
            raise ValueError(f"{self.where}: {what} must have shape {shape}, got {x.shape}")


def _ids(values: Sequence[Value]) -> list[object]:
    return [(value.source, value.shape) for value in values]
