"""The check that a backward reads its own forward's activations.

Each node keeps a record of its last forward. A backward is right if every node was given the input
that it is given again, no earlier node has run since, and nothing that it reads has been written.
"""

from collections.abc import Container, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from mila_py.compute.op.own_forward import (
    check_follows_forward,
    check_side_inputs,
    identities,
    named_reads,
)
from mila_py.compute.op.state import Identities
from mila_py.compute.runtime.recording import active_recording, ran_after
from mila_py.compute.runtime.writes import Reads, tick
from mila_py.nn.steps import Node, Source, Step
from mila_py.ops.fusions import Tensors
from mila_py.tensor import Tensor


class Record(NamedTuple):
    """What a step is given. A node's last is stored with its `moment` and its op's own record."""

    epoch: int
    inputs: Identities
    in_eval_mode: bool
    side_inputs: Mapping[str, Tensor]
    reads: Reads | None  # What backward needs unchanged. Writes are logged while it lives.


def record_of(
    step: Step, tensors: Tensors, needed: Container[Source], old: Record | None
) -> Record:
    node, op = step.node, step.op
    inputs = identities([tensors[x] for x in step.inputs])
    if old and (old.epoch, old.inputs) == (op.call_epoch, inputs):
        return old

    def is_watched(source: Source) -> bool:
        """An input that is computed again may change, but not what it is computed from."""
        is_repeated = source.node and source.node.repeats
        return not is_repeated and (node.repeats or source in needed)

    watched = [tensors[x] if is_watched(x.source) else None for x in step.inputs]
    reads = Reads(node.moment, named_reads(op, watched)) if node.trains else None
    return Record(op.call_epoch, inputs, op.is_eval_mode, op.side_inputs, reads)


def note_forward(records: Mapping[Step, Record], step: Step) -> None:
    node = step.node
    last = node.moment, records[step], node.op.last_forward
    write = node.buffers[0].last_write
    if recording := active_recording():
        recording.set_stamp(node.last_forward, last)
        recording.set_stamp(write, last)
        recording.note(node.moment)
    else:
        node.last_forward.value = write.value = last
        node.moment.time = tick()


def require_own_forward(
    where: str, step: Step, given: Record, tensors: Tensors, runs: bool, is_read: bool
) -> None:
    """The node `runs` if backward calls its op, and `is_read` if backward reads its inputs."""
    node, recording = step.node, active_recording()
    # The caller's tensor may be another component's result.
    writers = [
        x.source.node.last_forward
        if x.source.node
        else getattr(tensors[x].loan, "last_write", None)
        for x in step.inputs
    ]
    if recording is None:
        _check(where, node, given, writers, runs)
        if is_read and (reads := node.last_forward.value[1].reads):
            reads.check(where)
        return
    captured = recording.stamps.keys()
    if node.last_forward not in captured and not captured.isdisjoint(writers):
        raise _stale(where)
    recording.require(node.last_forward, partial(_check, where, node, given, writers, runs))
    if is_read and given.reads:
        recording.require_unwritten(given.reads, where)


def _check(where: str, node: Node, given: Record, writers: Sequence[Any], runs: bool) -> None:
    last: Any = node.last_forward.value or (None, None, None)
    _, record, op_forward = last
    if record is not given:
        in_any_mode = not runs or given.in_eval_mode
        check_follows_forward(where, record, given.inputs, "share()", in_any_mode)
        if runs:
            check_side_inputs(where, record.side_inputs, given.side_inputs)
        if runs and record.in_eval_mode != given.in_eval_mode:  # A repeat would differ.
            raise RuntimeError(f"{where}: the last forward ran in another mode; repeat it")
    if runs and not node.repeats and op_forward is not node.op.last_forward:
        raise _stale(where)
    for writer in writers:
        if writer and type(writer.value) is tuple and ran_after(writer.value[0], node.moment):
            raise _stale(where)


def _stale(where: str) -> RuntimeError:
    return RuntimeError(
        f"{where}: a later forward has overwritten an activation that it needs; repeat the whole "
        "forward, or give the later one buffers of its own with share()"
    )
