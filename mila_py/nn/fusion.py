"""Neighbouring steps that one launch can do. Only this file knows which ops go together.

`fuse` finds the patterns from the ops' classes, and the buffer plan leaves room for each. Whether a
launch suits a call's shapes and bindings is asked later. If not, the next shorter one is tried.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from mila_py.compute.op.residual_add import backward_adding, can_fuse_residual_add, forward_adding
from mila_py.nn.steps import Launch, Step, Tensors, Value
from mila_py.ops.attention import CudaAttentionOp
from mila_py.ops.fused_decoding import can_decode_fused, decode_fused
from mila_py.ops.glu import CudaGluOp
from mila_py.ops.linear import CudaLinearOp
from mila_py.ops.lora_linear.cuda import CudaLoraLinearOp
from mila_py.ops.qk_norm import CudaQkNormOp
from mila_py.ops.residual import CpuResidualOp, CudaResidualOp
from mila_py.ops.rms_norm import CudaRmsNormOp
from mila_py.ops.rope import CudaRopeOp


def _add_in_forward(tensors: Tensors, add: Step, adder: Step) -> Launch:
    op, (a, b), scale = adder.op, add.inputs, add.op.config.scaling_factor
    (x,), (y,) = adder.inputs, adder.results
    return lambda t: forward_adding(op, t[x], t[y], (t[a], t[b], scale))


def _add_in_backward(tensors: Tensors, adder_backward: Step, add: Step) -> Launch | None:
    if add.op.config.scaling_factor != 1:
        return None
    op, (x, dy), (dx,) = adder_backward.op, adder_backward.given, add.results
    addend = add.inputs[add.inputs[0] in adder_backward.results]
    return lambda t: backward_adding(op, t[x], t[dy], t[dx], t[addend])


def _product(tensors: Tensors, linear: Step, **around: Step) -> Launch | None:
    add, glu, addend_norm = map(around.get, ("add", "glu", "addend_norm"))
    norms = {r: s.op.as_fused(s.inputs[0].shape) for r, s in around.items() if "norm" in r}
    if None in norms.values() or (add and addend_norm and add.inputs[0] in addend_norm.results):
        return None
    op, x, y = linear.op, around.get("norm", linear).inputs[0], linear.results[0]

    def options(t: Tensors) -> dict[str, Any]:
        found = dict(norms)
        if add:
            b = addend_norm.inputs[0] if addend_norm else add.inputs[1]
            found["terms"] = t[add.inputs[0]], t[b], add.op.config.scaling_factor
        if glu:
            config = glu.op.config
            found["glu"] = config.function, config.negative_slope, t[glu.results[0]]
        return found

    if not op.can_fuse(tensors[x], tensors[y], **options(tensors)):
        return None
    return lambda t: op.forward_fused(t[x], t[y], **options(t))


def _attention(tensors: Tensors, **steps: Step) -> Launch | None:
    norm, rope = (steps[role].op if role in steps else None for role in ("qk_norm", "rope"))
    first, *_, last = steps.values()
    op, x, y = last.op, first.inputs[0], last.results[0]
    if not can_decode_fused(norm, rope, op, x.shape):
        return None
    return lambda t: decode_fused(norm, rope, op, t[x], t[y])


#: Each pattern names steps that feed each other in turn, by their `_ROLES`. Longer ones come first.
FUSIONS: Sequence[tuple[list[str], Callable[..., Launch | None]]] = [
    (["addend_norm", "add", "norm", "linear", "glu"], _product),
    (["addend_norm", "add", "norm", "linear"], _product),
    (["add", "norm", "linear", "glu"], _product),
    (["add", "norm", "linear"], _product),
    (["norm", "linear", "glu"], _product),
    (["norm", "linear"], _product),
    (["linear", "glu"], _product),
    (["qk_norm", "rope", "attention"], _attention),
    (["qk_norm", "attention"], _attention),
    (["rope", "attention"], _attention),
    (["add", "adder"], _add_in_forward),
    (["adder_backward", "add"], _add_in_backward),
]
# In inference, by exact class: a subclass may do more than the fused kernels do.
_ROLES: dict[type, set[str]] = {
    CudaRmsNormOp: {"norm", "addend_norm"},
    CudaLinearOp: {"linear"},
    CudaLoraLinearOp: {"linear"},
    CudaGluOp: {"glu"},
    CudaQkNormOp: {"qk_norm"},
    CudaRopeOp: {"rope"},
    CudaAttentionOp: {"attention"},
}


def _roles_of(step: Step) -> set[str]:
    op = step.op
    if step.output_grad:
        return {"adder_backward"} if can_fuse_residual_add(op) else set()
    if type(op) in (CpuResidualOp, CudaResidualOp):
        return {"add"}
    roles = set() if step.node.trains else _ROLES.get(type(op), set())
    return roles | {"adder"} if can_fuse_residual_add(op) else roles


class Match(NamedTuple):
    steps: dict[str, Step]  # By role.
    replace: Callable[..., Launch | None]

    @property
    def touched(self) -> list[Value]:
        """What the launch reads or writes. No two of these may share a buffer."""
        *earlier, last = self.steps.items()
        # A sum is stored, and a product before a GLU is scratch.
        passed = [step.results[0] for role, step in earlier if role not in ("add", "linear")]
        values = (x for _, step in (*earlier, last) for x in (*step.given, *step.results))
        return [x for x in values if x not in passed]

    def launch(self, tensors: Tensors) -> Launch | None:
        """None if the steps must run apart in this call."""
        steps, values = self.steps.values(), self.touched
        if any(s.op.has_replaced_calls or s.node.advancing for s in steps):
            return None
        # The caller's tensor may be an earlier result, and the plan may be of other neighbours.
        written = [x for step in steps for x in step.results if x in values]
        pairs = ((x, y) for x in values for y in written if x.source != y.source)
        if any(tensors[x].overlaps(tensors[y]) for x, y in pairs):
            return None
        return self.replace(tensors, **self.steps)


def fuse(steps: Sequence[Step], result: Value | None) -> dict[Step, list[Match]]:
    """The patterns that begin at each step."""
    readers = Counter(x.source for step in steps for x in step.given)
    readers.update([result.source] if result else [])

    def feeds(role: str, step: Step, following: Step) -> bool:
        (value,) = step.results
        is_stored = role == "add" or step.writes == following.writes
        return value in following.inputs and (is_stored or readers[value.source] == 1)

    roles, found = list(map(_roles_of, steps)), dict[Step, list[Match]]()
    for first, step in enumerate(steps):
        for pattern, replace in FUSIONS if roles[first] else ():
            end = first + len(pattern)
            if end <= len(steps) and all(map(set.__contains__, roles[first:end], pattern)):
                run = dict(zip(pattern, steps[first:end], strict=True))
                if all(feeds(*one, other) for one, (_, other) in pairwise(run.items())):
                    found.setdefault(step, []).append(Match(run, replace))
    return found
