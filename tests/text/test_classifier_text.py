"""`Classifier`, held to sentence-transformers' `CrossEncoder` on a tiny model."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from mila_py import models
from mila_py.text import Classifier, rows
from tests.models import encoder_oracle as oracle
from tests.models.tiny_encoder import MODULES, edit, texts, write

QUERY, DOCUMENTS = "w1 w2 w3", [*texts([4, 70, 11, 1]), ""]
IDENTITY = "torch.nn.modules.linear.Identity"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "BATCH", 3)
    return write(tmp_path / "model", labels=["score"])


def plain(folder):
    return folder


def oldest(folder):
    edit(folder, "config.json", sbert_ce_default_activation_function=IDENTITY)
    return folder


def older(folder):
    edit(oldest(folder), "config.json", sentence_transformers={"activation_fn": "torch.nn.Tanh"})
    return folder


def as_saved_today(folder):
    theirs = oracle.load_cross_encoder(older(folder))
    theirs.activation_fn, theirs.max_seq_length = torch.nn.Identity(), 12
    theirs.prompts, theirs.default_prompt_name = {"search": "w9 "}, "search"
    theirs.save(str(folder.with_name("new")), create_model_card=False)
    return folder.with_name("new")


@pytest.mark.parametrize("layout", [plain, oldest, older, as_saved_today])
def test_each_layout_ranks_and_is_saved(cpu, folder, tmp_path, layout):
    ours, theirs = Classifier(cpu, folder := layout(folder)), oracle.load_cross_encoder(folder)
    oracle.assert_same_ranking(ours, theirs, QUERY, DOCUMENTS)
    ours.model.save_pretrained(saved := tmp_path / "saved")
    oracle.assert_same_ranking(Classifier(cpu, saved), theirs, QUERY, DOCUMENTS)
    oracle.assert_same_ranking(ours, oracle.load_cross_encoder(saved), QUERY, DOCUMENTS)


def test_a_new_head_has_its_own_activation_and_limit(cpu, folder, tmp_path):
    model = models.classifier_from_pretrained(cpu, as_saved_today(folder), new_labels=["score"])
    assert model.score_activation == "sigmoid"
    with pytest.raises(ValueError, match="one of identity, sigmoid, tanh"):
        model.score_activation = "softmax"
    model.score_activation, model.max_seq_length = "tanh", 9
    model.save_pretrained(saved := tmp_path / "saved")
    theirs = oracle.load_cross_encoder(saved)
    assert (type(theirs.activation_fn), theirs.max_seq_length) == (torch.nn.Tanh, 9)
    oracle.assert_same_ranking(Classifier(cpu, saved), theirs, QUERY, DOCUMENTS[1:])


def test_what_is_not_computed_is_refused_by_name(cpu, folder):
    new = as_saved_today(folder)
    with pytest.raises(ValueError, match=r"use models\.classifier_from_pretrained"):
        models.encoder_from_pretrained(cpu, new)
    (new / "modules.json").write_text(json.dumps(MODULES))
    with pytest.raises(ValueError, match=r"models\.Pooling.*a Transformer alone"):
        Classifier(cpu, new)
    edit(folder, "config.json", sentence_transformers={"activation_fn": "own.Function"})
    with pytest.raises(ValueError, match=r'activation_fn = "own\.Function"'):
        Classifier(cpu, folder)


@pytest.mark.parametrize("limit", [3, 8, 9])
def test_items_are_cut_as_the_tokenizer_cuts_them(cpu, folder, limit):
    ours, sides = Classifier(cpu, folder), [*texts(range(9)), "w1 [SEP] [PAD] w2 w3"]
    ours.model.max_seq_length = limit
    for items in (sides, [(first, second) for first in sides for second in sides]):
        ids, types = rows.tokenized(ours.model, ours.tokenizer, items)
        expected = ours.tokenizer(items, truncation=True, max_length=limit)
        assert [row.tolist() for row in ids] == expected.input_ids
        assert [row.tolist() for row in types] == expected.token_type_ids


def test_bad_items(cpu, folder, tmp_path):
    ours = Classifier(cpu, folder)
    assert (ours.logits([]).shape, ours.rank(QUERY, []), ours.labels) == ((0, 1), [], ("score",))
    for items, message in (
        ("w1", "a list of strings, or of pairs"),
        (("w1", "w2"), "one pair or two texts"),
        (["w1", ("w1", "w2")], "text 1 must be a string"),
        ([("w1", "w2")] * 3 + ["w1"], "item 3 must be a pair"),
        ([("w1", "w2", "w3")], "item 0 must be a pair"),
        ([("w1", None)], "second text of pair 0 must be a string"),
    ):
        with pytest.raises(TypeError, match=message):
            ours.logits(items)
    with pytest.raises(TypeError, match="list of strings"):
        ours.rank(QUERY, "w1")
    with pytest.raises(ValueError, match="it has 2 labels"):
        Classifier(cpu, write(tmp_path / "two", labels="ab")).rank(QUERY, DOCUMENTS)
    ours.model["head.output"].parameters()["bias"].value.fill(np.inf)
    with pytest.raises(ValueError, match="is not finite"):
        ours.rank(QUERY, DOCUMENTS)
    ours.model.max_seq_length = 2
    with pytest.raises(ValueError, match="the special tokens alone are 3"):
        ours.rank(QUERY, DOCUMENTS)


def test_threads_get_their_own_logits(cpu, folder):
    ours, requests = Classifier(cpu, folder), [[(text, QUERY)] * 2 for text in DOCUMENTS]
    requests += [[text] for text in DOCUMENTS]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(ours.logits, requests * 10))
    np.testing.assert_array_equal(np.vstack(found), np.vstack([*map(ours.logits, requests)] * 10))
