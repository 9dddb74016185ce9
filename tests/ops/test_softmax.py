import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mila_py import BuildContext, CpuExecutionContext
from mila_py.ops import SoftmaxConfig, SoftmaxOp
from mila_py.testing import check_op
from tests.ops.driving import assert_matches_torch, run


@settings(max_examples=12)
@given(shape=st.lists(st.integers(1, 37), min_size=1, max_size=3), data=st.data())
def test_any_shape_axis_and_alignment(ctx, shape, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    check_op(SoftmaxOp(ctx, SoftmaxConfig(axis=axis)), shape, offset=data.draw(st.integers(0, 2)))


def test_matches_torch(ctx, dtype):
    op = SoftmaxOp(ctx, SoftmaxConfig(axis=-2), dtype)
    assert_matches_torch(op, (3, 20, 6), lambda x: torch.softmax(x, -2))


@pytest.mark.parametrize("level", [-3e38, -1e6, 1e6, 3e38])
def test_only_differences_matter(ctx, level):
    x = np.float32(level) + np.float32([[0, -1, 2]])
    powers = np.exp((x - x.max()).astype(np.float64))
    y = powers / powers.sum()
    result = run(SoftmaxOp(ctx, SoftmaxConfig()), x, output_grad=[[1, 0, 0]])
    np.testing.assert_allclose(result.output, y, rtol=1e-6)
    np.testing.assert_allclose(result.input_grads[0], y * ([1, 0, 0] - y[0, 0]), rtol=1e-5)


def test_small_probabilities_keep_their_digits(ctx):
    x = np.linspace(-80, 0, 321)[None]
    output = run(SoftmaxOp(ctx, SoftmaxConfig()), x).output
    np.testing.assert_allclose(output, np.exp(x) / np.exp(x).sum(), rtol=1e-5)


@pytest.mark.parametrize("axis", [0, 1])
def test_infinities_and_nan_stay_in_their_rows(ctx, axis):
    x = np.full((5, 70), -np.inf)
    x[0, [40, 69]], x[2, 3], x[3, :2], x[4, 5] = 7, np.inf, (np.nan, 1), np.nan
    x = np.moveaxis(x, 1, axis)
    result = run(SoftmaxOp(ctx, SoftmaxConfig(axis=axis)), x, output_grad=np.ones_like(x))
    y, dx = (np.moveaxis(array, axis, 1) for array in (result.output, *result.input_grads))
    assert y[0].tolist() == [0.5 * (n in (40, 69)) for n in range(70)] and not dx[0].any()
    assert np.isnan(y[1:]).all() and np.isnan(dx[1:]).all()


def test_a_very_long_row_sums_to_one(cpu):
    x = np.full((1, 1 << 20), -1.3, np.float32)
    x[0, 0] = 0
    assert run(SoftmaxOp(cpu, SoftmaxConfig()), x).output.sum() == pytest.approx(1, abs=1e-5)


def test_rows_may_be_strided_in_a_call_and_not_in_the_build():
    op = SoftmaxOp(CpuExecutionContext(threads=2), SoftmaxConfig(axis=1))
    x = np.random.default_rng(0).normal(size=(2, 500, 40))
    output = run(op, x, build=BuildContext((80, 500), schedule={"chunks": 2})).output
    np.testing.assert_allclose(output, torch.tensor(x).softmax(1), rtol=1e-5)


def test_bad_axis(cpu):
    with pytest.raises(TypeError, match="SoftmaxConfig: axis must be an int"):
        SoftmaxConfig(axis=1.0)
    with pytest.raises(ValueError, match=r"must have an axis 2, got shape \(3, 4\)"):
        SoftmaxOp(cpu, SoftmaxConfig(axis=2)).build((3, 4))
