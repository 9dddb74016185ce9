"""Seeded random trees, with sharing, slicing, freezing and users' components, against autograd."""

import random

import numpy as np
import pytest

from mila_py import RuntimeMode, nn, ops
from tests.nn.networks import WIDTH, Multiply, add, assert_matches_autograd, linear, norm, tanh


class Graph(nn.Component):
    """Each node takes earlier values at random, and the last takes those that none has taken."""

    def __init__(self, ctx, rng, new_part):
        self.nodes, self.parts, uses = [], [], [0]
        while len(self.nodes) < 2 or uses.count(0) > 1 or rng.random() < 0.4:
            unused = [n for n, count in enumerate(uses) if not count]
            if len(self.nodes) > 3 and len(unused) > 1:
                part, inputs = add(ctx, 0.5), unused[:2]
            elif self.nodes and rng.random() < 0.4:
                part, inputs = rng.choice([add, Multiply])(ctx), rng.choices(range(len(uses)), k=2)
            else:
                part, inputs = new_part(), [rng.randrange(len(uses))]
            for n in inputs:
                uses[n] += 1
            self.parts.append(part)
            self.nodes.append(inputs)
            uses.append(0)
        self.joins = {f"j{n}": add(ctx) for n in range(sum(max(count - 1, 0) for count in uses))}

    def in_torch(self, x, call):
        self.values = [x]
        for n, inputs in enumerate(self.nodes):
            self.values.append(call(self.parts[n], *(self.values[i] for i in inputs)))
        return self.values.pop()

    def forward(self, x):
        y = self.in_torch(x.reshape(1, -1, WIDTH), lambda part, *inputs: part.forward(*inputs))
        return y.reshape(x.shape)

    def backward(self, x, output_grad):
        grads, joins = {len(self.nodes): output_grad.reshape(1, -1, WIDTH)}, 0
        for n, inputs in reversed(list(enumerate(self.nodes))):
            given = self.parts[n].backward(*(self.values[i] for i in inputs), grads[n + 1])
            for i, grad in zip(inputs, given if len(inputs) == 2 else [given], strict=True):
                if i in grads:
                    grad, joins = self.joins[f"j{joins}"].forward(grads[i], grad), joins + 1
                grads[i] = grad
        return grads[0].reshape(x.shape)


def layer_norm(ctx):
    return ops.LayerNormOp(ctx, ops.LayerNormConfig(WIDTH))


def random_tree(ctx, rng, depth, made):
    def inner(less=1):
        return random_tree(ctx, rng, depth - less, made)

    kind = rng.choice(["sequential", "skip", "own"]) if rng.random() < depth / 2.5 else "layer"
    if made and rng.random() < 0.1:
        return rng.choice(made).share()
    if kind == "sequential":
        tree = nn.Sequential(*(inner() for _ in range(rng.randint(1, 4))))
    elif kind == "skip":
        shortcut = inner() if rng.random() < 0.3 else None
        tree = nn.Skip(inner(0.5), shortcut, rng.choice([1.0, 1.0, 0.5]))
    elif kind == "own":
        tree = Graph(ctx, rng, lambda: inner(1.5))
    else:
        tree = nn.Layer(rng.choice([linear, linear, norm, layer_norm, tanh, tanh])(ctx))
    made.append(tree)
    return tree


def random_model(ctx, seed):
    rng, made = random.Random(seed), []
    model = nn.Sequential(*(random_tree(ctx, rng, 3, made) for _ in range(rng.randint(1, 3))))
    model.build((7, WIDTH), recompute=rng.choice([True, True, False, "blocks", "blocks"]))
    for parameter in model.parameters().values():
        parameter.value.data[:] += np.random.default_rng(seed).normal(0, 0.1, parameter.value.shape)
    return model, rng


@pytest.mark.parametrize("seed", range(60))
def test_any_tree_trains_and_infers(cpu, seed):
    model, rng = random_model(cpu, seed)
    assert_matches_autograd(model)
    start = rng.randrange(len(model))
    assert_matches_autograd(model[start : rng.randint(start + 1, len(model))])
    layers = [part for part in model.named_parts().values() if isinstance(part, nn.Layer)]
    for layer in layers[: rng.randint(0, len(layers))] + rng.sample(layers, len(layers) // 4):
        layer.op.freeze()
    assert_matches_autograd(model, rows=7, input_grad=False)
    twin = model.share()
    twin.build((7, WIDTH), runtime_mode=RuntimeMode.INFERENCE)
    assert_matches_autograd(twin)


@pytest.mark.parametrize("seed", range(60, 90))
def test_a_stray_forward_of_any_part_is_refused_or_harmless(cpu, seed):
    model, rng = random_model(cpu, seed)
    x, dy = (cpu.tensor(values) for values in np.random.default_rng(0).normal(size=(2, 5, WIDTH)))

    def gradients():
        model.zero_gradients()
        dx = model.backward(x, dy).numpy()
        return [dx, *(parameter.grad.numpy() for parameter in model.parameters().values())]

    model.forward(x)
    right = gradients()
    parts = [part for part in model.named_parts().values() if not isinstance(part, nn.BinaryLayer)]
    for part in rng.sample(parts, min(len(parts), 3)):
        # The stray forward finds the same tensor with other values, so no address tells them apart.
        x.data[:] *= 2
        model.forward(x)
        x.data[:] /= 2
        try:
            part.forward(x)
        except ValueError:  # Only its own component can give it a shape that fits.
            continue
        try:
            np.testing.assert_equal(gradients(), right)
        except RuntimeError as error:
            assert "forward" in str(error)


@pytest.mark.parametrize("mode", RuntimeMode)
def test_built_parts_in_any_other_arrangement_are_right_or_refused(cpu, mode):
    outcomes = []
    for seed in range(100, 140):
        model, rng = random_model(cpu, seed)
        model.build((7, WIDTH), runtime_mode=mode, recompute=rng.choice([True, "blocks"]))
        # A user's component gives its parts another shape.
        graphs = [name for name, part in model.named_parts().items() if isinstance(part, Graph)]
        names = [name for name in model.named_parts() if not is_within(name, graphs)]
        chosen = rng.sample(names, min(len(names), 5))
        other = nn.Sequential(*(model[name] for name in chosen if not is_within(name, chosen)))
        for component in (other, model):
            try:
                assert_matches_autograd(component)
                outcomes.append(True)
            except RuntimeError as error:
                refused = "backward" if component.is_built else "forward"
                assert f"{refused}: its parts were last built in another arrangement" in str(error)
                outcomes.append(False)
            other.build((7, WIDTH), runtime_mode=mode)
    assert 3 < sum(outcomes) < len(outcomes) - 3


def is_within(name, others):
    return any(name.startswith(f"{other}.") for other in others)
