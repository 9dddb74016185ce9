import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from mila_py.ops.activation import ActivationConfig, ActivationOp
from mila_py.ops.activation.reference import FUNCTIONS, value_and_gradient
from mila_py.testing import check_op
from tests.ops.driving import assert_matches_torch, run, wide

TORCH = {
    "relu": torch.relu,
    "leaky_relu": lambda x: functional.leaky_relu(x, 0.25),
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "mish": functional.mish,
}
every_function = pytest.mark.parametrize("function", FUNCTIONS)


def make(ctx, function, dtype="fp32"):
    return ActivationOp(ctx, ActivationConfig(function, negative_slope=0.25), dtype)


def both_ways(op, x):
    result = run(op, x, output_grad=np.ones(len(x)))
    return result.output, result.input_grads[0]


@given(size=st.integers(1, 300) | st.just(40_003), offset=st.integers(0, 8))
def test_any_size_and_alignment(ctx, dtype, size, offset):
    check_op(make(ctx, "silu", dtype), size, offset=offset)


@every_function
def test_matches_torch(ctx, dtype, function):
    assert_matches_torch(make(ctx, function, dtype), (3, 5, 37), TORCH[function])


@every_function
def test_relative_accuracy_holds_in_the_tails(ctx, function):
    sizes = np.concatenate([np.geomspace(1e-20, 1, 200), np.linspace(0, 130, 1801)])
    x = np.concatenate([sizes, -sizes]).astype(np.float32).astype(np.float64)
    value, slope = both_ways(make(ctx, function), x)
    exact_value, exact_slope = value_and_gradient(function, 0.25, x, 1.0)
    # A GELU's exponent is rounded to FP32, and the exponential magnifies that by its own size.
    exponent = {"gelu": x * x / 2, "gelu_tanh": np.abs(x) ** 3 / 14 + np.abs(x)}.get(function, 0)
    allowed = 6e-7 + 2e-7 * np.minimum(exponent, 100) * (x < 0)
    assert np.all(np.abs(value - exact_value) <= allowed * np.abs(exact_value) + 1e-35)
    crosses_zero = (x > -2.5) & (x < 0)
    size = np.maximum(np.abs(exact_slope), 0.25 * crosses_zero)
    assert np.all(np.abs(slope - exact_slope) <= allowed * size + 1e-35)


@every_function
def test_huge_inputs_give_the_limits(ctx, function):
    x = np.array([200, 2.0**70, 2.0**127, np.inf])
    high, high_slope = (1, 0) if function in ("tanh", "sigmoid") else (x, 1)
    low, low_slope = {"tanh": (-1, 0), "leaky_relu": (-x / 4, 0.25)}.get(function, (0, 0))
    for inputs, limits in ((x, (high, high_slope)), (-x, (low, low_slope))):
        exact = value_and_gradient(function, 0.25, inputs, 1.0)
        for got in (both_ways(make(ctx, function), inputs), np.float32(exact)):
            np.testing.assert_array_equal(got[0], limits[0])
            np.testing.assert_array_equal(got[1], limits[1])


@every_function
def test_zero_and_nan_are_as_in_torch(ctx, dtype, function):
    x = torch.tensor([0.0, np.nan], requires_grad=True)
    y = TORCH[function](x)
    y.sum().backward()
    got = both_ways(make(ctx, function, dtype), [0.0, np.nan])
    assert np.isnan(got[0][1])
    np.testing.assert_allclose(got, [y.detach().numpy(), x.grad.numpy()], rtol=4e-3)


def test_relu_stops_any_gradient_where_it_is_off(ctx):
    result = run(make(ctx, "relu"), [-1.0, -1, 1, 1], output_grad=[np.inf, np.nan] * 2)
    np.testing.assert_array_equal(result.input_grads[0], [0, 0, np.inf, np.nan])


def test_leaky_relu_with_no_slope_is_relu(ctx):
    op = ActivationOp(ctx, ActivationConfig("leaky_relu", negative_slope=0))
    np.testing.assert_array_equal(run(op, [-np.inf, -1, 2, np.nan]).output, [0, 0, 2, np.nan])


def test_input_grad_may_be_output_grad(ctx):
    op, x, grad = make(ctx, "leaky_relu"), ctx.tensor([-1.0, 1] * 20), ctx.ones(40)
    op.build(40)
    op.backward(x, grad, grad)
    assert wide(grad).tolist() == [0.25, 1] * 20


def test_output_may_not_replace_the_input_that_backward_needs(ctx):
    op, x = make(ctx, "gelu"), ctx.ones(4)
    op.build(4)
    with pytest.raises(ValueError, match="must not overlap input"):
        op.forward(x, x)


def test_bad_configs_are_refused():
    with pytest.raises(ValueError, match=r"function must be one of relu, .* got 'swish'"):
        ActivationConfig("swish")
    with pytest.raises(ValueError, match="negative_slope must be finite"):
        ActivationConfig("leaky_relu", negative_slope=np.nan)
