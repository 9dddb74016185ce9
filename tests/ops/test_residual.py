import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mila_py.ops import ResidualConfig, ResidualOp
from mila_py.testing import check_op
from tests.ops.driving import assert_matches_torch, wide


@given(size=st.integers(1, 300) | st.just(140_003), offset=st.integers(0, 8))
def test_any_size_and_alignment(ctx, dtype, size, offset):
    check_op(ResidualOp(ctx, ResidualConfig(scaling_factor=0.7), dtype), size, offset=offset)


def test_matches_torch(ctx, dtype):
    op = ResidualOp(ctx, ResidualConfig(scaling_factor=-2.5), dtype)
    assert_matches_torch(op, (3, 5, 7), lambda a, b: torch.add(a, b, alpha=-2.5))


@pytest.mark.parametrize("into", [0, 1])
def test_in_place(ctx, dtype, into):
    inputs = ctx.tensor(np.arange(41), dtype), ctx.ones(41, dtype)
    op = ResidualOp(ctx, ResidualConfig(scaling_factor=2), dtype)
    op.build(41)
    op.forward(*inputs, inputs[into])
    assert wide(inputs[into]).tolist() == list(range(2, 43))


def test_a_grad_may_be_output_grad(ctx):
    op, x = ResidualOp(ctx, ResidualConfig(scaling_factor=2)), ctx.zeros(3)
    grad, b_grad = ctx.tensor([1.0, 2, 3]), ctx.empty(3)
    op.build(3)
    op.backward(x, x, grad, grad, b_grad)
    assert (wide(grad).tolist(), wide(b_grad).tolist()) == ([1, 2, 3], [2, 4, 6])


def test_partial_overlap_is_refused(ctx):
    op, memory = ResidualOp(ctx, ResidualConfig()), ctx.zeros(9)
    op.build(8)
    with pytest.raises(ValueError, match="not partly overlap, a"):
        op.forward(memory[:8], ctx.zeros(8), memory[1:])


def test_built_for_a_vector_it_takes_a_shorter_one(ctx):
    op, x = ResidualOp(ctx, ResidualConfig()), ctx.ones(5)
    op.build(256)
    op.forward(x, x, x)
    assert wide(x).tolist() == [2] * 5
