"""Fine-tuning a sentence encoder on pairs of texts, perhaps with hard negatives."""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mila_py import ops
from mila_py.distributed import Group
from mila_py.models import Encoder
from mila_py.tensor import Tensor
from mila_py.text import tokenized, tokenizer_of
from mila_py.train.encoder_task import EncoderTask, held_out_count
from mila_py.train.measures import spearman
from mila_py.train.pairs import Pairs
from mila_py.train.task import Recompute, fingerprint

#: The names of the model's prompts for first texts and the others. None is the default, "" none.
Prompts: TypeAlias = tuple[str | None, str | None]

# The names that sentence-transformers gives to the prompts of queries and of documents.
_ROLES = ("query",), ("document", "passage", "corpus")
_ABSENT = -1
_MOST_ANSWERS = 10


class Text(NamedTuple):
    ids: NDArray[np.int32]
    types: NDArray[np.int32]
    number: int  # Equal texts have the same, whatever their prompts.


class Pair(NamedTuple):
    first: Text
    second: Text
    score: float | None
    negatives: Sequence[Text]

    @property
    def texts(self) -> tuple[Text, ...]:
        return self.first, self.second, *self.negatives


class PairTask(EncoderTask[Pair]):
    """Teaches an encoder pairs of texts. With no `held_out`, a tenth of them is kept for that.

    With scores, each pair's cosine is trained towards its score. Without, each first text learns to
    pick out its own second text from those of its batch, and from their hard negatives. Of more
    than `max_negatives`, others are drawn each time.
    """

    def __init__(
        self,
        encoder: Encoder,
        pairs: Pairs,
        held_out: Pairs | None = None,
        *,
        max_negatives: int = 7,
        prompts: Prompts | None = None,
        merge: bool = False,
        seed: int = 0,
    ) -> None:
        if not (isinstance(encoder, Encoder) and isinstance(pairs, Pairs)):
            raise TypeError("PairTask takes an Encoder, and Pairs such as read_pairs gives")
        if not (isinstance(max_negatives, int) and max_negatives >= 0):
            raise ValueError(f"PairTask: max_negatives must be 0 or more, got {max_negatives!r}")
        if prompts is None:
            prompts = (None, None) if pairs.scores else _retrieval_prompts(encoder)
        elif isinstance(prompts, str) or len(prompts) != 2:
            raise ValueError(f"PairTask: prompts must be two names, got {prompts!r}")
        own = _tokenised(encoder, pairs, prompts)
        own, held = (own, _tokenised(encoder, held_out, prompts)) if held_out else _split(own, seed)
        if min(len(own), len(held)) < 2:
            raise ValueError("too few pairs: it takes two to train on, and two more to hold out")
        if pairs.scores and len({pair.score for pair in own}) == 1:
            raise ValueError("every score is the same; to leave them out, give two --columns")
        if held[0].score is not None and len({pair.score for pair in held}) == 1:
            raise ValueError("the held-out scores are all the same; add pairs, or give --held-out")
        held = [pair._replace(negatives=pair.negatives[:max_negatives]) for pair in held]
        super().__init__(encoder, own, held, merge, seed)
        most = max(len(pair.negatives) for pair in own)
        self.encoder, self.negatives = encoder, min(most, max_negatives)
        self._is_scored = bool(pairs.scores)
        self.measure = "recall@1" if held[0].score is None else "Spearman correlation"
        self.settings |= {"data": _fingerprint(own), "held-out_data": _fingerprint(held)}
        if most:
            self.settings["number_of_negatives"] = self.negatives
            self.memory_advice = "lower --batch, --max-negatives or --tokens"
        if most > max_negatives:
            self.summary.append(
                f"a pair has up to {most} hard negatives, and {max_negatives} are drawn at a time; "
                "see --max-negatives"
            )
        if any(before := [encoder.prompt_text(name) for name in prompts]):
            self.summary.append(
                f"prompts: {before[0]!a} before first texts, {before[1]!a} before others; "
                f"encode with prompt={prompts[0]!a} and prompt={prompts[1]!a}"
            )

    def examples_of(self, step: int, count: int) -> Sequence[Pair]:
        rng = np.random.default_rng([self.seed, step])
        pairs = list(super().examples_of(step, count))
        for n, pair in enumerate(pairs):
            if len(pair.negatives) > self.negatives:
                drawn = rng.choice(len(pair.negatives), self.negatives, replace=False)
                pairs[n] = pair._replace(negatives=[pair.negatives[each] for each in drawn])
        return pairs

    def build(self, batch: int, recompute: Recompute) -> None:
        if not (self._is_scored or self.negatives) and batch < 2:
            raise ValueError("pairs without scores need a --batch of 2 or more")
        encoder, most = self.encoder, min(batch, len(self.examples))
        context, dtype, rows = encoder.context, encoder.data_type, (2 + self.negatives) * most
        longest = max(len(text.ids) for pair in self.examples for text in pair.texts)
        self._build_model(rows, longest, recompute)
        shape = most, encoder.output_shape((1, 1))[1]
        self._loss, self._grad = context.empty(()), context.empty((rows, shape[1]), dtype)
        self.text_ids = context.empty(rows, "int32")
        self._targets, self._distances, self._distances_grad = (
            context.empty(most) for _ in range(3)
        )
        if self._is_scored:
            self._cosine = ops.CosineLossOp(context, ops.CosineLossConfig(reduction="none"), dtype)
            self._error = ops.MseLossOp(context, ops.MseLossConfig())
            self._cosine.build(shape)
            self._error.build(most)
        else:
            config = ops.InfoNceLossConfig(negatives=self.negatives)
            self._ranking = ops.InfoNceLossOp(context, config, dtype)
            self._ranking.set_ids(self.text_ids)
            self._ranking.build(shape)

    def feed(self, batch: Sequence[Pair]) -> Hashable:
        texts = [pair.first for pair in batch] + [pair.second for pair in batch]
        texts += [text for pair in batch for text in pair.negatives]
        # A row of one token stands for each that is lacking, so that few graphs serve all batches.
        absent = Text(texts[0].ids[:1], np.zeros(1, np.int32), _ABSENT)
        texts += [absent] * ((2 + self.negatives) * len(batch) - len(texts))
        rows, types, numbers = zip(*texts, strict=True)
        self._ids, self._count = self.model.feed(rows, types), len(batch)
        self.text_ids[: len(texts)].copy_from(list(numbers))
        if self._is_scored:
            self._targets[: len(batch)].copy_from([1 - (pair.score or 0.0) for pair in batch])
        return len(batch), self._ids.shape

    def step(self, loss_grad: Tensor) -> Tensor:
        n, y = self._count, self.model.forward(self._ids)
        grad = self._grad[: y.shape[0]]
        loss = self.loss(y[:n], y[n:], loss_grad, grad[:n], grad[n:])
        self.model.backward(self._ids, grad)
        return loss

    def loss(
        self, a: Tensor, b: Tensor, loss_grad: Tensor, a_grad: Tensor, b_grad: Tensor
    ) -> Tensor:
        """The mean loss of the two sides' embeddings, and their gradients. You may override it.

        `b` and `self.text_ids` are as `InfoNceLossOp` takes them, with `self.negatives`.
        """
        if not self._is_scored:
            self._ranking.forward(a, b, self._loss)
            self._ranking.backward(a, b, loss_grad, a_grad, b_grad)
            return self._loss
        # (cos − score)², as the squared error of the distance 1 − cos.
        by_pair = self._targets, self._distances, self._distances_grad
        targets, distances, distances_grad = (tensor[: a.shape[0]] for tensor in by_pair)
        self._cosine.forward(a, b, distances)
        self._error.forward(distances, targets, self._loss)
        self._error.backward(distances, targets, loss_grad, distances_grad)
        self._cosine.backward(a, b, distances_grad, a_grad, b_grad)
        return self._loss

    def optimizer_options(self) -> dict[str, Any]:
        return {}

    def validate(self, group: Group) -> float:
        """The Spearman correlation, or else the share of first texts that find their second."""
        first, second, scores, negatives = zip(*self.held_out, strict=True)
        x = self._directions(first)
        if scores[0] is not None:
            return spearman((x * self._directions(second)).sum(1), np.array(scores))
        candidates = {text.number: text for text in itertools.chain(second, *negatives)}
        y, numbers = self._directions(candidates.values()), list(candidates)
        # A text may be in several pairs, and then any of its partners is a right answer.
        right, found = {(a.number, b.number) for a, b in zip(first, second, strict=True)}, 0
        for (*_, own), row in zip(first, x, strict=True):
            cosines = y @ row
            if own in candidates and (own, own) not in right:
                cosines[numbers.index(own)] = -np.inf
            found += (own, numbers[np.argmax(cosines)]) in right
        return found / len(first)

    def _directions(self, texts: Iterable[Text]) -> NDArray[Any]:
        rows, types, _ = zip(*texts, strict=True)
        embeddings: NDArray[Any] = self.encoder.encode(rows, types)
        embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
        return embeddings


