"""From a description to built ops and buffers, one pass over the steps after another."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING

from mila_py.compute import BuildContext, RuntimeMode, Workspace
from mila_py.compute.op.attributes import advanced_by
from mila_py.compute.runtime.recording import refuse_in_capture
from mila_py.nn.bindings import bind
from mila_py.nn.buffers import plan_buffers
from mila_py.nn.describing import Tracer, describe
from mila_py.nn.fusion import fuse
from mila_py.nn.recompute import choose_repeats
from mila_py.nn.running import unbuild
from mila_py.nn.steps import Description, Source, Step
from mila_py.nn.tree import check_parts
from mila_py.tensor.shape import checked_count

if TYPE_CHECKING:
    from mila_py.nn.component import Component


def build(component: Component, options: BuildContext, seed: int, recompute: bool | str) -> None:
    where, layers = f"{component._name}.build", component.named_layers()
    check_parts(component)
    refuse_in_capture(where)
    shape, seed = options.shape, checked_count(f"{where}: seed", seed)
    if not isinstance(recompute, bool) and recompute != "blocks":
        raise TypeError(f'{where}: recompute must be True or False, or "blocks": {recompute!r}')
    values = {value for layer in layers.values() for value in layer._node.values().values()}
    options = replace(options, workspace=Workspace(sum(value.nbytes for value in values)))
    describe(component, shape, where)  # So that a mistake leaves the last build as it is.
    try:
        unbuild(component)
        for layer in layers.values():
            layer.use_slots(layer.slots)
        tracer = Tracer(component, where, is_call=False)
        calls = tracer.describe(shape)
        for path, layer in layers.items():
            layer._initialise(path, tracer.forwards[id(layer)].inputs[0].shape, seed)
        _build_steps(calls, tracer.public, options, recompute)
        for path, layer in layers.items():
            layer._refuse_hidden_parameters(path)
        for call in tracer.forwards.values():
            vars(call.part)["_built_for"] = call.inputs[0].shape, call.results[0].shape
    except BaseException:  # Out of memory, say: half of one plan must not meet half of another.
        unbuild(component)
        raise


def _build_steps(
    calls: Description, public: set[Source], options: BuildContext, recompute: bool | str
) -> None:
    trains = options.runtime_mode is RuntimeMode.TRAINING
    steps = [s for s in (*calls.forward, *calls.backward, *calls.idle) if not s.output_grad]
    for step in steps:
        step.node.trains = trains
    calls = calls if trains else replace(calls, backward=[])
    fused = fuse(calls.forward, calls.output) | fuse(calls.backward, calls.input_grad)
    if trains and recompute:
        choose_repeats(calls, public, recompute == "blocks")
    _build_ops(steps, options)
    kept = (public if trains else set()) | {calls.output.source}
    plan_buffers(calls, kept, [match for found in fused.values() for match in found])


def _build_ops(steps: list[Step], options: BuildContext) -> None:
    states: dict[object, tuple[object, object]] = {}
    taken: Counter[object] = Counter()
    for step in steps:
        node, op, shape = step.node, step.op, step.shape
        op.build(replace(options, shape=shape))
        bind(op)
        if not node.repeats:
            continue
        like = op.context.empty_like
        node.advancing = [(t, like(t), like(t)) for t in advanced_by(op)]
        # Its backward always follows its repeat, so the blocks take turns with what it caches.
        if step.block and not op.cheap_to_repeat and step.is_tied:
            kind = type(op), tuple(op.state_specs(shape))
            taken[step.block, kind] += 1
            key = kind, taken[step.block, kind]
            owner, node.shared_cache = states.setdefault(key, (op, object()))
            op.share_state_of(owner)
