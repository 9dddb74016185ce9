"""A subclass of `nn.Component`, written as calls of its parts."""

import dataclasses

import numpy as np
import pytest

import mila_py as mila
from mila_py import RuntimeMode, TrainingMode, nn, ops
from mila_py.optim import AdamW
from tests.nn.networks import (
    WIDTH,
    Gated,
    Multiply,
    add,
    assert_matches_autograd,
    linear,
    norm,
    tanh,
)

SHAPE = (5, WIDTH)


def network(ctx):
    gated = nn.Skip(nn.Sequential(norm(ctx), Gated(ctx)))
    return nn.Sequential(first=Gated(ctx), block=gated, norm=norm(ctx))


def own(forward, backward=None, **parts):
    given = {"forward": forward, "backward": backward}
    methods = {name: method for name, method in given.items() if method}
    component = type("Own", (nn.Component,), methods)()
    for name, part in parts.items():
        setattr(component, name, part)
    return component


def test_it_nests_and_is_shared_on_each_device(ctx):
    model = network(ctx)
    assert model.output_shape((2, 3, WIDTH)) == (2, 3, WIDTH)
    model.build((7, WIDTH))
    assert_matches_autograd(model)
    twin = model.share()
    twin.build(SHAPE, runtime_mode=RuntimeMode.INFERENCE)
    assert twin.parameters() == model.parameters()
    assert_matches_autograd(twin)


def test_it_is_captured_saved_and_printed(cpu, tmp_path):
    x, results = cpu.tensor(np.random.default_rng(0).normal(size=SHAPE)), []
    for captured in (False, True):
        model = network(cpu)
        model.build(SHAPE)
        optimizer = AdamW(model.parameters(), learning_rate=0.01)

        def step(model=model, optimizer=optimizer):
            optimizer.zero_gradients()
            model.backward(x, model.forward(x))
            optimizer.step()

        run = cpu.capture(step).replay if captured else step
        run()
        run()
        results.append(model.forward(x).numpy())
    mila.save(tmp_path / "model", model)
    loaded = network(cpu)
    loaded.build(SHAPE, seed=1)
    assert (loaded.forward(x).numpy() != results[0]).any()
    mila.load(tmp_path / "model", loaded)
    np.testing.assert_equal([results[1], loaded.forward(x).numpy()], [results[0]] * 2)
    assert "first.gate.0.weight" in model.parameters()
    lines = [line.split()[:5] for line in repr(model).splitlines()]
    assert lines[2] == ["first:", "Gated", "(5,", "8)", "144"] and lines[3][0] == "value:"


def test_a_stack_keeps_only_what_backward_reads(cpu):
    def size(blocks, rows, **options):
        model = nn.Sequential(*(nn.Skip(Gated(cpu)) for _ in range(blocks)))
        model.build((rows, WIDTH), **options)
        return model.memory_size

    def tensors_a_block(**options):
        more = [size(blocks, 20, **options) - size(blocks, 10, **options) for blocks in (4, 5)]
        return (more[1] - more[0]) / (10 * WIDTH * 4)

    assert tensors_a_block() == 4  # The two factors, the input of tanh, and the sum.
    assert tensors_a_block(runtime_mode=RuntimeMode.INFERENCE) == 0


def test_an_unwanted_gradient_is_not_computed(cpu):
    model, x = Gated(cpu), cpu.ones(SHAPE)
    model.build(SHAPE)
    model.forward(x)

    def launches(**options):
        return len(cpu.capture(lambda: model.backward(x, x, **options))._recording.launches)

    whole, without_input = launches(), launches(input_grad=False)
    model.gate[0].op.freeze()
    assert whole > without_input > launches(input_grad=False)
    assert_matches_autograd(model, input_grad=False)


def test_token_ids_a_kept_tensor_and_a_loss(cpu):
    class Scored(nn.Component):
        def __init__(self):
            self.embed = ops.TokenEmbeddingOp(cpu, ops.TokenEmbeddingConfig(4, WIDTH))
            self.loss = ops.CrossEntropyOp(cpu, ops.CrossEntropyConfig())
            self.labels = cpu.tensor([1, 2])

        def forward(self, ids):
            self.logits = self.embed.forward(ids).reshape(2, WIDTH)
            return self.loss.forward(self.logits, self.labels)

        def backward(self, ids, output_grad):
            gradient, _ = self.loss.backward(self.logits, self.labels, output_grad)
            return self.embed.backward(ids, gradient.reshape(1, 2, WIDTH))

    model, ids = Scored(), cpu.tensor([[3, 0]])
    model.build(ids.shape)
    table = model.parameters()["embed.weight"]
    chances = np.exp(table.value.numpy()[[3, 0]])
    chances /= chances.sum(1, keepdims=True)
    for labels in ([1, 2], [7, 0]):
        model.labels = cpu.tensor(labels)
        model.zero_gradients()
        assert model.forward(ids).item() == pytest.approx(-np.log(chances[[0, 1], labels]).mean())
        assert model.backward(ids, cpu.ones(())) is None
        expected = (chances - np.eye(WIDTH)[labels]) / 2
        np.testing.assert_allclose(table.grad.numpy()[[3, 0]], expected, atol=1e-6)
    graph = cpu.capture(lambda: model.forward(ids))
    model.labels = cpu.tensor([0, 0])
    with pytest.raises(RuntimeError, match="another tensor since the capture"):
        graph.replay()


