"""Runs the steps for one input shape on the buffers that were planned, or has them captured."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter, itemgetter
from typing import TYPE_CHECKING, Any

from mila_py.compute import SequenceOperation
from mila_py.compute.op.attributes import leaves
from mila_py.compute.op.calls import note_fused
from mila_py.compute.op.own_forward import identities
from mila_py.compute.op.tensor_checks import check_tensor
from mila_py.compute.runtime.recording import active_recording
from mila_py.nn.buffers import Loan, has_clash
from mila_py.nn.describing import Tracer
from mila_py.nn.fusion import Match, fuse
from mila_py.nn.gradient_flow import needed_steps
from mila_py.nn.recompute import drawing_alike, with_repeats
from mila_py.nn.records import Record, note_forward, record_of, require_own_forward
from mila_py.nn.steps import INPUT, OUTPUT_GRAD, Source, Step, Value
from mila_py.nn.tree import walk
from mila_py.ops.fusions import Launch, Tensors
from mila_py.tensor import Shape, Tensor

if TYPE_CHECKING:
    from mila_py.nn.component import Component

_EPOCH = attrgetter("call_epoch")
_MOST_SHAPES = 1024


class ProgramKey:
    """Stands for a component in `programs`."""


# A part does not know what encloses it, so a change to any component clears them all.
programs: weakref.WeakKeyDictionary[ProgramKey, dict[Shape, Program]] = weakref.WeakKeyDictionary()


def program_of(component: Component, where: str, shape: Shape) -> Program:
    program = programs.get(component._program_key, {}).get(shape)
    if program is None or not program.is_current():
        program = Program(component, where, shape)
        known = programs.setdefault(component._program_key, {})
        if len(known) >= _MOST_SHAPES:
            known.popitem()
        known[shape] = program
    return program


def unbuild(component: Component) -> None:
    programs.clear()
    for _, part in walk(component):
        part._forget_build()


class Pass:
    """Steps in one direction, and the launches that do them."""

    def __init__(
        self, where: str, steps: Sequence[Step], fused: dict[Step, list[Match]], result: Any
    ) -> None:
        self.steps, self._fused, self._result, self._where = steps, fused, result, where
        self._views: dict[Any, Any] = {None: None}
        self._given: list[Value] = []
        for value in {result, *(x for s in steps for x in (*s.given, *s.results))} - {None}:
            node, buffer = value.source.node, value.source.buffer
            if node and not buffer:
                raise RuntimeError(f"{where}: a part was built with no backward; build it again")
            if value.source in (INPUT, OUTPUT_GRAD):
                self._given.append(value)
            else:
                self._views[value] = buffer.view(value.shape) if node else value.tensor
        touched = {x for found in fused.values() for match in found for x in match.touched}
        self._fused_given = [x for x in self._given if x in touched]
        self._chosen_for: object = None
        self._ops = [step.op for step in steps]

    def tensors(self, given: dict[Source, Tensor]) -> Tensors:
        """The caller's are not kept, since they may be freed or expire."""
        tensors = self._views.copy()
        for value in self._given:
            x = given[value.source]
            tensors[value] = x if x.shape == value.shape else x.reshape(value.shape)
        return tensors

    def run(self, tensors: Tensors, epoch: int, done: Callable[[Step], None]) -> Any:
        """Gives the result, as a view that raises if it is used after the next write."""
        key = epoch, [tensors[x].address for x in self._fused_given]
        if key != self._chosen_for:
            self._launches, self._chosen_for = self._choose(tensors), key
        for launch, steps in self._launches:
            launch(tensors)
            for step in steps:
                done(step)
        note_fused(self._ops)
        if self._result is None:
            return None
        stamp = self._result.source.buffer.last_write
        return self._views[self._result].lent(Loan(stamp, stamp.value, self._where))

    def _choose(self, tensors: Tensors) -> list[tuple[Launch, Sequence[Step]]]:
        layouts = {op.documents: None for op in self._ops if isinstance(op, SequenceOperation)}
        launches: list[Any] = [(lambda _, d=d: d.find(), ()) for d in layouts if d]
        first = 0
        while first < len(self.steps):
            for match in self._fused.get(self.steps[first], ()):
                steps = list(match.steps.values())
                end = first + len(steps)  # A repeat may have come between them.
                if steps == self.steps[first:end] and (launch := match.launch(tensors)):
                    break
            else:
                steps = [self.steps[first]]
                launch = drawing_alike(steps[0], _launch_of(steps[0]))
            launches.append((launch, steps))
            first += len(steps)
        return launches


def _launch_of(step: Step) -> Launch:
    op, arguments = step.op, itemgetter(*step.given, *step.results)
    if step.output_grad:
        return lambda tensors: op.backward(*arguments(tensors))
    return lambda tensors: op.forward(*arguments(tensors))


def _expire_results(step: Step) -> None:
    for result in filter(None, step.results):
        result.source.buffer.last_write.set(object())


