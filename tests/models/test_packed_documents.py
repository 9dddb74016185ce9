"""`set_documents` gives every family the logits and gradients of separate rows."""

import numpy as np
import pytest

import mila_py as mila
from mila_py import models
from tests.models.test_stream import tiny

WINDOWED = {"num_layers": 2, "window": 3, "windowed_layers": (0,)}
FAMILIES = {
    models.Gpt2Config: {},
    models.LlamaConfig: {"num_kv_heads": 1},
    models.MistralConfig: WINDOWED,
    models.Qwen2Config: WINDOWED,
    models.Qwen3Config: WINDOWED,
    models.Gemma3Config: WINDOWED,
}
RNG = np.random.default_rng(0)
IDS, DY = RNG.integers(1, 40, (2, 8)), RNG.normal(size=(2, 8, 40))


def training(ctx, kind, **fields):
    model = tiny(ctx, kind, **FAMILIES[kind] | fields)
    model.set_training_mode(mila.TrainingMode.NORMAL)
    return model


def gradients(model):
    return np.concatenate([p.grad.numpy().ravel() for p in model.parameters().values()])


def assert_packed_is_apart(ctx, cpu, kind, recompute):
    """The step is captured with other documents than it is replayed with."""
    packed, apart = training(ctx, kind), training(cpu, kind)
    ids, dy, documents = ctx.tensor(IDS), ctx.tensor(DY), ctx.zeros(IDS.shape, "int32")
    packed.set_documents(documents)
    packed.build(IDS.shape, recompute=recompute)
    outputs = []
    step = ctx.capture(lambda: (outputs.append(packed.forward(ids)), packed.backward(ids, dy)))
    documents.copy_from([[0, 0, 0, 0, 0, 1, 0, 0], [0, 0, 7, 7, 7, 7, 7, 7]])
    step.replay()

    apart.build((1, 8))
    logits = np.empty(DY.shape)
    for row, start, stop in [(0, 0, 5), (0, 5, 6), (0, 6, 8), (1, 0, 2), (1, 2, 8)]:
        at = np.s_[row : row + 1, start:stop]
        logits[at] = apart.forward(x := cpu.tensor(IDS[at])).numpy()
        apart.backward(x, cpu.tensor(DY[at]))
    pairs = (outputs[0].numpy(), logits), (gradients(packed), gradients(apart))
    for found, expected in pairs:
        np.testing.assert_allclose(found, expected, atol=2e-5 * np.abs(expected).max())


@pytest.mark.parametrize("recompute", [True, "blocks"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_every_family(cpu, kind, recompute):
    assert_packed_is_apart(cpu, cpu, kind, recompute)


@pytest.mark.parametrize("kind", [models.Gpt2Config, models.Gemma3Config])
def test_on_a_gpu(cuda, cpu, kind):
    """These two have every sequence op of the others."""
    assert_packed_is_apart(cuda, cpu, kind, "blocks")


def test_with_dropout_a_document_owes_nothing_to_its_neighbour(cpu):
    """Separate rows would draw other masks, so the same ones are drawn beside another neighbour."""
    model, results = training(cpu, models.MistralConfig, attention_dropout=0.5), []
    model.set_documents(cpu.tensor([[0, 0, 0, 1, 1, 1, 1, 1]] * 2))
    model.build(IDS.shape, recompute="blocks")
    draws = {tensor: tensor.numpy() for tensor in model.persistent_state().values()}
    is_second = np.arange(8) > 2
    for ids in (IDS, np.where(is_second, IDS, IDS[::-1])):
        for tensor, values in draws.items():
            tensor.copy_from(values)
        model.zero_gradients()
        logits = model.forward(x := cpu.tensor(ids)).numpy()
        model.backward(x, cpu.tensor(DY * is_second[:, None]))
        results.append([logits[:, is_second], gradients(model)])
    np.testing.assert_equal(*results)
    assert (model.forward(x).numpy() != logits).any()
