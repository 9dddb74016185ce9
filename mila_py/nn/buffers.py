"""The memory that steps write their results to, and how they take turns with it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from mila_py.compute.runtime.recording import Stamp, active_recording
from mila_py.nn.fusion import Match
from mila_py.nn.recompute import with_repeats
from mila_py.nn.steps import Description, Source, Step, Value
from mila_py.tensor import Shape, Tensor


class Buffer:
    """Room for one result at a time."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.last_write = Stamp()  # A forward's record, or else any new object.

    def view(self, shape: Shape) -> Tensor:
        if math.prod(shape) > self.tensor.size:
            raise ValueError(f"a result of shape {shape} is larger than was built; build again")
        return self.tensor[: math.prod(shape)].reshape(shape)


@dataclass(slots=True)
class Loan:
    """The check that a result runs whenever its caller uses it."""

    last_write: Stamp
    write: object
    method: str

    def __call__(self) -> None:
        stamp, recording = self.last_write, active_recording()
        # A graph reads whatever the buffer holds at its replay, unless it writes it itself.
        if stamp.value is not self.write and (recording is None or stamp in recording.stamps):
            raise RuntimeError(
                f"this result of {self.method} has been overwritten by a later call, or was "
                "captured and not yet replayed; keep a copy with ctx.tensor(), or give the "
                "later call buffers of its own with share()"
            )


def plan_buffers(calls: Description, kept: set[Source], matches: Sequence[Match]) -> None:
    """Two results share a buffer if neither is `kept`, and they are never live at the same time.

    A time is a step's place in the list, or stands for one fused launch.
    """
    forward, backward = calls.forward, with_repeats(calls.forward, calls.backward)
    steps, input_grad = [*forward, *backward], calls.input_grad
    read_later = {source for step in backward for source in step.reads}
    made_once = {source for step in forward if not step.node.repeats for source in step.writes}
    kept = kept | (made_once & read_later)
    live: dict[Source, set[int]] = defaultdict(set)
    since: dict[Source, int] = {}
    blocks: dict[int | None, list[int]] = defaultdict(list)
    for time, step in enumerate(steps):
        for source in (step.reads & since.keys()) - kept:
            live[source].update(range(since[source], time + 1))
        for source in step.writes:
            since[source] = time
            live[source].add(time)
        if step.block and time >= len(forward):
            blocks[step.block].append(time)
    if backward and input_grad and input_grad.source in since:
        live[input_grad.source].update(range(since[input_grad.source], len(steps)))
    # With some layers frozen, a block's repeats come in another order. So they last it through.
    repeated = {source for step in backward if step.is_repeat for source in step.writes}
    whole = {step.block for step in backward if step.is_repeat and step.reads & repeated}
    for step in backward:
        if step.is_repeat and step.block in whole:
            live[step.results[0].source].update(blocks[step.block])
    for number, match in enumerate(matches):
        for value in match.touched:
            live[value.source].add(-1 - number)

    pools: dict[object, list[tuple[Buffer, set[int]]]] = defaultdict(list)

    def take(value: Value, step: Step, is_gradient: bool) -> Buffer:
        pool = [] if value.source in kept else pools[is_gradient, value.size, value.dtype]
        for buffer, busy in pool:
            if busy.isdisjoint(live[value.source]):
                busy |= live[value.source]
                return buffer
        buffer = Buffer(step.op.context.empty(value.size, value.dtype))
        pool.append((buffer, live[value.source]))
        return buffer

    for time, step in enumerate(steps):
        for value in filter(None, step.results):
            if not value.source.buffer:
                node, which = value.source
                node.buffers[which] = take(value, step, time >= len(forward))


def has_clash(steps: Sequence[Step], result: Value | None) -> bool:
    """Whether a step would find another's result in a buffer, or another's cache.

    That cannot happen to steps in the order that was planned, or to a slice of them.
    """
    held: dict[object, object] = {}  # What each buffer, and each op's cache, was last given.
    written: dict[Source, Step] = {}

    def is_lost(source: Source) -> bool:
        return source in written and held[source.buffer] != source

    for step in steps:
        for source in step.writes:
            held[source.buffer], written[source] = source, step
        if any(map(is_lost, step.reads)):
            return True
        if step.is_tied and step.op.state_specs(step.shape):
            cache = step.node.shared_cache or step.node
            contents = step.node, [written.get(x.source) for x in step.inputs]
            if step.output_grad and held[cache] != contents:
                return True
            held[cache] = contents
    return result is not None and is_lost(result.source)
