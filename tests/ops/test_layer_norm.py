import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mila_py.ops import LayerNormConfig, LayerNormOp
from mila_py.testing import check_op
from mila_py.testing.tolerance import assert_close
from tests.ops.driving import assert_matches_torch, run, wide


def plain(ctx, shape, dtype="fp32", epsilon=1e-12):
    return LayerNormOp(ctx, LayerNormConfig(shape, has_bias=False, epsilon=epsilon), dtype)


@settings(max_examples=12)
@given(
    outer=st.integers(1, 20),
    width=st.integers(3, 70) | st.sampled_from([512, 1000]),
    inner=st.sampled_from([1, 1, 2, 33]),
    offset=st.integers(0, 2),
)
def test_any_shape_and_alignment(ctx, outer, width, inner, offset):
    shape = (outer if width * inner < 600 else 1, width, inner)
    check_op(LayerNormOp(ctx, LayerNormConfig(axis=-2, epsilon=1e-2)), shape, offset=offset)


def test_more_rows_than_the_grid_has_blocks(ctx):
    check_op(LayerNormOp(ctx, LayerNormConfig(16)), (1100, 16))


def test_matches_torch(ctx, dtype):
    def layer_norm(x, weight, bias):
        return torch.nn.functional.layer_norm(x, (6, 20), weight, bias, 0.3)

    op = LayerNormOp(ctx, LayerNormConfig((6, 20), epsilon=0.3), dtype)
    assert_matches_torch(op, (3, 5, 6, 20), layer_norm)


def test_matches_torch_along_an_axis_with_no_bias(ctx):
    def layer_norm(x, weight):
        return torch.nn.functional.layer_norm(x.movedim(0, -1), (9,), weight).movedim(-1, 0)

    op = LayerNormOp(ctx, LayerNormConfig(axis=0, has_bias=False))
    assert_matches_torch(op, (9, 5, 7), layer_norm)


@pytest.mark.parametrize("shape", [(4, 777), (2, 8200), (2, 50, 3)])
def test_a_large_mean_costs_no_digits(ctx, shape):
    rng = np.random.default_rng(0)
    x = rng.normal(1e6, 1, shape).astype(np.float32).astype(np.float64)
    dy, weight = rng.normal(size=shape), rng.normal(size=shape[1])
    op = LayerNormOp(ctx, LayerNormConfig(axis=1, has_bias=False))
    result = run(op, x, output_grad=dy, weight=weight)
    expected = op.reference_gradients([x], {"weight": weight}, dy)
    assert_close(result.output, op.reference([x], {"weight": weight}))
    assert_close(result.input_grads[0], expected["input"].reshape(shape))
    assert_close(result.gradients["weight"], expected["weight"])


def test_a_constant_row_gives_the_bias(ctx):
    x, bias = np.full((3, 37), [[0.1], [-12345.678], [0]]), np.arange(37)
    output = run(LayerNormOp(ctx, LayerNormConfig(37)), x, weight=np.ones(37), bias=bias).output
    np.testing.assert_allclose(output, [bias] * 3, atol=1e-6)


def test_width_one(ctx):
    result = run(plain(ctx, 1, epsilon=1e-5), [[-3], [2]], output_grad=[[1], [4]], weight=[5])
    assert not result.output.any() and not result.input_grads[0].any()
    assert not result.gradients["weight"].any()


def test_squares_do_not_overflow_fp16(ctx):
    op = LayerNormOp(ctx, LayerNormConfig(2), "fp16")
    assert run(op, [[-300, 500]], weight=[1, 1], bias=[0, 0]).output.tolist() == [[-1, 1]]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_stays_in_its_row(ctx, bad):
    output = run(plain(ctx, 2), [[1, bad], [1, 3]], weight=[1, 1]).output
    assert np.isnan(output[0]).all()
    np.testing.assert_allclose(output[1], [-1, 1], rtol=1e-6)


def test_bf16_bias_gradient_is_summed_in_fp32(ctx):
    op, ones = LayerNormOp(ctx, LayerNormConfig(8), "bf16"), np.ones((4096, 8))
    result = run(op, ones, output_grad=ones, weight=ones[0], bias=ones[0])
    assert (result.gradients["bias"] == 4096).all()


def test_backward_uses_the_cached_rstd(ctx):
    op, x, weight_grad = plain(ctx, 2), ctx.tensor([[1.0, 5.0], [0.0, 8.0]]), ctx.zeros(2)
    op.set_parameters(ctx.ones(2))
    op.set_gradients(weight_grad)
    op.build((3, 2))
    op.forward(x, ctx.empty_like(x))
    assert_close(op.rstd.numpy(), [1 / 2, 1 / 4])
    op.rstd.fill(1)
    op.backward(x, ctx.ones((2, 2)), None)
    assert wide(weight_grad).tolist() == [-6, 6]


def test_bad_config():
    with pytest.raises(ValueError, match="LayerNormConfig: give either normalized_shape or axis"):
        LayerNormConfig()
    with pytest.raises(ValueError, match="LayerNormConfig: epsilon must be at least 0"):
        LayerNormConfig(4, epsilon=-1)