def _retrieval_prompts(encoder: Encoder) -> Prompts:
    """sentence-transformers lists "query" and "document" in every file, often with no text."""
    first, second = (next(filter(encoder.prompts.get, names), "") for names in _ROLES)
    return (first, second) if first or second else (None, None)


def _tokenised(encoder: Encoder, pairs: Pairs, prompts: Prompts) -> list[Pair]:
    count, tokenizer = len(pairs.first), tokenizer_of(encoder)
    if pairs.scores and pairs.negatives:
        raise ValueError("pairs have scores or negatives, and not both")
    scores: Sequence[float | None] = pairs.scores or [None] * count
    negatives = pairs.negatives or [[]] * count
    if any(isinstance(each, str) for each in negatives):
        raise TypeError("PairTask: the negatives of each pair must be a list of texts")
    numbers: dict[bytes, int] = {}  # By their ids, since the model tells no more texts apart.

    def by_text(texts: Iterable[str], prompt: str | None) -> dict[str, Text]:
        bare = distinct = list(dict.fromkeys(texts))
        prefix = encoder.prompt_text(prompt)
        if all(isinstance(text, str) and text.startswith(prefix) for text in distinct):
            bare = [text.removeprefix(prefix) for text in distinct]  # The file has it already.
        rows, types = tokenized(encoder, tokenizer, bare, prompt=prompt)
        found_numbers = (numbers.setdefault(ids.tobytes(), len(numbers)) for ids in rows)
        found = map(Text, rows, types, found_numbers)
        return dict(zip(distinct, found, strict=True))

    others = by_text(itertools.chain(pairs.second, *negatives), prompts[1])
    firsts = by_text(pairs.first, prompts[0])
    for text in firsts.keys() & others.keys():
        firsts[text] = firsts[text]._replace(number=others[text].number)
    return [
        Pair(firsts[first], others[second], score, [others[text] for text in wrong])
        for first, second, score, wrong in zip(
            pairs.first, pairs.second, scores, negatives, strict=True
        )
    ]


