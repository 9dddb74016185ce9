import numpy as np
import pytest
import torch

import mila_py as mila
from mila_py import models
from mila_py.models.generation import decoder
from mila_py.ops.sampling.between_tokens import Penalty
from tests.models import oracle

PROMPTS = [[5, 9, 2, 30, 7, 7, 11], [4], [8, 21, 6]]


@pytest.fixture
def model(cpu, theirs, tmp_path):
    return models.from_pretrained(cpu, tmp_path)


def test_long_prompts_are_read_in_pieces(model, theirs, monkeypatch):
    monkeypatch.setitem(decoder._PIECE_TOKENS, model.context.device.type, 12)
    expected = [oracle.greedy(theirs, prompt, 6) for prompt in PROMPTS]
    assert model.generate(PROMPTS, 6, stop_ids=[]) == expected


def test_each_row_ends_with_its_first_stop_id(cpu, model, theirs, tmp_path):
    free = model.generate(PROMPTS, 8, stop_ids=[])
    stop = free[0][2]
    expected = [row[: row.index(stop) + 1] if stop in row else row for row in free]
    assert model.generate(PROMPTS, 8, stop_ids=[stop]) == expected
    theirs.generation_config.eos_token_id = [stop]
    theirs.save_pretrained(tmp_path)
    assert models.from_pretrained(cpu, tmp_path).generate(PROMPTS, 8) == expected


def test_sampling_repeats_with_a_seed_and_only_then(model):
    def sample(**options):
        return model.generate(PROMPTS, 12, temperature=2.0, stop_ids=[], **options)

    assert sample(seed=1) == sample(seed=1) != sample(seed=2)
    assert sample() != sample()
    assert sample(top_k=1) == sample(top_p=1e-6) == model.generate(PROMPTS, 12, stop_ids=[])


def test_a_forward_in_flight_is_left_alone(cpu, model):
    ids = cpu.tensor([PROMPTS[0]])
    model.set_training_mode(mila.TrainingMode.NORMAL)
    model.build(ids.shape)
    logits = model.forward(ids)
    before = logits.numpy()
    assert model.generate(PROMPTS, 3) == model.generate(PROMPTS, 3)  # So with no dropout.
    np.testing.assert_array_equal(logits.numpy(), before)
    model.backward(ids, cpu.ones(logits.shape))


def test_nothing_to_do(model):
    assert model.generate([], 4) == []
    assert model.generate(PROMPTS, 0) == [[], [], []]


@pytest.mark.parametrize(
    ("prompts", "count", "options", "error", "text"),
    [
        (None, 1, {}, TypeError, "prompts must be a list"),
        ([1, 2], 1, {}, TypeError, "prompt 0 must be a list of token ids"),
        (["text"], 1, {}, TypeError, "prompt 0 must be a list of token ids"),
        ([[1], []], 1, {}, ValueError, "prompt 1 is empty"),
        ([[1, 40]], 1, {}, IndexError, r"in \[0, 40\), got 40"),
        ([[1]], -1, {}, ValueError, "max_new_tokens"),
        ([[1]], 1, {"stop_ids": 3}, TypeError, "stop_ids"),
        ([[1]], 1, {"temperature": -1}, ValueError, "temperature"),
        ([[1]], 1, {"repetition_penalty": 0}, ValueError, "repetition_penalty"),
        ([[1]], 1, {"repetition_penalty": 10**400}, ValueError, "repetition_penalty"),
        ([[1]], 1, {"repetition_penalty": "2"}, TypeError, "repetition_penalty"),
        ([[1] * 40], 10, {}, ValueError, "max_seq_len, 48"),
    ],
)
def test_bad_calls(cpu, prompts, count, options, error, text):
    config = models.Gpt2Config(
        vocab_size=40, embedding_dim=8, num_layers=1, num_heads=1, max_seq_len=48
    )
    with pytest.raises(error, match=text):
        models.from_config(cpu, config).generate(prompts, count, **options)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_weights_that_are_not_finite_give_an_error_and_no_token(model, temperature):
    next(reversed(model.parameters().values())).value.fill(float("nan"))
    with pytest.raises(ValueError, match="logits holds NaN"):
        model.generate(PROMPTS, 2, temperature=temperature)


@pytest.mark.parametrize("penalty", [1.7, 0.6])
def test_the_repetition_penalty_is_that_of_transformers(ctx, tmp_path, penalty):
    theirs = oracle.tiny("llama")
    theirs.save_pretrained(tmp_path)
    theirs.generation_config.eos_token_id = None

    def expected(prompt):
        ids = torch.tensor([prompt])
        found = theirs.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=8, repetition_penalty=penalty
        )
        return found[0, len(prompt) :].tolist()

    model, prompts = models.from_pretrained(ctx, tmp_path), PROMPTS[:2]
    found = model.generate(prompts, 8, stop_ids=[], repetition_penalty=penalty)
    assert found == [expected(prompt) for prompt in prompts]
    assert found != [oracle.greedy(theirs, prompt, 8) for prompt in prompts]


def test_the_penalty_is_applied_in_fp32(ctx, dtype):
    logits = ctx.tensor(np.random.default_rng(0).normal(size=(2, 1, 300)), dtype)
    penalty = Penalty(ctx, logits.shape, 1.3, None)
    penalty.start([range(0, 300, 3)] * 2)
    marks = (np.arange(600) % 3 == 0).reshape(logits.shape)
    x = logits.numpy().astype(np.float64)
    for first, second in [(299, 1), (4, 298)]:
        scores = penalty.scores(logits, ctx.tensor([[first], [second]]))
        marks[0, 0, first] = marks[1, 0, second] = True
        expected = np.where(marks, np.where(x < 0, x * 1.3, x / 1.3), x)
        np.testing.assert_allclose(scores.numpy(), expected, rtol=3e-7)
        scores.fill(np.nan)


def test_the_cache_grows_under_rows_of_unequal_lengths(ctx, theirs, tmp_path, monkeypatch):
    monkeypatch.setattr(decoder, "_CACHE_STEP", 2)
    prompts = [[5, 9, 2], [4]]
    expected = [oracle.greedy(theirs, prompt, 8) for prompt in prompts]
    assert models.from_pretrained(ctx, tmp_path).generate(prompts, 8, stop_ids=[]) == expected
