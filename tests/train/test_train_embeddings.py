"""`mila-py train-embeddings`, on a tiny encoder."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from mila_py import nn, train
from mila_py.text import Embedder
from tests.distributed.launching import launch, needs_mpi
from tests.models.tiny_encoder import edit, texts, write
from tests.train.runs import assert_same_runs, files, record

LEARN = "--epochs 12 --learning-rate 0.01 --dropout 0"


@pytest.fixture
def run(command, tmp_path):
    write(tmp_path / "model")

    def run(rows, options, header="first,second,score"):
        lines = [header.split(",")[: len(rows[0])], *rows]
        Path("pairs.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in lines))
        return command("train-embeddings", f"pairs.csv {options}")

    return run


def figures(text):
    found = [float(n) for n in re.findall(r"(?:before|after): (\S+)", text)]
    assert len(found) == 2, text
    return found


def pairs_of(count, scored):
    """Word n means the same as word n + 8, which a random model cannot know."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(count):
        n, same = rng.integers(8), not scored or rng.random() < 0.5
        other = 8 + (n if same else (n + rng.integers(1, 8)) % 8)
        texts = [f"w{word}" + " w30" * rng.integers(3 * scored + 1) for word in (n, other)]
        rows.append([*texts, 5 * same] if scored else texts)
    return rows


def test_scored_pairs_raise_the_correlation_of_the_saved_model_and_are_plotted(run, cpu):
    rows = pairs_of(200, scored=True)
    before, after = figures(run(rows, f"{LEARN} --held-out pairs.csv"))
    assert before < 0.3
    assert after > 0.8
    saved = Embedder(cpu, "encoder")
    a, b = (saved.encode(row[side] for row in rows) for side in range(2))
    assert spearmanr((a * b).sum(1), [row[2] for row in rows])[0] == pytest.approx(after, abs=1e-4)
    assert Path("encoder/loss.png").read_bytes().startswith(b"\x89PNG")


def test_pairs_without_scores_raise_the_recall(run):
    before, after = figures(run(pairs_of(200, scored=False), LEARN))
    assert before < 0.5
    assert after == 1


def test_the_gpu_and_accumulation_give_the_same_losses(run):
    rows, options = (
        pairs_of(9, scored=True),
        "--learning-rate 0.01 --dropout 0 --held-out pairs.csv",
    )
    run(rows, f"{options} --batch 6 --out a")
    run(rows, f"{options} --batch 3 --accumulate 2 --device cuda --dtype fp32 --out b")
    np.testing.assert_allclose(record("a").history.losses, record("b").history.losses, atol=1e-4)


@needs_mpi
def test_two_ranks_train_as_one_process_does_though_one_runs_out_of_pairs(run, tmp_path):
    options = "--epochs 2 --learning-rate 0.01 --dropout 0 --device cpu --max-negatives 1"
    rows = [[*row, f"w{8 + n}", "w20" * (n % 2)] for n, row in enumerate(pairs_of(9, scored=False))]
    run(rows, f"{options} --held-out pairs.csv --batch 3 --accumulate 2 --out a", TRIPLETS)
    paths = {"--model": "model", "--out": "b", "--held-out": "pairs.csv"}
    options += "".join(f" {flag} {tmp_path / name}" for flag, name in paths.items())
    command = "-m", "mila_py", "train-embeddings", tmp_path / "pairs.csv", "--batch", 3
    done = launch(2, *command, *options.split())
    assert done.returncode == 0 and done.stdout.count("after:") == 1, done.stderr
    np.testing.assert_allclose(record("a").history.losses, record("b").history.losses, atol=1e-4)


def test_a_resumed_run_is_the_unbroken_one_and_its_folder_stays_its_own(run, ctrl_c):
    rows, options = pairs_of(30, scored=False), "--batch 8 --epochs 2 --dropout 0.1 --out"
    whole = run(rows, f"{options} whole")
    ctrl_c(3)
    assert "saved after step 3" in run(rows, f"{options} parts")
    assert figures(run(rows, f"{options} parts")) == figures(whole)
    assert_same_runs("whole", "parts")
    before = files("parts"), files("model")
    assert figures(run(rows, f"{options} parts")) == figures(whole)
    assert "other data" in run(rows[1:], f"{options} parts")
    assert "another number of epochs" in run(rows, f"{options} parts --epochs 3")
    assert "holds a model" in run(rows, f"{options} model")
    assert (files("parts"), files("model")) == before


@pytest.mark.parametrize(
    ("count", "options", "message"),
    [
        (3, "", "too few pairs"),
        (20, "--max-score 5", "needs a column of scores"),
        (20, "--batch 1", "need a --batch of 2"),
        (20, "--learning-rate 1e30 --epochs 3", "overflowed"),
    ],
)
def test_a_run_that_fails_saves_nothing(run, count, options, message):
    assert message in run(pairs_of(count, scored=False), options)
    assert not list(Path().glob("encoder/*"))