def test_a_subclass_of_ones_own_may_call_super_and_parts_may_be_replaced(cpu):
    class Squashed(Gated):
        def __init__(self, ctx):
            super().__init__(ctx)
            self.last = tanh(ctx)

        def forward(self, x):
            self.product = super().forward(x)
            return self.last.forward(self.product)

        def backward(self, x, output_grad):
            return super().backward(x, self.last.backward(self.product, output_grad))

        def in_torch(self, x, call):
            return call(self.last, super().in_torch(x, call))

    model = Squashed(cpu)
    model.build(SHAPE)
    model.last = norm(cpu)
    assert not model.is_built
    model["gate.1"], model["multiply"] = linear(cpu), model.multiply
    model.build(SHAPE)
    assert_matches_autograd(model)


def test_what_cannot_work_is_refused_at_build(cpu):
    def call(self, x):
        return self.a.forward(x)

    stranger, weight = nn.Layer(linear(cpu)), nn.Parameter(cpu.ones(3))
    for methods, parts, error, message in [
        ([lambda s, x: s.a.forward(s.a.forward(x))], {}, ValueError, r"called twice.*share\(\)"),
        ([lambda s, x: stranger.forward(x)], {}, ValueError, "not one of its parts"),
        ([lambda s, x: call(s, x).numpy()], {}, RuntimeError, "hold no values"),
        ([lambda s, x: x + call(s, x)], {}, RuntimeError, "add with a ResidualOp"),
        ([lambda s, x: call(s, x[:1])], {}, RuntimeError, "hold no values"),
        ([lambda s, x: call(s, np.ones(SHAPE))], {}, TypeError, "must be a mila_py.Tensor"),
        ([lambda s, x: call(s, x.reshape(-1, 4))], {}, ValueError, r"a \(LinearOp\)"),
        ([lambda s, x: x], {}, TypeError, "must return what a call in it gave"),
        ([call], {"b": tanh(cpu)}, ValueError, "never calls b"),
        ([call], {"weight": weight}, TypeError, "no op uses weight"),
        ([call], {"_name": []}, ValueError, "uses the name _name"),
        ([lambda s, x: s.b[0].forward(x)], {"b": [tanh(cpu), 1]}, TypeError, "hold only parts"),
        # These would happen once, and not at each step.
        ([lambda s, x: call(s, cpu.ones(SHAPE))], {}, RuntimeError, "do not run at each step"),
        ([lambda s, x: s.b.fill(2) or call(s, x)], {"b": cpu.ones(1)}, RuntimeError, "be written"),
        ([call], {"share": tanh(cpu)}, ValueError, "uses the name share"),
        ([call, lambda s, x, dy: s.a.backward(dy, dy)], {}, ValueError, "what a.forward was given"),
        ([call, lambda s, x, dy: s.a.backward(x, dy.reshape(-1))], {}, ValueError, "output_grad"),
        ([call, lambda s, x, dy: None], {}, TypeError, "backward must return"),
        (
            [lambda s, x: s.b.forward(call(s, x), x.reshape(-1))],
            {"b": add(cpu)},
            ValueError,
            r"input of b must have shape \(5, 8\)",
        ),
    ]:
        with pytest.raises(error, match=message):
            own(*methods, a=linear(cpu), **parts).build(SHAPE)
    with pytest.raises(ValueError, match="needs at least one part"):
        own(call).build(SHAPE)
    with pytest.raises(TypeError, match="uses the name _pass_on"):
        type("Own", (nn.Component,), {"_pass_on": call})
    with pytest.raises(TypeError, match="has two inputs"):
        nn.Sequential(add(cpu))


def test_a_part_that_would_silently_not_learn_is_named(cpu):
    def forward(self, x):
        return self.add.forward(self.a.forward(x), self.b.forward(x))

    def backward(self, x, output_grad):
        return self.a.backward(x, output_grad)

    x = cpu.ones(SHAPE)
    for methods, message in [([forward], "no backward"), ([forward, backward], "never calls b")]:
        model = own(*methods, a=linear(cpu), b=linear(cpu), add=add(cpu))
        model.build(SHAPE)
        model.forward(x)
        with pytest.raises(RuntimeError, match=message):
            model.backward(x, x)
    model.b.op.freeze()
    model.backward(x, x, input_grad=False)


