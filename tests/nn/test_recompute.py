"""`recompute="blocks"` gives the same bits from less memory."""

import numpy as np
import pytest

import mila_py as mila
from mila_py import models, nn, ops
from mila_py.optim import SGD
from tests.nn.networks import add, linear, norm, tanh


def llama(ctx, layers, width=16, dtype="fp32", **config):
    sizes = {"embedding_dim": width, "feed_forward_dim": 3 * width, "num_layers": layers}
    config = models.LlamaConfig(vocab_size=32, num_heads=2, max_seq_len=64, **sizes, **config)
    model = models.from_config(ctx, config, dtype)
    model.set_training_mode(mila.TrainingMode.NORMAL)
    return model


def with_adapters(ctx):
    model = llama(ctx, 2, attention_dropout=0.3)
    model.add_lora(2, dropout=0.3)
    return model, ctx.tensor([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]])


def with_dropout(ctx):
    def block():
        dropout = ops.DropoutOp(ctx, ops.DropoutConfig(0.4))
        inner = nn.Skip(nn.Sequential(linear(ctx), dropout, tanh(ctx)), scale=0.5)
        return nn.Skip(nn.Sequential(norm(ctx), inner, linear(ctx), norm(ctx)))

    return nn.Sequential(block(), block()), ctx.tensor(np.random.default_rng(0).normal(size=(5, 8)))


@pytest.mark.parametrize("make", [with_adapters, with_dropout])
def test_the_same_gradients_and_draws(ctx, make):
    model, x = make(ctx)
    model.build(x.shape)
    optimizer = SGD(model.parameters(), learning_rate=0.01)
    tensors = [*model.persistent_state().values(), *(p.value for p in model.parameters().values())]
    start, results = [tensor.numpy() for tensor in tensors], []

    def step():
        optimizer.zero_gradients()
        y = model.forward(x)
        model.backward(x, y)
        optimizer.step()

    for recompute in (True, "blocks"):
        model.build(x.shape, recompute=recompute)
        for tensor, values in zip(tensors, start, strict=True):
            tensor.copy_from(values)
        step()
        ctx.capture(step).replay()
        grads = [p.grad for p in model.parameters().values() if p.trainable]
        results.append([tensor.numpy() for tensor in (*tensors, *grads)])
    assert all(grad.numpy().any() for grad in grads)
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("kind", ["op", "listed", "component"])
def test_a_dropout_inside_a_user_s_op_draws_the_same_again(cpu, kind):
    class Noisy(mila.compute.UnaryOperation):
        def __init__(self, ctx):
            super().__init__(ctx, None)
            dropout = ops.DropoutOp(ctx, ops.DropoutConfig(0.5, seed=1))
            self.inner = nn.Layer(dropout) if kind == "component" else dropout

        def persistent_state(self):
            return self.inner.persistent_state() if kind == "listed" else {}

        def reference(self, inputs, parameters):
            return inputs[0]

        def _build(self, build):
            self.inner.build(build.shape)

    class CpuNoisy(Noisy, mila.compute.CpuOperation):
        def _forward(self, x, y, state):
            if kind == "component":
                y.copy_from(self.inner.forward(x))
            else:
                self.inner.forward(x, y)

        def _backward(self, x, dy, dx, state):
            if kind == "component":
                dx.copy_from(self.inner.backward(x, dy))
            else:
                self.inner.backward(x, dy, dx)

    x, results = cpu.ones((5, 8)), []
    for recompute in (False, "blocks"):
        model = nn.Skip(nn.Sequential(linear(cpu), CpuNoisy(cpu), linear(cpu)))
        model.build(x.shape, recompute=recompute)
        results.append([model.backward(x, model.forward(x)).numpy() for _ in range(2)])
    np.testing.assert_equal(*results)


def test_a_deep_llama_keeps_a_third(ctx):
    """In BF16, so that on CUDA flash attention's cached output counts."""
    model = llama(ctx, 24, 128, "bf16")

    def activations(recompute):
        sizes = []
        for rows in (2, 4):
            model.build((rows, 64), recompute=recompute)
            sizes.append(model.memory_size)
        return sizes[1] - sizes[0]

    assert activations("blocks") < activations(True) / 3


