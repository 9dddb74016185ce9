import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mila_py.ops.activation.reference import FUNCTIONS
from mila_py.ops.glu import GluConfig, GluOp
from mila_py.testing import check_op
from tests.ops.driving import assert_matches_torch, run
from tests.ops.test_activation import TORCH


@settings(max_examples=15)
@given(
    rows=st.lists(st.integers(1, 6), max_size=2),
    width=st.integers(1, 80) | st.just(1030),
    offset=st.integers(0, 4),
)
def test_any_shape_and_alignment(ctx, rows, width, offset):
    check_op(GluOp(ctx, GluConfig()), (*rows, 2 * width), offset=offset)


@pytest.mark.parametrize(
    ("function", "storage"),
    [*((function, "fp32") for function in FUNCTIONS), ("silu", "fp16"), ("gelu_tanh", "bf16")],
)
def test_matches_torch(ctx, function, storage):
    op = GluOp(ctx, GluConfig(function, negative_slope=0.25), storage)
    assert_matches_torch(op, (3, 5, 74), lambda x: TORCH[function](x[..., :37]) * x[..., 37:])


def test_the_product_is_rounded_once(ctx):
    # dy · up is 90000, which FP16 cannot hold; the gradient, with silu's slope at −10, it can.
    result = run(GluOp(ctx, GluConfig(), "fp16"), [[-10.0, 300]], output_grad=[[300.0]])
    np.testing.assert_allclose(result.input_grads[0], [[-36.77, -0.1362]], rtol=1e-3)


def test_nan_and_infinity_propagate(ctx):
    gate, up = [np.nan, 1, np.inf, -np.inf, 1], [1, np.nan, 2, 2, -np.inf]
    output = run(GluOp(ctx, GluConfig()), gate + up).output
    np.testing.assert_array_equal(output, [np.nan, np.nan, np.inf, 0, -np.inf])


def test_bad_configs_and_shapes_are_refused(cpu):
    with pytest.raises(ValueError, match=r"GluConfig: function must be one of .* got 'swiglu'"):
        GluConfig("swiglu")
    with pytest.raises(ValueError, match=r"last axis of even size.*got shape \(4, 7\)"):
        GluOp(cpu, GluConfig()).build((4, 7))