def test_an_encoder_that_could_not_be_saved_is_refused_before_the_training(run, cpu):
    run(pairs_of(9, scored=False), "")
    encoder = Embedder(cpu, "model").model
    encoder["blocks"] = nn.Sequential(next(iter(encoder["blocks"])))
    with pytest.raises(ValueError, match=r"differs from its config.*override the task's save"):
        train.Trainer(train.PairTask(encoder, train.read_pairs("pairs.csv")), "other").run()
    assert not Path("other").exists()


ONE_STEP = "--dropout 0 --held-out pairs.csv --dtype fp32"
TRIPLETS = "anchor,positive,negative_1,negative_2"


@pytest.mark.parametrize(
    ("default", "options", "names"),
    [
        (None, "--device cuda", ["query", "document", "document", "document"]),
        ("other", "--prompts other query", ["other", "query", "query", "query"]),
    ],
)
def test_the_first_loss_is_sentence_transformers_with_the_prompts(run, default, options, names):
    prompts = {"query": "w1 w2 ", "document": "w3 ", "other": "w4 "}
    settings = {"prompts": prompts, "default_prompt_name": default}
    edit(Path("model"), "config_sentence_transformers.json", **settings)
    edit(Path("model"), "1_Pooling/config.json", include_prompt=not default)
    columns = [texts([3, 9, 50, 4, 7], seed) for seed in range(4)]
    out = run(list(zip(*columns, strict=True)), f"{ONE_STEP} {options}", TRIPLETS)
    assert "5 pairs with 10 hard negatives" in out and f"prompts: {prompts[names[0]]!r}" in out
    encode = SentenceTransformer("model", device="cpu").encode
    theirs = [torch.tensor(encode(c, prompt_name=n)) for c, n in zip(columns, names, strict=True)]
    loss = MultipleNegativesRankingLoss(None).compute_loss_from_embeddings(theirs, None)
    assert record("encoder").history.losses == pytest.approx([loss.item()], abs=1e-4)


@pytest.mark.parametrize(
    ("prompts", "in_file", "names"),
    [
        ({"query": "w1 ", "document": "", "passage": "w3 "}, "", ("query", "passage")),
        ({"query": "w1 "}, "", ("query", "")),
        ({"query": "w1 ", "document": "w3 "}, "w1 ", ("query", "document")),
    ],
)
def test_the_result_encodes_as_it_was_trained_with_the_prompts_that_are_named(
    run, cpu, prompts, in_file, names
):
    settings = {"prompts": prompts, "default_prompt_name": "query"}
    edit(Path("model"), "config_sentence_transformers.json", **settings)
    first, second = texts([3, 9, 5]), texts([4, 2, 6], 1)
    rows = [[in_file + a, b] for a, b in zip(first, second, strict=True)]
    out = run(rows, f"{ONE_STEP} --learning-rate 1e-12")
    assert "encode with prompt={!r} and prompt={!r}".format(*names) in out
    encode = Embedder(cpu, "encoder").encode
    logits = 20 * encode(first, prompt=names[0]) @ encode(second, prompt=names[1]).T
    loss = np.mean(np.logaddexp.reduce(logits, 1) - logits.diagonal())
    assert record("encoder").history.losses == pytest.approx([loss], abs=1e-4)


def test_scored_pairs_get_the_default_prompt_as_in_encode(run, cpu):
    settings = {"prompts": {"query": "w1 ", "other": "w4 w5 "}, "default_prompt_name": "other"}
    edit(Path("model"), "config_sentence_transformers.json", **settings)
    first, second, scores = texts([3, 9, 5]), texts([4, 2, 6], 1), [0.1, 0.9, 0.5]
    run(list(zip(first, second, scores, strict=True)), ONE_STEP)
    a, b = map(Embedder(cpu, "model").encode, (first, second))
    loss = np.mean(((a * b).sum(1) - scores) ** 2)
    assert record("encoder").history.losses == pytest.approx([loss], abs=1e-5)


@pytest.mark.parametrize("has_negatives", [False, True])
def test_no_text_is_its_own_negative(run, cpu, has_negatives):
    edit(Path("model"), "config_sentence_transformers.json", prompts={"query": "w9 "})
    # A row of the file; and its wrong answers, among the positives and among the negatives.
    rows = [
        ("w1,w11,w21,w12", "w13", "w21 w13"),
        ("w1,w12,,", "w13", "w21 w13"),
        ("w2,W11,,w13", "w12 w13 w1", "w21 w12 w13"),
        ("w3,w13,,", "w11 w12 w11 w1", "w21 w12"),
        ("w4,w1,,", "w11 w12 w11 w13", "w21 w12 w13"),
    ]
    wrong = [" ".join(row[1 : 2 + has_negatives]) for row in rows]
    rows = [row[0].split(",")[: 4 if has_negatives else 2] for row in rows]
    run(rows, ONE_STEP, TRIPLETS)
    embedder, losses = Embedder(cpu, "model"), []
    for row, others in zip(rows, wrong, strict=True):
        (query,) = embedder.encode([row[0]], prompt="query")
        logits = 20 * embedder.encode([row[1], *others.split()]) @ query
        losses.append(np.logaddexp.reduce(logits) - logits[0])
    assert record("encoder").history.losses == pytest.approx([np.mean(losses)], abs=1e-4)


