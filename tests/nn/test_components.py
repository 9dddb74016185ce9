"""Layers and their compositions, against PyTorch's autograd."""

import numpy as np
import pytest

import mila_py as mila
from mila_py import RuntimeMode, TrainingMode, nn, ops
from mila_py.optim import AdamW
from mila_py.testing.tolerance import assert_within
from tests.nn.networks import WIDTH, assert_matches_autograd, block, linear, network, norm, tanh

NORMS = {ops.RmsNormOp: ops.RmsNormConfig, ops.LayerNormOp: ops.LayerNormConfig}


def test_a_repeated_output_outlasts_the_repeats_of_a_nested_part(cpu):
    model = nn.Skip(nn.Sequential(norm(cpu), nn.Sequential(linear(cpu), tanh(cpu), linear(cpu))))
    model.build((7, WIDTH))
    assert_matches_autograd(model)


def test_an_op_whose_input_is_not_kept_is_not_repeated(cpu):
    class CheapRope(type(ops.RopeOp(cpu, ops.RopeConfig(1, 2)))):
        cheap_to_repeat = True

    x, gradients = cpu.tensor(np.random.default_rng(0).normal(size=(1, 4, 6))), []
    for kind in (ops.RopeOp, CheapRope):
        first, second, third = (linear(cpu, 6, 6) for _ in range(3))
        rope = kind(cpu, ops.RopeConfig(1, 2))
        model = nn.Skip(nn.Sequential(first, rope, second, tanh(cpu), third))
        model.build(x.shape)
        model.backward(x, model.forward(x))
        gradients.append([parameter.grad.numpy() for parameter in model.parameters().values()])
    np.testing.assert_equal(*gradients)


@pytest.mark.parametrize("mode", RuntimeMode)
def test_built_parts_in_another_arrangement_must_be_built_again(cpu, mode):
    model, x = nn.Sequential(*(block(cpu) for _ in range(3))), cpu.ones((5, WIDTH))
    model.build(x.shape, runtime_mode=mode)
    model[1].build(x.shape, runtime_mode=mode)
    assert_matches_autograd(model)
    model.build(x.shape, runtime_mode=mode)
    assert not nn.Skip(model[0]).is_built
    other = nn.Sequential(model[0].part, model[1])
    assert not other.is_built
    with pytest.raises(RuntimeError, match="last built in another arrangement"):
        other.forward(x)
    other.build(x.shape, runtime_mode=mode)
    assert_matches_autograd(other)


def test_a_head_trains_on_a_base_that_was_built_for_inference(cpu):
    base, head = nn.Sequential(*(linear(cpu) for _ in range(4))), nn.Layer(linear(cpu))
    base.build((5, WIDTH), runtime_mode=RuntimeMode.INFERENCE)
    head.build((5, WIDTH))
    for parameter in base.parameters().values():
        parameter.trainable = False
    assert_matches_autograd(nn.Sequential(base, head), input_grad=False)


def test_a_residual_network_on_each_device(ctx):
    model = network(ctx)
    model.build((7, WIDTH))
    assert_matches_autograd(model)


@pytest.mark.parametrize(
    "shape", [(5, 264), (3, 33), (2, 8200), (1, 8195), (2, 40, 5), (1, 1030, 9)], ids=str
)
@pytest.mark.parametrize("family", NORMS, ids=lambda family: family.__name__)
def test_the_fused_add_and_norm_match_the_two_apart(ctx, dtype, shape, family):
    """In every layout of rows."""
    config = NORMS[family](axis=1)
    plain = type("Plain", (type(family(ctx, config)),), {"fuses_residual_add": False})
    rng, results = np.random.default_rng(0), []
    x, dy = (ctx.tensor(rng.normal(size=shape), dtype) for _ in range(2))
    for kind in (family, plain):
        first, second = (kind(ctx, config, dtype) for _ in range(2))
        model = nn.Sequential(nn.Skip(first, scale=0.5), second)
        model.build(shape)
        results.append([model.forward(x).numpy(), model.backward(x, dy).numpy()])
    (fused_y, fused_dx), (y, dx) = np.array(results, np.float64)
    np.testing.assert_array_equal(fused_y, y)
    # The fused gradient is rounded once, and the other twice.
    step = {"fp32": 2**-22, "fp16": 2**-10, "bf16": 2**-7}[dtype.value]
    assert_within(fused_dx, dx, step)


