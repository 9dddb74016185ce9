import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mila_py.ops.position_embedding import PositionEmbeddingConfig, PositionEmbeddingOp
from mila_py.testing import check_op
from mila_py.testing.trial import Trial
from tests.ops.driving import assert_matches_torch, run, wide

TABLE = np.arange(1.0, 7)[:, None] * np.ones(4)


def make(ctx, size=6, width=4, dtype="fp32", positions=None, lengths=None):
    op = PositionEmbeddingOp(ctx, PositionEmbeddingConfig(size, width), dtype)
    op.set_positions(positions and ctx.tensor(positions))
    op.set_lengths(lengths and ctx.tensor(lengths))
    return op


@settings(max_examples=15)
@given(
    rows=st.lists(st.tuples(st.integers(0, 19), st.integers(0, 9)), min_size=1, max_size=5),
    tokens=st.integers(1, 8),
    width=st.integers(1, 40),
    offset=st.integers(0, 1),
)
def test_any_shape_positions_and_lengths(ctx, rows, tokens, width, offset):
    positions, lengths = [p for p, _ in rows], [min(n, 20 - p) for p, n in rows]
    op = make(ctx, 20, width, positions=positions, lengths=lengths)
    check_op(op, (len(rows), tokens, width), offset=offset)


def test_matches_torch(ctx, dtype):
    positions = [0, 11, 3]
    at = torch.tensor(positions)[:, None] + torch.arange(5)
    op = make(ctx, 16, 24, dtype, positions)
    assert_matches_torch(op, (3, 5, 24), lambda x, weight: x + weight[at])


def test_padding_passes_through_even_past_the_table(ctx):
    op, x = make(ctx, positions=[4, 0, -5], lengths=[2, 3, 0]), np.full((3, 8, 4), 10.0)
    result = run(op, x, output_grad=x, weight=TABLE)
    added = [[5, 6] + [0] * 6, [1, 2, 3] + [0] * 5, [0] * 8]
    assert (result.output - x)[..., 0].tolist() == added
    assert result.gradients["weight"][:, 0].tolist() == [10, 10, 10, 0, 10, 10]
    assert (result.input_grads[0] == x).all()


@pytest.mark.parametrize("start", [-1, 5, 2**31 - 1, -(2**31)])
def test_a_position_out_of_range_is_reported_and_not_followed(ctx, start):
    trial = Trial(make(ctx, positions=[0, start]), (2, 2, 4))
    for call in (trial.forward, trial.backward):
        with pytest.raises(IndexError, match=r"a position is outside \[0, 6\)"):
            call()
            ctx.synchronize()
    assert (wide(trial.input_grads["input"]) == trial.host(trial.output_grad)).all()


def test_decoding_in_place_follows_the_positions_in_a_replay(ctx):
    op, x, positions = make(ctx), ctx.zeros((2, 1, 4)), ctx.zeros(3, "int32")
    op.set_parameters(ctx.tensor(TABLE))
    op.set_positions(positions)
    op.build((3, 2, 4))
    graph = ctx.capture(lambda: op.forward(x, x))
    for step in ([0, 5, 99], [1, 3, 99]):
        positions.copy_from(step)
        graph.replay()
    assert wide(x)[:, 0, 0].tolist() == [1 + 2, 6 + 4]


@pytest.mark.parametrize("frozen", [False, True])
def test_input_grad_may_be_output_grad(ctx, frozen):
    op, grad, gradient = make(ctx), ctx.ones((3, 2, 4)), ctx.zeros((6, 4))
    op.set_parameters(ctx.tensor(TABLE))
    op.set_gradients(gradient)
    op.build(grad.shape)
    if frozen:
        op.freeze()
    op.backward(ctx.zeros_like(grad), grad, grad)
    assert (wide(grad) == 1).all()
    assert wide(gradient)[:, 0].tolist() == ([0] * 6 if frozen else [3, 3, 0, 0, 0, 0])


def test_a_frozen_table_still_passes_the_gradient_on(ctx):
    trial = Trial(make(ctx), (2, 3, 4))
    trial.op.freeze()
    trial.backward()
    assert (wide(trial.input_grads["input"]) == trial.host(trial.output_grad)).all()


def test_a_16_bit_gradient_is_rounded_once(ctx):
    # Rows alternate between two positions of one slot. In BF16, 256 + 1 is 256.
    op, gradient = make(ctx, 2, 8, "bf16", [0, 1] * 5), ctx.zeros((2, 8), "bf16")
    dy = ctx.tensor(np.array([256] * 2 + [1] * 8)[:, None, None] * np.ones(8), "bf16")
    op.set_parameters(ctx.zeros((2, 8), "bf16"))
    op.set_gradients(gradient)
    op.build(dy.shape)
    op.backward(dy, dy, None)
    assert (wide(gradient) == 260).all()


def test_bad_configs_and_calls_are_refused(cpu):
    with pytest.raises(ValueError, match="max_seq_len must be at least 1"):
        PositionEmbeddingConfig(0, 4)
    for op, shape, message in (
        (make(cpu), (2, 3, 5), "must end in the embedding_dim, 4"),
        (make(cpu), (3, 4), r"must be \[batch, tokens, features\]"),
        (make(cpu), (1, 7, 4), "at most max_seq_len = 6 tokens"),
        (make(cpu, positions=[0]), (2, 3, 4), "positions must have a value for each of 2 rows"),
    ):
        with pytest.raises(ValueError, match=message):
            run(op, np.zeros(shape), weight=TABLE)
