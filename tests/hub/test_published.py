"""Published models against transformers. They are downloaded, so this is `make test-models`."""

import pytest
import transformers

import mila_py as mila
from mila_py import models
from tests.conftest import SIMULATOR
from tests.models import oracle

TEXTS = [
    "A ship that sails due east along the equator comes back, in the end, to where it started. "
    "The crew has then seen one more sunrise than those who stayed at home, and its calendar is "
    "a day ahead of theirs.",
    "To make bread you need flour, water, salt and time. Mix the first three, wait until the "
    "dough has doubled in size, fold it a few times, wait again, and bake it in the hottest oven "
    "that you have.",
]


@pytest.fixture(params=["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def name(request):
    return request.param


@pytest.fixture(params=["cpu"] if SIMULATOR else ["cpu", "cuda"])  # Too large to simulate.
def ours(request, name):
    return models.from_pretrained(mila.create_context(request.param), name, dropout=0.0)


@pytest.fixture
def theirs(name):
    return oracle.load(name)


@pytest.fixture
def ids(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = [tokenizer(text).input_ids[:40] for text in TEXTS]
    rows[1][20] = tokenizer.eos_token_id  # Which is also SmolLM2's padding id.
    return rows


def test_logits_and_greedy_tokens(ours, theirs, ids):
    oracle.assert_same_logits(ours, theirs, ids)
    prompts = [ids[0][:17], ids[1][:5]]
    expected = [oracle.greedy(theirs, prompt, 32) for prompt in prompts]
    assert ours.generate(prompts, 32, stop_ids=()) == expected


def test_gradients_ten_steps_and_the_saved_result(ours, theirs, ids, tmp_path):
    # In FP32, PyTorch's own gradients of SmolLM2 are up to 2e-3 from those that it gives in FP64.
    oracle.assert_same_gradients(ours, theirs.double(), ids)
    oracle.assert_same_training(ours, theirs.float(), ids, learning_rate=1e-5)
    ours.save_pretrained(tmp_path)
    oracle.assert_same_logits(ours, oracle.load(tmp_path), ids)