def _split(pairs: list[Pair], seed: int) -> tuple[list[Pair], list[Pair]]:
    """Those to train on, and those to hold out."""
    count, has_negatives = held_out_count(len(pairs)), any(pair.negatives for pair in pairs)
    queries: dict[int, list[int]] = {}
    for n, pair in enumerate(pairs):
        queries.setdefault(pair.first.number, []).append(n)
    # A query is repeated for each of its positives or negatives, so it is held out whole. But a
    # first text with many pairs is rather the name of a class, which must be trained on.
    most = min(_MOST_ANSWERS, count, len(pairs) // 2 - 1)  # Two queries must leave two pairs.
    groups: dict[int, list[int]] = {}
    for rows in queries.values():
        is_query = has_negatives or (pairs[rows[0]].score is None and len(rows) <= most)
        groups |= {rows[0]: rows} if is_query else {n: [n] for n in rows}
    # Only a group's first row draws its place, or the largest would nearly always be held out.
    order = np.random.default_rng(seed).permutation(len(pairs))
    drawn = [groups[n] for n in order if n in groups]
    ends = list(itertools.accumulate(map(len, drawn)))
    # Among the answers of one query alone, every choice is right.
    count = next((n for n in ends[0 if has_negatives else 1 :] if n >= count), 0)
    pairs = [pairs[n] for rows in drawn for n in rows]
    return pairs[count:], pairs[:count]


def _fingerprint(pairs: Sequence[Pair]) -> int:
    scores = np.array([pair.score for pair in pairs if pair.score is not None], np.float64)
    counts = np.array([len(pair.negatives) for pair in pairs if pair.negatives], np.int64)
    texts = (text.ids for pair in pairs for text in pair.texts)
    return fingerprint(itertools.chain(texts, [scores, counts]))
