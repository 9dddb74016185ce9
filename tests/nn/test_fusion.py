"""In inference on CUDA, a linear layer's launch of a few rows does the RMSNorm before it."""

import numpy as np
import pytest

from mila_py import RuntimeMode, nn, ops
from mila_py.nn.describing import describe
from mila_py.testing.tolerance import assert_close

INFERENCE = {"runtime_mode": RuntimeMode.INFERENCE}


def pair(ctx, width, outputs=19, dtype="fp32", quantization=None, weight_type=None, **options):
    config = {"has_bias": False, "epsilon": 0.5, "unit_offset": 1.0} | options
    config = ops.RmsNormConfig(config.pop("normalized_shape", width), **config)
    weight = np.random.default_rng(1).normal(size=config.normalized_shape)
    norm = nn.Layer(
        ops.RmsNormOp(ctx, config, dtype), weight=ctx.tensor(weight, weight_type or dtype)
    )
    config = ops.LinearConfig(width, outputs, quantization=quantization)
    return norm, nn.Layer(ops.LinearOp(ctx, config, dtype))


def skip(ctx, dtype="fp32"):
    return nn.Skip(ops.ActivationOp(ctx, ops.ActivationConfig("relu"), dtype), scale=0.5)


def noise(ctx, rows, width, dtype="fp32"):
    """Rows of unlike sizes, to which `skip` adds without rounding."""
    values = np.random.default_rng(0).integers(-16, 17, (rows, width))
    return ctx.tensor(values * 2.0 ** (np.arange(rows)[:, None] - 4), dtype)


def wide(tensor):
    return tensor.numpy().astype(np.float64)


def added(x):
    return x + 0.5 * np.maximum(x, 0)


def reference(x, *layers):
    for layer in layers:
        values = {name: p.value for name, p in layer.parameters().items()}
        arrays = {n: wide(v) if v.dtype.is_floating else v.numpy() for n, v in values.items()}
        x = layer.op.reference([x], arrays)
    return x


def kernels(sim, call):
    with sim.measure() as measured:
        call()
    return [run.kernel.partition("<")[0] for run in measured.launches]


@pytest.mark.parametrize(
    ("dtype", "quantization", "rows", "width", "outputs"),
    [
        ("bf16", None, 1, 4096 + 1048, 19),  # More than a tile, as the next two are.
        ("fp32", None, 3, 2048 + 260, 19),
        ("fp16", "int4", 6, 2048 + 8, 19),  # Two blocks' rows, and a part of a group.
        (
            "fp32",
            "int8",
            1,
            36,
            515,
        ),  # The simulator's GPU gives this many outputs the larger block.
    ],
)
def test_the_add_the_norm_and_the_product_are_one_launch(
    cuda, sim, dtype, quantization, rows, width, outputs
):
    layers, x = pair(cuda, width, outputs, dtype, quantization), noise(cuda, rows, width, dtype)
    model = nn.Sequential(skip(cuda, dtype), *layers)
    model.build(x.shape, **INFERENCE)
    product = "linear_few_rows" if dtype == "fp32" else "linear_streamed"
    assert kernels(sim, lambda: model.forward(x)) == ["activation_forward", product]
    assert_close(model.forward(x).numpy(), reference(added(wide(x)), *layers))
    stored = describe(model[0], x.shape).output.source.buffer.view(x.shape)
    np.testing.assert_array_equal(wide(stored), added(wide(x)))
    assert_close(model[1:].forward(x).numpy(), reference(wide(x), *layers))
    assert_close(model[1:2].forward(x).numpy(), reference(wide(x), layers[0]))


@pytest.mark.parametrize(
    ("rows", "width", "options"),
    [
        (5, 8, {}),
        (2, 6, {"quantization": "int8"}),
        (2, 8, {"has_bias": True}),
        (2, 8, {"normalized_shape": (2, 8)}),
        (2, 8, {"dtype": "bf16", "weight_type": "fp32"}),
    ],
)
def test_what_that_launch_cannot_do_is_done_apart(cuda, rows, width, options):
    layers, dtype = pair(cuda, width, **options), options.get("dtype", "fp32")
    model, x = nn.Sequential(*layers), noise(cuda, rows, width, dtype)
    model.build(x.shape, **INFERENCE)
    assert_close(model.forward(x).numpy(), reference(wide(x), *layers), rounded_to=x.dtype)