def test_other_calls_than_were_built_are_right_or_refused(cpu):
    def in_torch(self, x, call):
        hidden = call(self.a, x)
        return call(self.add, hidden if self.is_wide else x, call(self.c, call(self.b, hidden)))

    def forward(self, x):
        return in_torch(self, x, lambda part, *inputs: part.forward(*inputs))

    model = own(forward, a=linear(cpu), b=tanh(cpu), c=linear(cpu), add=add(cpu), is_wide=True)
    type(model).in_torch = in_torch
    model.build(SHAPE, runtime_mode=RuntimeMode.INFERENCE)
    model.is_wide = False
    assert_matches_autograd(model)
    model.build(SHAPE, runtime_mode=RuntimeMode.INFERENCE)
    model.is_wide = True  # But c's output has taken the buffer of a's.
    with pytest.raises(RuntimeError, match="another arrangement; call build"):
        model.forward(cpu.ones(SHAPE))


@pytest.mark.parametrize("captured", ["forward", "backward"])
def test_a_tensor_in_a_container_never_goes_stale(cpu, captured):
    def forward(self, x):
        return self.multiply.forward(x, self.masks["rows"][:5])

    def backward(self, x, output_grad):
        return self.multiply.backward(x, self.masks["rows"][:5], output_grad)[0]

    x, masks = cpu.ones(SHAPE), {"rows": cpu.zeros((7, WIDTH))}
    model = own(forward, backward, multiply=Multiply(cpu), masks=masks, log=[cpu.ones(1)])
    model.build(SHAPE)
    assert not model.forward(x).numpy().any()
    calls = {"forward": lambda: model.forward(x), "backward": lambda: model.backward(x, x)}
    graph = cpu.capture(calls[captured])
    model.log.append(x)
    graph.replay()
    masks["rows"] = cpu.ones((7, WIDTH))
    assert model.forward(x).numpy().all()
    with pytest.raises(RuntimeError, match="another tensor since the capture"):
        graph.replay()


def test_a_result_that_a_later_call_would_overwrite_is_refused(cpu):
    def forward(self, x):
        hidden = self.a.forward(x)
        last = self.d.forward(self.c.forward(self.b.forward(hidden)))
        return hidden if self.gives_hidden else last

    model = own(forward, **{name: tanh(cpu) for name in "abcd"}, gives_hidden=False)
    model.build(SHAPE, runtime_mode=RuntimeMode.INFERENCE)
    model.gives_hidden = True
    with pytest.raises(RuntimeError, match="another arrangement; call build"):
        model.forward(cpu.ones(SHAPE))


def test_it_may_call_the_parts_of_a_part_that_it_never_calls(cpu):
    def in_torch(self, x, call):
        return call(self.skip.part, call(self.holder.a, x))

    def forward(self, x):
        return in_torch(self, x, lambda part, x: part.forward(x))

    model = own(forward, holder=own(None, a=linear(cpu)), skip=nn.Skip(linear(cpu)))
    type(model).in_torch = in_torch
    model.build(SHAPE, runtime_mode=RuntimeMode.INFERENCE)
    assert_matches_autograd(model)
    x = cpu.ones(SHAPE)
    cpu.capture(lambda: model.forward(x)).replay()


def test_its_forward_may_ask_whether_it_is_built(cpu):
    def forward(self, x):
        answers.append(self.is_built)
        return self.a.forward(x)

    model, answers = own(forward, a=linear(cpu)), []
    model.build(SHAPE)
    answers.clear()
    model.forward(cpu.ones(SHAPE))
    assert answers == [True]


def test_it_may_be_a_dataclass_and_a_deleted_part_is_not_run(cpu):
    @dataclasses.dataclass
    class Wrapper(nn.Component):
        inner: object

        def forward(self, x):
            return self.inner.forward(x)

        def backward(self, x, output_grad):
            return self.inner.backward(x, output_grad)

        def in_torch(self, x, call):
            return call(self.inner, x)

    model = Wrapper(Wrapper(linear(cpu)))
    model.build(SHAPE)
    assert_matches_autograd(model)
    del model.inner
    with pytest.raises(RuntimeError, match="not built"):
        model.forward(cpu.ones(SHAPE))


@pytest.mark.parametrize(
    "method", ["forward", "backward", "build", "parameters", "persistent_state"]
)
def test_an_override_that_would_not_be_called_is_refused(cpu, method):
    inner = type("Mine", (nn.Sequential,), {method: lambda *_: None})(linear(cpu))
    for enclose in (nn.Sequential, nn.Skip):
        with pytest.raises(TypeError, match=f"Mine.{method} is an override"):
            enclose(inner)
        with pytest.raises(TypeError, match="override"):
            enclose(linear(cpu))["0" if enclose is nn.Sequential else "part"] = inner
    with pytest.raises(AttributeError, match="would not call it"):
        setattr(Gated(cpu), method, lambda *_: None)


def test_a_nested_override_of_a_setter_is_called(cpu):
    class Teacher(Gated):
        def set_training_mode(self, mode):
            super().set_training_mode(TrainingMode.EVAL)

        def set_lengths(self, lengths):
            self.lengths = lengths

    teacher, lengths = Teacher(cpu), cpu.tensor([1])
    model = nn.Sequential(nn.Skip(teacher), linear(cpu))
    model.set_training_mode(TrainingMode.NORMAL)
    model.set_lengths(lengths)
    assert teacher.is_eval_mode and not model[1].is_eval_mode and teacher.lengths is lengths