@pytest.mark.parametrize("family", NORMS)
def test_the_adds_beside_a_norm_cost_no_launch(sim, cuda, family):
    first, second, third = (family(cuda, NORMS[family](WIDTH)) for _ in range(3))
    model = nn.Sequential(nn.Skip(first), nn.Skip(second), third)
    model.build((4, WIDTH))
    x = cuda.ones((4, WIDTH))
    assert "3 launches" in repr(cuda.capture(lambda: model.forward(x)))
    assert "6 launches" in repr(cuda.capture(lambda: model.backward(x, x)))


@pytest.mark.parametrize("hook", ["forward", "_forward", "backward", "_backward"])
def test_a_subclass_with_other_arithmetic_is_not_fused(cpu, hook):
    base, calls = type(norm(cpu)), []

    def counted(self, *arguments):
        calls.append(hook)
        getattr(base, hook)(self, *arguments)

    first, second = (type("Own", (base,), {hook: counted})(cpu, norm(cpu).config) for _ in "12")
    model = nn.Sequential(nn.Skip(first), second)
    model.build((5, WIDTH))
    x = cpu.ones((5, WIDTH))
    model.backward(x, model.forward(x))
    assert len(calls) == 2
    assert_matches_autograd(model)


def test_layers_share_their_gradient_scratch(cpu):
    def adapted(ctx):
        model = block(ctx)
        for name, inputs, outputs in [("part.1", 8, 16), ("part.3", 16, 8)]:
            adapter = nn.Sequential(linear(ctx, inputs, 2), linear(ctx, 2, outputs))
            model[name] = nn.Skip(adapter, model[name], 0.5)
        return model

    def bytes_of_100_rows(blocks, block=block, **options):
        sizes = []
        for rows in (100, 200):
            model = nn.Sequential(*(block(cpu) for _ in range(blocks)))
            model.build((rows, WIDTH), **options)
            sizes.append(model.memory_size)
        return sizes[1] - sizes[0]

    def growth(**options):
        return (bytes_of_100_rows(9, **options) - bytes_of_100_rows(5, **options)) / 400

    # A block keeps its sum, the input of its activation and its norm's statistic, and no more.
    assert growth() == 4 * (8 + 16 + 1)
    assert growth(block=adapted) == growth() + 4 * (2 + 2)
    assert growth(recompute=False) == growth() + 4 * (8 + 16)
    assert growth(runtime_mode=RuntimeMode.INFERENCE) == 0
    model = nn.Sequential(adapted(cpu), adapted(cpu))
    model.build((5, WIDTH))
    assert_matches_autograd(model)


def test_building_again_keeps_values_and_addresses(ctx):
    model = network(ctx)
    with pytest.raises(RuntimeError, match=r"first\.weight has no value yet"):
        model.parameters()
    model.build((2, WIDTH), seed=1)
    before = {name: (p, p.value.numpy()) for name, p in model.parameters().items()}
    model.build((9, WIDTH), seed=2)
    for name, parameter in model.parameters().items():
        assert parameter is before[name][0] and (parameter.value.numpy() == before[name][1]).all()
    assert_matches_autograd(model, rows=9)


def test_seeds_repeat_and_layers_differ(cpu):
    def weights(seed):
        model = nn.Sequential(linear(cpu), linear(cpu))
        model.build((1, WIDTH), seed=seed)
        return [model.parameters()[f"{n}.weight"].value.numpy().tolist() for n in (0, 1)]

    assert weights(3) == weights(3) != weights(4) and weights(3)[0] != weights(3)[1]


def test_given_tied_and_initialised_parameters(cpu):
    bound = linear(cpu)
    bound.set_parameters(weight := cpu.ones((8, 8)), cpu.zeros(8))
    first = nn.Layer(linear(cpu), bias=lambda rng, shape: np.full(shape, 0.25))
    model = nn.Sequential(first, nn.Layer(linear(cpu), weight=first), bound, first.share())
    model.build((5, WIDTH))
    parameters = model.parameters()
    assert list(parameters) == ["0.weight", "0.bias", "1.bias", "2.weight", "2.bias"]
    assert parameters["2.weight"].value is weight
    assert (parameters["0.bias"].value.numpy() == 0.25).all()
    assert_matches_autograd(model)