def write_lists(count):
    """Each query has 0 to 5 negatives, which are its positive with one word more."""
    rows = [
        {"query": f"{a} w{17 + n % 9}", "pos": [b], "neg": [f"{b} w{28 + k}" for k in range(n % 6)]}
        for n, (a, b) in enumerate(pairs_of(count, scored=False))
    ]
    Path("lists.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_lists_of_negatives_are_learned_and_drawn_alike_after_a_resume(run, command, ctrl_c):
    write_lists(200)
    options = f"lists.jsonl {LEARN} --max-negatives 2 --out"
    whole = command("train-embeddings", f"{options} whole")
    assert "up to 5 hard negatives, and 2 are drawn" in whole
    before, after = figures(whole)
    assert before < 0.3 and after > 0.9
    ctrl_c(8)
    assert "saved after step 8" in command("train-embeddings", f"{options} parts")
    command("train-embeddings", f"{options} parts")
    assert_same_runs("whole", "parts")
    other = command("train-embeddings", f"{options} parts --max-negatives 3")
    assert "holds a run with" in other


def test_every_negative_is_drawn_in_time_and_no_query_is_on_both_sides(run, cpu):
    write_lists(200)
    encoder, pairs = Embedder(cpu, "model").model, train.read_pairs("lists.jsonl")
    task = train.PairTask(encoder, pairs, max_negatives=2)
    own, held = ({pair.first.number for pair in side} for side in (task.examples, task.held_out))
    assert len(task.held_out) >= 20 and not own & held

    def seen(pairs):
        return {(pair.first.number, text.number) for pair in pairs for text in pair.negatives}

    epochs = [task.examples_of(step, 200) for step in range(30)]
    assert seen(epochs[0]) < seen(task.examples) == set().union(*map(seen, epochs))


def queries_by_side(cpu, answers, seeds):
    """For each seed, the queries trained on and those held out. Query n has `answers[n]` pairs."""
    rows = [
        f"w{n % 9} w{n // 9},w{n} w{k}\n" for n, size in enumerate(answers) for k in range(size)
    ]
    Path("answers.csv").write_text("".join(["query,answer\n", *rows]))
    encoder, pairs = Embedder(cpu, "model").model, train.read_pairs("answers.csv")
    for seed in range(seeds):
        task = train.PairTask(encoder, pairs, seed=seed)
        yield [[pair.first.number for pair in side] for side in (task.examples, task.held_out)]


@pytest.mark.parametrize(("answers", "counts"), [([4] * 25, (22, 3)), ([5] * 10, (8, 2))])
def test_a_query_with_several_answers_and_no_negatives_is_on_one_side(run, cpu, answers, counts):
    """One query alone would have a recall of 1, whatever the model."""
    ((own, held),) = queries_by_side(cpu, answers, 1)
    assert (len(set(own)), len(set(held))) == counts


def test_only_a_first_text_too_common_to_hold_out_is_on_both_sides(run, cpu):
    for own, held in queries_by_side(cpu, [20] + [4] * 20, 5):
        assert all((own + held).count(query) == 20 for query in set(own) & set(held))


def test_first_texts_that_name_classes_are_all_trained_on(run, cpu):
    ((own, _),) = queries_by_side(cpu, [15] * 20, 1)
    assert len(set(own)) == 20


def test_four_pairs_of_two_queries_are_enough(run, cpu):
    assert all(len(own) == len(held) == 2 for own, held in queries_by_side(cpu, [2, 2], 3))


def test_the_query_with_most_answers_is_held_out_no_more_often_than_others(run, cpu):
    sides = queries_by_side(cpu, [5] + [1] * 45, 60)
    assert sum(len(set(held)) < len(held) for _, held in sides) < 14  # 7 by chance, 25 by size.


def test_columns_of_other_names_are_negatives_only_if_the_user_says_so(run):
    rows, header = [[*row, "w3"] for row in pairs_of(9, scored=False)], "anchor,positive,wrong"
    assert "--negatives" in run(rows, "", header)
    assert "9 hard negatives" in run(
        rows, "--negatives wrong --batch 1 --held-out pairs.csv", header
    )