def test_an_unaligned_input_is_done_apart(cuda):
    model, x = nn.Sequential(*pair(cuda, 8)), noise(cuda, 1, 9).reshape(9)[1:].reshape(1, 8)
    model.build(x.shape, **INFERENCE)
    assert_close(model.forward(x).numpy(), reference(wide(x), *model))


def test_a_product_may_take_the_buffer_of_the_norms_input(cuda):
    layers, x = (*pair(cuda, 32, 32), *pair(cuda, 32, 32)), noise(cuda, 2, 32)
    model = nn.Sequential(skip(cuda), *layers)
    model.build(x.shape, **INFERENCE)
    assert_close(model.forward(x).numpy(), reference(added(wide(x)), *layers))


def test_a_launch_whose_output_is_its_input_is_done_apart(cuda, sim):
    (_, first), (norm, last), x = pair(cuda, 32, 32), pair(cuda, 32, 32), noise(cuda, 2, 32)
    relus = [ops.ActivationOp(cuda, ops.ActivationConfig("relu")) for _ in range(3)]
    # Only two buffers take turns, so both linear layers write to the same.
    nn.Sequential(first, norm, *relus[:2], last, relus[2]).build(x.shape, **INFERENCE)
    whole, rest = nn.Sequential(first, norm, last), nn.Sequential(norm, last)
    assert len(kernels(sim, lambda: rest.forward(x))) == 1
    for call in (lambda: whole.forward(x), lambda: rest.forward(first.forward(x))):
        assert len(kernels(sim, call)) == 3
        assert_close(call().numpy(), reference(wide(x), *whole))


def test_a_linear_layer_that_does_more_still_gets_the_norms_output(cuda):
    class Watched(type(ops.LinearOp(cuda, ops.LinearConfig(1, 1)))):
        def _forward(self, input, output, state):
            seen.append(input)
            super()._forward(input, output, state)

    (norm, linear), x, seen = pair(cuda, 8), noise(cuda, 1, 8), []
    forward = linear.op.forward
    linear.op.forward = lambda input, output: (seen.append(input), forward(input, output))
    for following in (linear, Watched(cuda, linear.op.config)):
        model = nn.Sequential(norm, following)
        model.build(x.shape, **INFERENCE)
        model.forward(x)
        assert_close(seen.pop().numpy(), reference(wide(x), norm))


@pytest.mark.parametrize("position", [0, 1])
def test_a_graph_notices_that_either_layer_was_built_again(cuda, position):
    model, x = nn.Sequential(*pair(cuda, 8)), noise(cuda, 1, 8)
    model.build(x.shape, **INFERENCE)
    graph = cuda.capture(lambda: model.forward(x))
    model[position].build(x.shape, **INFERENCE)
    with pytest.raises(RuntimeError, match="rebuilt or rebound"):
        graph.replay()


def test_a_norm_whose_buffer_holds_a_term_does_not_do_the_add(cuda, sim):
    (norm, _), add, x = pair(cuda, 8), skip(cuda), noise(cuda, 2, 8)
    model, expected = nn.Sequential(add, norm), reference(added(wide(x)), norm)
    model.build(x.shape, **INFERENCE)
    assert len(kernels(sim, lambda: model.forward(x))) == 2
    assert len(kernels(sim, lambda: model.forward(model.forward(x)))) == 2 + 3

    relus = [ops.ActivationOp(cuda, ops.ActivationConfig("relu")) for _ in range(3)]
    # Only two buffers take turns, so the norm writes to that of the add's second term.
    nn.Sequential(add, *relus[:2], norm, relus[2]).build(x.shape, **INFERENCE)
    assert len(kernels(sim, lambda: model.forward(x))) == 3
    assert_close(model.forward(x).numpy(), expected)