def test_an_array_is_copied_and_a_tensor_is_used(ctx):
    weight, bias = np.eye(WIDTH) * 2, ctx.ones(WIDTH, "bf16")
    layer = nn.Layer(linear(ctx, dtype="bf16"), weight=weight, bias=bias)
    weight[:] = 0
    assert layer.parameters()["bias"].value is bias
    assert (layer.parameters()["weight"].value.numpy() == 2 * np.eye(WIDTH)).all()


def test_parts_are_reached_and_replaced_by_dotted_name(cpu):
    model, x = network(cpu), cpu.ones((5, WIDTH))
    model.build(x.shape)
    name, body = "blocks.1.part.1", model[:-1]
    old, weight = model[name], model.parameters()[f"{name}.weight"]
    assert old is model["blocks"][1].part[1] is model.named_parts()[name]
    assert list(model.named_parts())[:4] == ["first", "blocks", "blocks.0", "blocks.0.part"]
    for key, part, error, message in [
        ("blocks.1.mlp", old, KeyError, "in blocks.1, the parts are part, got 'mlp'"),
        (name, model["first"], ValueError, "are the same op"),
        (name, model["blocks"], ValueError, "cannot be a component that holds it"),
        (name, linear(mila.CpuExecutionContext()), TypeError, "must have the context"),
        (name, None, TypeError, "must be a Component"),
    ]:
        with pytest.raises(error, match=message):
            model[key] = part
        assert model.is_built and model[name] is old
    model[name] = nn.Skip(nn.Sequential(linear(cpu, 8, 2), linear(cpu, 2, 16)), shortcut=old)
    model["blocks.0.part"], model[-1] = tanh(cpu), linear(cpu, 8, 2)
    for stale in (model, body):
        with pytest.raises(RuntimeError, match="build"):
            stale.forward(x)
    model.build(x.shape)
    assert model.parameters()[f"{name}.shortcut.weight"] is weight
    assert_matches_autograd(model)


def test_an_overwritten_result_raises(ctx):
    model, x = network(ctx), ctx.ones((2, WIDTH))
    model.build(x.shape)
    other = nn.Layer(ops.ActivationOp(ctx, ops.ActivationConfig("tanh")))
    other.build((2, 3))
    y = model.forward(x)
    row, dx = y[:1], model.backward(x, y)
    other.forward(y)
    dx.numpy()
    fresh = model.forward(x)
    model.backward(x, fresh)
    for use in (
        y.numpy,
        row.numpy,
        dx.numpy,
        lambda: y.data,
        lambda: y.fill(0),
        lambda: ctx.tensor(y),
        lambda: other.forward(y),
        lambda: other.op.forward(y, ctx.empty_like(fresh)),
        lambda: model.backward(x, y),
    ):
        with pytest.raises(RuntimeError, match="overwritten by a later call"):
            use()


def test_a_captured_step_matches_and_its_result_follows_the_replays(ctx):
    x, finals = ctx.tensor(np.random.default_rng(0).normal(size=(4, WIDTH))), []
    for captured in (False, True):
        model, outputs = network(ctx), []
        model.build(x.shape)
        optimizer = AdamW(model.parameters(), learning_rate=0.01)

        def step(model=model, optimizer=optimizer, outputs=outputs):
            model.zero_gradients()
            outputs.append(model.forward(x))
            model.backward(x, outputs[-1])
            optimizer.step()

        run = ctx.capture(step).replay if captured else step
        run()
        earlier = model.forward(x)
        run()
        with pytest.raises(RuntimeError, match="overwritten"):
            earlier.numpy()
        finals.append(outputs[-1].numpy())
    np.testing.assert_array_equal(*finals)


def test_slices_are_the_same_parts(cpu):
    model, x = network(cpu), cpu.ones((2, WIDTH))
    model.build(x.shape)
    assert model["norm"] is model[-2] is list(model)[2] and len(model[1:]) == 3
    assert list(model[-1:].parameters()) == ["head.weight", "head.bias"]
    dy = cpu.tensor(model.forward(x))
    whole = model.backward(x, dy).numpy()
    for cut in (1, 2, 3):
        hidden = model[:cut].forward(x)
        assert (model[cut:].forward(hidden).numpy() == dy.numpy()).all()
        assert (model[:cut].backward(x, model[cut:].backward(hidden, dy)).numpy() == whole).all()


