import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mila_py.ops import CosineLossConfig, CosineLossOp
from mila_py.testing import check_op
from tests.ops.driving import assert_matches_torch, run

REDUCTIONS = ["mean", "sum", "none"]


def cosine(ctx, dtype="fp32", weights=None, **fields):
    op = CosineLossOp(ctx, CosineLossConfig(**fields), dtype)
    if weights is not None:
        op.set_row_weights(ctx.tensor(weights, "fp32"))
    return op


@given(
    shape=st.lists(st.integers(2, 20) | st.just(72), min_size=1, max_size=3).map(tuple),
    axis=st.integers(0, 5),
    reduction=st.sampled_from(REDUCTIONS),
    offset=st.sampled_from([0, 0, 1, 4]),
)
def test_any_shape_axis_and_alignment(ctx, dtype, shape, axis, reduction, offset):
    shape = (2, *shape[1:]) if np.prod(shape) > 8000 else shape
    axis = axis % (2 * len(shape)) - len(shape)
    check_op(cosine(ctx, dtype, axis=axis, reduction=reduction), shape, offset=offset)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_matches_torch(ctx, dtype, reduction):
    def formula(a, b):
        losses = 1 - torch.nn.functional.cosine_similarity(a, b, dim=1, eps=1e-3)
        return losses if reduction == "none" else getattr(losses, reduction)()

    op = cosine(ctx, dtype, axis=1, epsilon=1e-3, reduction=reduction)
    assert_matches_torch(op, (4, 50, 3), formula)


def test_correlated_rows_at_full_size(ctx):
    a, noise = np.random.default_rng(0).normal(size=(2, 128, 4096))
    losses = [run(cosine(ctx), a, b).output for b in (a, -a, a + noise)]
    np.testing.assert_allclose(losses[:2], [0, 2], atol=1e-6)
    np.testing.assert_allclose(losses[2], 1 - 0.5**0.5, atol=2e-3)


def test_stays_within_its_range(ctx):
    a = np.random.default_rng(1).normal(size=(300, 7))
    assert run(cosine(ctx, reduction="none"), a, a * 3).output.min() == 0
    assert run(cosine(ctx, reduction="none"), a, a * -3).output.max() == 2


def test_each_norm_is_clamped_on_its_own(ctx):
    assert run(cosine(ctx), [[1e-5, 0]], [[1e-5, 0]]).output == pytest.approx(0, abs=1e-6)


def test_zero_row(ctx, dtype):
    assert run(cosine(ctx, dtype), [[0, 0]], [[3, 4]]).output == 1


def test_zero_row_gradient(ctx):
    da, db = run(cosine(ctx), [[0, 0]], [[3, 4]], output_grad=1.0).input_grads
    np.testing.assert_allclose(da, [[-6e7, -8e7]], rtol=1e-6)
    assert not db.any()


def test_rows_of_weight_zero_are_dropped_whatever_they_hold(ctx, dtype):
    a, b = [[0, 0], [np.nan, 1], [1, 0]], [[3, 4], [1, np.inf], [0, 2]]
    result = run(cosine(ctx, dtype, weights=[0, 0, 3]), a, b, output_grad=1.0)
    assert result.output == 1
    assert result.input_grads[0].tolist() == [[0, 0], [0, 0], [0, -1]]
    assert result.input_grads[1].tolist() == [[0, 0], [0, 0], [-0.5, 0]]


def test_a_mean_over_no_weight_is_zero(ctx):
    result = run(cosine(ctx, weights=[0, 0]), np.eye(2), np.ones((2, 2)), output_grad=1.0)
    assert result.output == 0 and not result.input_grads[0].any()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_passes_the_clamps(ctx, dtype, bad):
    result = run(cosine(ctx, dtype), [[bad, 1], [1, 1]], [[1, 1], [1, 2]], output_grad=1.0)
    assert np.isnan(result.output) and np.isnan(result.input_grads[0][0]).all()
    assert np.isfinite(result.input_grads[0][1]).all()


def test_output_grad_may_be_a_number_and_weights_are_those_of_the_forward(ctx):
    weights = ctx.tensor([1.0, 3.0, 100.0])
    op, loss = cosine(ctx), ctx.empty(())
    a, b, grad = ctx.tensor(np.eye(2)), ctx.tensor(1 - np.eye(2)), ctx.empty((2, 2))
    op.set_row_weights(weights)
    op.build((3, 2))
    op.forward(a, b, loss)
    weights.fill(0)
    for factor in (4, 8.0, np.float32(12)):
        op.backward(a, b, factor, grad)
        np.testing.assert_allclose(grad.numpy(), np.array([[0, -1], [-3, 0]]) * factor / 4)


@pytest.mark.parametrize("weights", [(5,), (3, 2), (2, 4)])
def test_row_weights_must_cover_the_rows(ctx, weights):
    with pytest.raises(ValueError, match=r"row_weights must have shape \(2, 3\)"):
        run(cosine(ctx, weights=np.ones(weights)), np.ones((2, 3, 4)), np.ones((2, 3, 4)))


def test_bad_config_and_axis(ctx):
    with pytest.raises(ValueError, match="reduction must be one of mean, sum, none, got 'avg'"):
        CosineLossConfig(reduction="avg")
    with pytest.raises(ValueError, match=r"must have an axis 2, got shape \(3, 4\)"):
        cosine(ctx, axis=2).build((3, 4))
