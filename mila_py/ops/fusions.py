"""Neighbouring calls that one launch can do. Only this file knows which ops go together.

A fusion is a pattern and a function. That gives the launch, or None if none suits the calls.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from mila_py.compute import Operation
from mila_py.compute.op.residual_add import backward_adding, can_fuse_residual_add, forward_adding
from mila_py.ops.attention import CudaAttentionOp
from mila_py.ops.fused_decoding import can_decode_fused, decode_fused
from mila_py.ops.glu import CudaGluOp
from mila_py.ops.linear import CudaLinearOp
from mila_py.ops.lora_linear.cuda import CudaLoraLinearOp
from mila_py.ops.qk_norm import CudaQkNormOp
from mila_py.ops.residual import CpuResidualOp, CudaResidualOp
from mila_py.ops.rms_norm import CudaRmsNormOp
from mila_py.ops.rope import CudaRopeOp
from mila_py.tensor import Shape

Tensors: TypeAlias = Mapping[Any, Any]  # The tensor that each of the calls' values stands for.
Launch: TypeAlias = Callable[[Tensors], None]


class Call(Protocol):
    """Of an op's forward or backward. It is `given` its inputs, and then any output gradient."""

    op: Any
    shape: Shape
    inputs: Sequence[Any]
    given: Sequence[Any]
    results: Sequence[Any]


def _add_in_forward(tensors: Tensors, add: Call, adder: Call) -> Launch:
    op, (a, b), scale = adder.op, add.inputs, add.op.config.scaling_factor
    (x,), (y,) = adder.inputs, adder.results
    return lambda t: forward_adding(op, t[x], t[y], (t[a], t[b], scale))


def _add_in_backward(tensors: Tensors, adder_backward: Call, add: Call) -> Launch | None:
    if add.op.config.scaling_factor != 1:
        return None
    op, (x, dy), (dx,) = adder_backward.op, adder_backward.given, add.results
    addend = add.inputs[add.inputs[0] in adder_backward.results]
    return lambda t: backward_adding(op, t[x], t[dy], t[dx], t[addend])


def _product(tensors: Tensors, linear: Call, **around: Call) -> Launch | None:
    add, glu, addend_norm = map(around.get, ("add", "glu", "addend_norm"))
    norms = {r: call.op.as_fused(call.shape) for r, call in around.items() if "norm" in r}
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


def _attention(tensors: Tensors, **calls: Call) -> Launch | None:
    norm, rope = (calls[role].op if role in calls else None for role in ("qk_norm", "rope"))
    first, *_, last = calls.values()
    op, x, y = last.op, first.inputs[0], last.results[0]
    if not can_decode_fused(norm, rope, op, x.shape):
        return None
    return lambda t: decode_fused(norm, rope, op, t[x], t[y])


#: Each pattern names calls that feed each other in turn, by their roles. Longer ones come first.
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
#: A sum is stored, so other calls may read it too. A product before a GLU is scratch.
STORED, SCRATCH = "add", "linear"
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


def roles_of(op: Operation, is_backward: bool, trains: bool) -> set[str]:
    """The places that a call may take in a pattern."""
    if is_backward:
        return {"adder_backward"} if can_fuse_residual_add(op) else set()
    if type(op) in (CpuResidualOp, CudaResidualOp):
        return {"add"}
    roles = set() if trains else _ROLES.get(type(op), set())
    return roles | {"adder"} if can_fuse_residual_add(op) else roles
