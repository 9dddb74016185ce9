"""Tiny random models of both families against transformers, on both devices."""

import numpy as np
import pytest

import mila_py as mila
from mila_py import models
from mila_py.optim import AdamW
from tests.models import oracle

IDS = np.random.default_rng(0).integers(0, 40, (2, 9)).tolist()
IDS[0][2] = 3  # Llama's padding id, whose row of the embedding must get no gradient.
# Logits, gradients, losses. BF16 rounds each of some twenty results in a row to 8 bits.
TOLERANCES = {"fp32": (1e-4, 1e-3, 1e-3), "bf16": (2**-5, 2**-3, 2**-5)}


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_logits_gradients_and_ten_steps(ctx, theirs, tmp_path, dtype):
    ours = models.from_pretrained(ctx, tmp_path, dtype, dropout=0.0)
    logits, gradients, losses = TOLERANCES[dtype]
    oracle.assert_same_logits(ours, theirs, IDS, logits)
    oracle.assert_same_gradients(ours, theirs, IDS, gradients)
    oracle.assert_same_training(ours, theirs, IDS, 3e-3, losses)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_greedy_tokens(ctx, theirs, tmp_path, dtype):
    import torch

    prompts = [IDS[0], IDS[1][:1], IDS[1][:4]]
    found = models.from_pretrained(ctx, tmp_path, dtype).generate(prompts, 32, stop_ids=())
    for prompt, new in zip(prompts, found, strict=True):
        if dtype == "fp32":
            assert new == oracle.greedy(theirs, prompt, 32)
        # In BF16 a near tie may go either way, but each token must be as good as the best.
        with torch.no_grad():
            logits = theirs(torch.tensor([prompt + new])).logits[0, len(prompt) - 1 : -1].numpy()
        shortfall = logits.max(axis=1) - logits[np.arange(32), new]
        assert shortfall.max() <= 2 * TOLERANCES[dtype][0] * np.abs(logits).max()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"tie_word_embeddings": False, "n_inner": 24, "layer_norm_epsilon": 0.1}),
        ("gpt2", {"scale_attn_weights": False, "activation_function": "gelu"}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("llama", {"tie_word_embeddings": True, "rms_norm_eps": 0.1, "head_dim": 12}),
        ("llama", {"attention_bias": True, "pad_token_id": -37}),
        ("llama", {"mlp_bias": True, "hidden_act": "gelu_pytorch_tanh"}),
    ],
)
def test_each_setting(cpu, family, settings, tmp_path):
    theirs = oracle.tiny(family, **settings)
    theirs.save_pretrained(tmp_path)
    ours = models.from_pretrained(cpu, tmp_path, dropout=0.0)
    oracle.assert_same_logits(ours, theirs, IDS)
    oracle.assert_same_gradients(ours, theirs, IDS, fused=True)
    ours.save_pretrained(tmp_path / "again")
    oracle.assert_same_logits(ours, oracle.load(tmp_path / "again"), IDS)


def test_padding_changes_no_valid_token(ctx, theirs, tmp_path):
    ours = models.from_pretrained(ctx, tmp_path)
    hidden = ours[:-1]
    hidden.build((2, 9))
    alone = hidden.forward(ctx.tensor([IDS[1][:5]])).numpy()
    hidden.set_lengths(ctx.tensor([9, 5]))
    np.testing.assert_allclose(hidden.forward(ctx.tensor(IDS)).numpy()[1:, :5], alone, atol=1e-5)


def train(ctx, folder, steps, captured, resume=None, save=None):
    model = models.from_pretrained(ctx, folder, dropout=0.1)
    run, loss = oracle.loss_and_backward(model, IDS, fused=True)
    optimizer = AdamW(model.parameters(), max_grad_norm=1.0)
    if resume:
        mila.load(resume, model, optimizer)

    def step():
        optimizer.zero_gradients()
        run()
        optimizer.step()

    call, losses = ctx.capture(step).replay if captured else step, []
    for _ in range(steps):
        call()
        losses.append(loss.item())
    if save:
        mila.save(save, model, optimizer)
    return call, losses, {name: p.value.numpy() for name, p in model.parameters().items()}


def test_a_captured_step_is_one_graph_launch_and_matches_the_calls(sim, theirs, tmp_path):
    _, plain_losses, plain = train(mila.CudaExecutionContext(), tmp_path, 2, captured=False)
    replay, losses, values = train(ctx := mila.CudaExecutionContext(), tmp_path, 2, captured=True)
    assert losses == plain_losses
    np.testing.assert_equal(values, plain)
    with sim.measure() as counts:
        replay()
        ctx.synchronize()
    assert counts.graph_launches == 1
    assert {launch.in_graph for launch in counts.launches} == {True}


def test_training_with_dropout_resumes_bit_for_bit(theirs, tmp_path):
    path, context = tmp_path / "run.safetensors", mila.CpuExecutionContext
    _, losses, values = train(context(), tmp_path, 4, True)
    train(context(), tmp_path, 2, True, save=path)
    _, later_losses, resumed = train(context(seed=9), tmp_path, 2, True, resume=path)
    assert later_losses == losses[2:]
    np.testing.assert_equal(resumed, values)


def test_published_dropout_acts_in_training_only(cpu, tmp_path):
    for rate in ("attn_pdrop", "embd_pdrop", "resid_pdrop"):
        rates = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, rate: 0.5}
        oracle.tiny("gpt2", **rates).save_pretrained(tmp_path)
        model, ids = models.from_pretrained(cpu, tmp_path), cpu.tensor(IDS)
        model.build(ids.shape)
        assert model.is_eval_mode
        plain = model.forward(ids).numpy()
        np.testing.assert_array_equal(model.forward(ids).numpy(), plain)
        model.set_training_mode(mila.TrainingMode.NORMAL)
        assert np.abs(model.forward(ids).numpy() - plain).max() > 0.1


def test_the_loss_follows_a_head_that_is_frozen_later(cpu, tmp_path):
    oracle.tiny("llama").save_pretrained(tmp_path)
    model = models.from_pretrained(cpu, tmp_path)
    run, _ = oracle.loss_and_backward(model, IDS, fused=True)
    head = model.parameters()["head.weight"]
    head.trainable = False
    run()
    assert not head.grad.numpy().any()
    head.trainable = True
    run()
    assert head.grad.numpy().any()