def test_a_bad_backward_changes_no_gradient(cpu):
    model, x, dy = network(cpu), cpu.ones((2, WIDTH)), cpu.ones((2, 3))
    with pytest.raises(RuntimeError, match="is not built"):
        model.forward(x)
    model.build(x.shape)
    with pytest.raises(RuntimeError, match="there was no forward"):
        model.backward(x, dy)
    model.forward(x)
    with pytest.raises(RuntimeError, match=r"had other inputs.*share\(\)"):
        model.backward(cpu.ones((2, WIDTH)), dy)
    with pytest.raises(ValueError, match=r"output_grad must have shape \(2, 3\)"):
        model.backward(x, x)
    model["first"].set_training_mode(TrainingMode.EVAL)
    with pytest.raises(RuntimeError, match="eval mode"):
        model.backward(x, dy)
    assert not any(parameter.grad.numpy().any() for parameter in model.parameters().values())
    model.build(x.shape, runtime_mode=RuntimeMode.INFERENCE)
    with pytest.raises(RuntimeError, match="built for inference"):
        model.backward(x, model.forward(x))


def test_what_does_not_fit_is_named(cpu, cuda):
    layer, shape = nn.Layer(linear(cpu)), (2, WIDTH)
    layer.build(shape)
    narrow, small = linear(cpu, dtype="bf16"), nn.Parameter(cpu.ones(3))
    for make, error, message in [
        (lambda: layer.forward(np.ones(shape)), TypeError, "x must be a mila_py.Tensor"),
        (lambda: layer.forward(cpu.ones((3, WIDTH))), ValueError, "at most the 2 rows"),
        (lambda: layer.build(shape, seed=-1), ValueError, "seed must be an int from 0"),
        (lambda: layer.build(shape, recompute="no"), TypeError, "recompute must be True or"),
        (lambda: nn.Layer(linear(cpu), bias=3), TypeError, "bias must be an array, a tensor"),
        (lambda: nn.Layer(linear(cpu), bias=np.ones(3)), ValueError, r"must have shape \(8,\)"),
        (lambda: nn.Sequential(), ValueError, "at least one part"),
        (lambda: nn.Sequential(layer, 3), TypeError, "part 1 must be a Component"),
        (lambda: nn.Sequential(layer, layer), ValueError, r"0 and 1 are the same op.*share\(\)"),
        (lambda: nn.Sequential(layer, tanh(cuda)), TypeError, "must have the context"),
        (lambda: nn.Sequential(**{"a.b": layer}), ValueError, "a name must be new"),
        (lambda: nn.Sequential(layer)["head"], KeyError, "the parts are 0"),
        (lambda: nn.Sequential(layer, narrow).build(shape), TypeError, "input of 1 must be bf16"),
        (lambda: nn.Sequential(layer, b=linear(cpu, 3)).build(shape), ValueError, r"b \(LinearOp"),
        (lambda: nn.Skip(linear(cpu, 8, 3)).build(shape), ValueError, r"gives shape \(2, 3\)"),
        (lambda: nn.Skip(layer, scale="1"), TypeError, "scale must be a finite number"),
        (lambda: nn.Layer(linear(cpu), gain=small), ValueError, "the parameters of"),
        (lambda: nn.Layer(linear(cpu), bias=small), ValueError, r"bias must have shape \(8,\)"),
    ]:
        with pytest.raises(error, match=message):
            make()
    assert layer.forward(cpu.ones(shape)).shape == shape


def test_printing_shows_the_tree():
    model = network(mila.CpuExecutionContext(threads=1))
    assert repr(model).splitlines()[1].split() == ["Sequential", "?", "?", "0", "bytes"]
    model.build((4, WIDTH))
    lines = [" ".join(line.split()) for line in repr(model).splitlines()]
    assert lines[1].startswith("Sequential (4, 3) 707 ") and lines[1].endswith(" kB")
    assert lines[4].startswith("0 to 1, each: Skip (4, 8) 296 ")
    assert lines[-1].startswith("head: LinearOp (4, 3) 27 ")