class Program:
    """A built component's calls for one input shape."""

    def __init__(self, component: Component, where: str, shape: Shape) -> None:
        for part in (*component.named_layers().values(), component):  # A layer can say more.
            part._require_built()
        tracer = Tracer(component, where, is_call=True)
        self._calls = calls = tracer.describe(shape)
        self._context, self._name = component.context, component._name
        _require_plan(where, calls.forward, calls.output)
        fused = fuse(calls.forward, calls.output)
        self._forward = Pass(f"{self._name}.forward", calls.forward, fused, calls.output)
        self._backward_passes: dict[bool, Any] = {}
        self._needed = {source for step in calls.backward for source in step.reads}
        steps = [*calls.forward, *calls.backward]
        constants = [x.tensor for step in steps for x in step.given if x.tensor]
        own = [tracer.forwards[key].part for key in tracer.subjects]
        self._own = [(weakref.ref(part), _kept(part, constants)) for part in own]
        self._steps = [step for step in steps if not step.output_grad]
        self._ops = [step.op for step in self._steps]
        self._settings, self._epoch = self._find_settings(), sum(map(_EPOCH, self._ops))
        self._records: dict[Step, Record] = {}
        self._recorded_for: tuple[int | None, object] = None, None
        self._given_x = [s for s in calls.forward if any(x.source is INPUT for x in s.inputs)]

    def is_current(self) -> bool:
        """False once the component would describe other steps."""
        if (epoch := sum(map(_EPOCH, self._ops))) != self._epoch:
            if self._find_settings() != self._settings:
                return False
            self._epoch = epoch
        return _keep_the_same(self._own)

    def _find_settings(self) -> list[tuple[bool, bool, Shape]]:
        return [(s.op.is_eval_mode, s.node.learns, s.op.output_shape(s.shape)) for s in self._steps]

    def forward(self, x: Tensor) -> Any:
        done = partial(note_forward, self._records)
        return self._forward.run(self._start(x), self._epoch, done)

    def backward(self, where: str, x: Tensor, output_grad: Tensor, wanted: bool) -> Any:
        if wanted not in self._backward_passes:
            self._backward_passes[wanted] = self._plan_backward(where, wanted)
        backward, checks = self._backward_passes[wanted]
        tensors, output = self._start(x), self._calls.output
        for step, runs, is_read in checks:
            require_own_forward(where, step, self._records[step], tensors, runs, is_read)
        check_tensor(where, "output_grad", output_grad, self._context, [output.dtype], output.shape)
        tensors = backward.tensors({INPUT: x, OUTPUT_GRAD: output_grad})
        return backward.run(tensors, self._epoch, _expire_results)

    def _start(self, x: Tensor) -> Tensors:
        """The tensors of forward, with the records up to date for them."""
        if x.dtype is not self._calls.input_type:
            check_tensor(self._name, "input", x, self._context, [self._calls.input_type])
        if self._own and (recording := active_recording()):
            recording.guards.append(partial(_guard_replay, self._own))
        tensors, key = self._forward.tensors({INPUT: x}), (self._epoch, identities([x]))
        if key != self._recorded_for:
            steps = self._given_x if key[0] == self._recorded_for[0] else self._calls.forward
            records, self._recorded_for = self._records, (None, None)
            for step in steps:
                records[step] = record_of(step, tensors, self._needed, records.get(step))
            self._recorded_for = key
        return tensors

    def _plan_backward(
        self, where: str, wanted: bool
    ) -> tuple[Pass, list[tuple[Step, bool, bool]]]:
        calls = self._calls
        trains = any(step.node.trains for step in calls.forward)
        needed = needed_steps(where, calls, wanted) if trains else []
        trained = [step.node for step in needed if step.output_grad]
        if not (trains and all(node.trains for node in trained)):
            raise RuntimeError(f"{where}: it was built for inference; build it for training")
        if resting := [node.op for node in trained if node.op.is_eval_mode]:
            raise RuntimeError(
                f"{where}: {resting[0].operation_type} is in eval mode; "
                "call set_training_mode(TrainingMode.NORMAL) before forward"
            )
        result = calls.input_grad if wanted else None
        steps = with_repeats(calls.forward, needed)
        _require_plan(where, [*calls.forward, *steps], result)
        running = {step.node for step in steps}
        reread = {source for step in needed if not step.output_grad for source in step.reads}
        checks = [
            (step, step.node in running, step.node in running or bool(step.reads & reread))
            for step in calls.forward
        ]
        return Pass(where, steps, fuse(needed, result), result), checks


def _require_plan(where: str, steps: Sequence[Step], result: Value | None) -> None:
    if has_clash(steps, result):
        raise RuntimeError(
            f"{where}: its parts were last built in another arrangement; call build(input_shape), "
            "or to keep both, make one of them from part.share()"
        )


def _kept(part: Component, constants: Sequence[Tensor]) -> dict[str, list[str]]:
    """The attributes whose tensors the steps read, and the keys of those."""
    held = {name: _tensors_in(value) for name, value in vars(part).items() if constants}
    read = [name for name in held if any(t.overlaps(x) for t in held[name] for x in constants)]
    return {name: [tensor.key for tensor in held[name]] for name in read}


def _tensors_in(attribute: object) -> list[Tensor]:
    return [leaf for leaf in leaves(attribute) if isinstance(leaf, Tensor)]


def _keep_the_same(own: Sequence[tuple[Any, dict[str, list[str]]]]) -> bool:
    """Setting an attribute tells a component, but changing a list or a dict does not."""
    for reference, kept in own:
        if (part := reference()) is not None:
            part.own_parts()
            now = {name: [t.key for t in _tensors_in(vars(part).get(name))] for name in kept}
            if now != kept or not part._built_for:
                return False
    return True


def _guard_replay(own: Any) -> None:
    if not _keep_the_same(own):
        raise RuntimeError(
            "Graph.replay: a component was given another tensor since the capture, or another "
            "part; capture the step again, or overwrite the tensor with copy_from() instead"
        )