def test_a_step_does_less_than_a_third_more_work(cpu, monkeypatch):
    model, ids, flops = llama(cpu, 3), cpu.ones((2, 32), "int32"), {}

    def count(kind, method):
        original = getattr(kind, method)

        def counted(op, x, *others):
            flops[recompute] += getattr(op.cost(x.shape), f"{method}_flops")
            original(op, x, *others)

        monkeypatch.setattr(kind, method, counted)

    for kind in (ops.LinearOp, ops.AttentionOp):
        count(kind, "forward")
        count(kind, "backward")
    for recompute in (True, "blocks"):
        flops[recompute] = 0
        model.build(ids.shape, recompute=recompute)
        model.backward(ids, model.forward(ids))
    assert flops[True] < flops["blocks"] < 4 / 3 * flops[True]


def test_a_written_input_of_a_block_is_refused(cpu):
    model, x = with_dropout(cpu)
    model.build(x.shape, recompute="blocks")
    y = model.forward(x)
    x.fill(0)
    with pytest.raises(RuntimeError, match="overwritten since the forward"):
        model.backward(x, y)


def test_a_part_that_was_built_again_alone_is_refused_before_any_gradient_changes(cpu):
    middle, x = nn.Layer(ops.LayerNormOp(cpu, ops.LayerNormConfig(8))), cpu.ones((5, 8))
    model = nn.Skip(nn.Sequential(linear(cpu), middle, linear(cpu)))
    model.build(x.shape, recompute="blocks")
    middle.build(x.shape)
    with pytest.raises(RuntimeError, match="another arrangement; call build"):
        model.backward(x, model.forward(x))
    assert not any(parameter.grad.numpy().any() for parameter in model.parameters().values())


def test_the_first_block_may_be_built_again_alone(cpu):
    """The other blocks' attention still shares the cache that its attention had."""
    model, ids, results = llama(cpu, 3), cpu.tensor([[3, 1, 4, 1, 5]]), []
    model.build(ids.shape, recompute="blocks")
    for _ in range(2):
        model.zero_gradients()
        model.backward(ids, model.forward(ids))
        results.append([parameter.grad.numpy() for parameter in model.parameters().values()])
        model["blocks.0"].build((*ids.shape, 16))
    np.testing.assert_equal(*results)


def test_ops_that_would_need_their_shared_cache_at_once_are_refused(cpu):
    class Parallel(nn.Component):
        def __init__(self):
            self.a, self.b = (ops.AttentionOp(cpu, ops.AttentionConfig(1, 4)) for _ in range(2))
            self.out, self.add = linear(cpu, 4, 12), add(cpu)

        def forward(self, x):
            self.a.forward(x)
            self.hidden = self.b.forward(x)
            return self.out.forward(self.hidden)

        def backward(self, x, output_grad):
            grad = self.out.backward(self.hidden, output_grad)  # Which repeats b.
            return self.add.forward(self.a.backward(x, grad), self.b.backward(x, grad))

    model, x = Parallel(), cpu.ones((1, 5, 12))
    model.build(x.shape)
    parts = nn.Sequential(model.a, linear(cpu, 4, 12)), nn.Sequential(model.b, model.out)
    nn.Sequential(*map(nn.Skip, parts)).build(x.shape, recompute="blocks")
    model.forward(x)
    with pytest.raises(RuntimeError, match="another arrangement; call build"):
        model.backward(x, x)


def test_a_user_s_op_that_caches_nothing_may_be_built_again_alone(cpu):
    class Square(mila.compute.ArrayOperation):
        def array_forward(self, xp, x):
            return x * x

        def array_backward(self, xp, x, output_grad):
            return 2 * x * output_grad

    middle, x = nn.Layer(Square(cpu)), cpu.ones((5, 8))
    model = nn.Skip(nn.Sequential(linear(cpu), middle, linear(cpu)))
    model.build(x.shape, recompute="blocks")
    expected = model.backward(x, model.forward(x)).numpy()
    middle.build(x.shape)
    np.testing.assert_equal(model.backward(x, model.forward(x)).numpy(), expected)
