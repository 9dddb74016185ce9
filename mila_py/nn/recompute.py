"""Which outputs backward computes again, so that they need not be kept."""

from collections.abc import Container, Sequence
from dataclasses import replace

from mila_py.nn.steps import Description, Source, Step
from mila_py.ops.fusions import Launch, Tensors


def choose_repeats(calls: Description, public: Container[Source], whole_blocks: bool) -> None:
    """Set `repeats` on cheap steps that only linear layers need, and perhaps on whole blocks."""
    in_blocks = [step for step in calls.forward if whole_blocks and step.block]
    kept = {source for step in in_blocks for source in step.reads}
    for step in calls.backward:
        if step.op.cheap_to_repeat or step.is_tied or not step.output_grad:
            kept |= step.reads
    for step in calls.forward:
        op, (output,) = step.op, step.writes
        # Its own backward keeps its input, so there is something to compute it from.
        is_cheap = op.cheap_to_repeat and op.backward_reads_input and len(step.inputs) == 1
        step.node.repeats = is_cheap and output not in kept and output not in public
    for step in in_blocks:
        step.node.repeats = True
    # An output that no step of backward needs is neither kept nor repeated.
    needed = {s.node for s in with_repeats(calls.forward, calls.backward) if s.is_repeat}
    for step in calls.forward:
        step.node.repeats = step.node in needed


def with_repeats(forward: Sequence[Step], backward: Sequence[Step]) -> list[Step]:
    """`backward`, with each step of `forward` that repeats put just before its first need."""
    waiting = {step.node: step for step in forward if step.node.repeats}
    steps: list[Step] = []
    order = {node: n for n, node in enumerate(waiting)}
    for step in backward:
        needed = [source.node for source in step.reads if source.which == 0]
        if step.output_grad and step.node in waiting and step.is_tied:
            # What it cached must be of the present input, and other blocks share a costly op's.
            has_new_input = any(node and node.repeats for node in needed)
            needed += [step.node] if has_new_input or not step.op.cheap_to_repeat else []
        repeats = []
        for node in needed:  # It grows by what each is computed from.
            if node and node in waiting:
                repeats.append(replace(waiting.pop(node), is_repeat=True))
                needed += [source.node for source in repeats[-1].reads]
        steps += [*sorted(repeats, key=lambda repeat: order[repeat.node]), step]
    return steps


def drawing_alike(step: Step, launch: Launch) -> Launch:
    """A repeat starts from the counters that its forward found, and then leaves them unchanged."""
    advancing = step.node.advancing

    def first(tensors: Tensors) -> None:
        for state, before, _ in advancing:
            before.copy_from(state)
        launch(tensors)

    def again(tensors: Tensors) -> None:
        for state, before, present in advancing:
            present.copy_from(state)
            state.copy_from(before)
        launch(tensors)
        for state, _, present in advancing:
            state.copy_from(present)

    if step.output_grad or not advancing:
        return launch
    return again if step.is_repeat else first
