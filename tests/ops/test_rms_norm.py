import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mila_py import CpuExecutionContext, DeviceType
from mila_py.ops import RmsNormConfig, RmsNormOp
from mila_py.testing import check_op
from mila_py.testing.tolerance import assert_close
from tests.ops.driving import assert_matches_torch, run, wide


def plain(ctx, shape, dtype="fp32", **fields):
    return RmsNormOp(ctx, RmsNormConfig(shape, has_bias=False, epsilon=1e-12, **fields), dtype)


@given(
    outer=st.integers(1, 40),
    width=st.integers(2, 70) | st.sampled_from([128, 512, 520, 1000, 2056]),
    inner=st.sampled_from([1, 1, 1, 2, 33]),
    offset=st.sampled_from([0, 0, 1, 2, 4]),
)
def test_any_shape_and_alignment(ctx, dtype, outer, width, inner, offset):
    shape = (outer if width * inner < 2000 else 2, width, inner)
    check_op(RmsNormOp(ctx, RmsNormConfig(axis=-2), dtype), shape, offset=offset)


@pytest.mark.parametrize("shape", [(700, 16), (70, 2048), (20, 8192), (20, 8208), (30, 1030, 9)])
def test_more_rows_than_the_grid_has_blocks(ctx, shape):
    check_op(RmsNormOp(ctx, RmsNormConfig(axis=1)), shape)


def test_matches_torch(ctx, dtype):
    op = RmsNormOp(ctx, RmsNormConfig((6, 20), epsilon=0.01, unit_offset=0.5), dtype)
    assert_matches_torch(
        op,
        (3, 5, 6, 20),
        lambda x, weight, bias: torch.nn.functional.rms_norm(x, (6, 20), weight + 0.5, 0.01) + bias,
    )


def test_strided_input_is_copied_whole(ctx):
    strided = np.array([[1.0, 2, 3, 4], [5, 6, 7, 8]])[:, :2]
    output = run(plain(ctx, 2), strided, weight=[1, 1]).output
    np.testing.assert_allclose(output[1], [0.9054, 1.0864], atol=1e-4)


def test_squares_do_not_overflow_fp16(ctx):
    output = run(plain(ctx, 2, "fp16"), [[300, 400]], weight=[1, 1]).output
    np.testing.assert_allclose(output[0], [0.8485, 1.1314], atol=6e-4)


def test_unit_offset_reaches_backward(ctx):
    result = run(plain(ctx, 2, unit_offset=1), [[3, 4]], output_grad=[[1, 0]], weight=[0, 0])
    np.testing.assert_allclose(result.input_grads[0][0], [0.1810, -0.1358], atol=1e-4)


def test_every_trailing_axis_is_reduced(ctx):
    output = run(plain(ctx, (2, 2)), [[1, 2], [3, 4]], weight=np.ones((2, 2))).output
    np.testing.assert_allclose(output[0], [0.3651, 0.7303], atol=1e-4)


def test_width_one(ctx):
    result = run(plain(ctx, 1), [[-3], [2]], output_grad=[[1], [4]], weight=[5])
    np.testing.assert_allclose(result.output, [[-5], [5]], rtol=1e-6)
    np.testing.assert_allclose(result.input_grads[0], 0, atol=1e-5)
    np.testing.assert_allclose(result.gradients["weight"], [3], rtol=1e-6)


def test_bf16_bias_gradient_is_summed_in_fp32(ctx):
    op, x = RmsNormOp(ctx, RmsNormConfig(8), "bf16"), ctx.ones((4096, 8), "bf16")
    weight_grad, bias_grad = ctx.zeros(8, "bf16"), ctx.zeros(8, "bf16")
    op.set_parameters(ctx.ones(8, "bf16"), ctx.zeros(8, "bf16"))
    op.set_gradients(weight_grad, bias_grad)
    op.build(x.shape)
    op.forward(x, ctx.empty_like(x))
    op.backward(x, x, None)
    assert (wide(bias_grad) == 4096).all()


def test_nan_stays_in_its_row(ctx, dtype):
    output = run(plain(ctx, 3, dtype), [[1, np.nan, 2], [1, 1, 1]], weight=[1, 1, 1]).output
    assert np.isnan(output[0]).all() and (output[1] == 1).all()


def test_backward_uses_the_cached_rstd(ctx):
    op, x = plain(ctx, 2), ctx.tensor([[3.0, 4.0], [6.0, 8.0]])
    weight_grad = ctx.zeros(2)
    op.set_parameters(ctx.ones(2))
    op.set_gradients(weight_grad)
    op.build((5, 2))
    op.forward(x, ctx.empty_like(x))
    assert_close(op.rstd.numpy(), [12.5**-0.5, 50**-0.5])
    op.rstd.fill(1)
    op.backward(x, ctx.ones((2, 2)), None)
    assert wide(weight_grad).tolist() == [9, 12]


def test_weight_and_bias_share_a_dtype(ctx):
    op = RmsNormOp(ctx, RmsNormConfig(4), "bf16")
    with pytest.raises(TypeError, match="bias must be fp32, got bf16"):
        op.set_parameters(ctx.ones(4), ctx.zeros(4, "bf16"))


def test_an_axis_takes_its_width_from_build(ctx):
    op = RmsNormOp(ctx, RmsNormConfig(axis=0, has_bias=False))
    op.set_parameters(ctx.ones(4), None)
    with pytest.raises(ValueError, match=r"weight must have shape \(5,\), got \(4,\)"):
        op.build((5, 3))
    assert not op.is_built


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({}, ValueError, "got neither"),
        ({"normalized_shape": 4, "axis": 1}, ValueError, "got both"),
        ({"normalized_shape": 0}, ValueError, "at least 1"),
        ({"normalized_shape": ()}, ValueError, "must have an axis"),
        ({"normalized_shape": 4.0}, TypeError, "normalized_shape must be an int"),
        ({"axis": True}, TypeError, "axis must be an int"),
        ({"axis": 0, "epsilon": -1}, ValueError, "epsilon must be at least 0"),
        ({"axis": 0, "unit_offset": np.nan}, ValueError, "unit_offset must be finite"),
        ({"axis": 0, "has_bias": "no"}, TypeError, "has_bias must be True or False"),
    ],
)
def test_bad_config(fields, error, message):
    with pytest.raises(error, match=f"RmsNormConfig: .*{message}"):
        RmsNormConfig(**fields)


@pytest.mark.huge
def test_offsets_beyond_32_bits(ctx):
    if "Simulated" in ctx.device_name and ctx.device.type is DeviceType.CUDA:
        pytest.skip("too large to simulate")
    rows, last = 1_048_577, np.linspace(-1, 3, 4096)
    op, x = plain(ctx, 4096, "bf16"), ctx.ones((rows, 4096), "bf16")
    x[-1:].copy_from(last[None])
    y = ctx.empty_like(x)
    op.set_parameters(ctx.ones(4096))
    op.build(x.shape)
    op.forward(x, y)
    last = wide(x[-1:])
    assert_close(y[-1:].numpy(), last / np.sqrt(np.mean(last**2)))
    assert (wide(y[:1]) == 1).all()


def test_gradients_over_millions_of_rows_do_not_drift():
    op = RmsNormOp(CpuExecutionContext(threads=1), RmsNormConfig(2))
    x = np.ones((1 << 21, 2), np.float32)
    result = run(op, x, output_grad=x / 10, weight=[1, 1], bias=[0, 0])
    np.testing.assert_allclose(result.gradients["bias"], (1 << 21) / 10, rtol=5e-5)
