"""From texts and pairs of texts to an encoder's rows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mila_py.models import Encoder, SequenceClassifier
from mila_py.models.encoders.rows import PROMPT
from mila_py.text.loading import Tokenizer, require_text

#: A text, or a pair of them.
Item: TypeAlias = str | Sequence[str]
Arrays: TypeAlias = list[NDArray[np.int32]]

#: Texts that are tokenised in one call. A token takes about 100 bytes until its batch is done.
BATCH = 4096
_UNCUT = {"return_attention_mask": False, "verbose": False}  # It would warn of long texts.


def tokenized(
    model: Encoder | SequenceClassifier,
    tokenizer: Tokenizer,
    items: Iterable[Item],
    *,
    prompt: str | None = None,
) -> tuple[Arrays, Arrays]:
    """The ids and the token types of each text, or of each pair. `prompt` names one of the model's.

    They are cut to its `max_seq_length`: in a pair, the longer text first.
    Where the model `skips_prompts`, the prompt's tokens have type -1.
    """
    prefix, items = model.prompt_text(prompt), checked_items("tokenized", items)
    are_pairs = bool(items) and not isinstance(items[0], str)
    if model.max_seq_length < (marks := tokenizer.num_special_tokens_to_add(are_pairs)):
        raise ValueError(
            f"max_seq_length is {model.max_seq_length}, but the special tokens alone are {marks}"
        )
    skipped = _prompt_length(model, tokenizer, prefix) if prefix and model.skips_prompts else 0
    ids: Arrays = []
    types: Arrays = []
    for start in range(0, len(items), BATCH):
        batch = items[start : start + BATCH]
        first = [prefix + (item[0] if are_pairs else item) for item in batch]
        second = [item[1] for item in batch] if are_pairs else None
        # The tokenizer's own cutting keeps every piece of one text beside every piece of the
        # other, which exhausts memory for two long ones. It also changes state that threads share.
        found = tokenizer(first, second, return_special_tokens_mask=True, **_UNCUT)
        has_types = model.config.num_token_types and "token_type_ids" in found
        for n, row in enumerate(found["input_ids"]):
            kept: Any = slice(None)
            if len(row) > model.max_seq_length:
                words = np.flatnonzero(np.logical_not(found["special_tokens_mask"][n]))
                count = _tokens_in(tokenizer, first[n]) if are_pairs else len(words)
                lost = _lost(words[:count], words[count:], model.max_seq_length - marks)
                kept = np.delete(np.arange(len(row)), lost)
            ids.append(np.array(row, np.int32)[kept])
            typed = np.array(found["token_type_ids"][n], np.int32)[kept] if has_types else None
            types.append(np.zeros_like(ids[-1]) if typed is None else typed)
            types[-1][:skipped] = PROMPT
    return ids, types


def _prompt_length(model: Encoder | SequenceClassifier, tokenizer: Tokenizer, prompt: str) -> int:
    """As sentence-transformers counts it: alone, with [CLS] and without [SEP]."""
    ids = tokenizer(prompt, **_UNCUT)["input_ids"]
    return min(len(ids), model.max_seq_length) - (
        bool(ids) and ids[-1] in tokenizer.all_special_ids
    )


def _tokens_in(tokenizer: Tokenizer, text: str) -> int:
    return len(tokenizer(text, add_special_tokens=False, **_UNCUT)["input_ids"])


def _lost(first: NDArray[Any], second: NDArray[Any], room: int) -> NDArray[Any]:
    """The ends that do not fit. The shorter text, or the first of equals, has up to half."""
    shorter, longer = sorted((first, second), key=len)
    count = min(len(shorter), room // 2)
    return np.concatenate([shorter[count:], longer[room - count :]])


def outputs_of(
    run: Callable[[Arrays, Arrays], NDArray[np.float32]],
    model: Encoder | SequenceClassifier,
    tokenizer: Tokenizer,
    items: Sequence[Item],
    prompt: str | None,
) -> NDArray[np.float32]:
    """What `run` gives for the items' rows, of which only a batch is held at a time."""
    for start in range(0, len(items) or 1, BATCH):
        found = run(*tokenized(model, tokenizer, items[start : start + BATCH], prompt=prompt))
        if not start:
            outputs = np.empty((len(items), found.shape[1]), np.float32)
        outputs[start : start + BATCH] = found
    return outputs


def checked_items(caller: str, items: object, *, takes_pairs: bool = True) -> list[Any]:
    """A list of strings, or else of pairs of them."""
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        wanted = "items must be a list of strings, or of pairs of them"
        raise TypeError(
            f"{caller}: {wanted if takes_pairs else 'texts must be a list of strings'}, "
            f"got {items!r:.60}"
        )
    listed = list(items)
    are_pairs = takes_pairs and bool(listed) and _is_row(listed[0])
    if takes_pairs and not are_pairs and isinstance(items, tuple) and len(items) == 2:
        raise TypeError(
            f"{caller}: a tuple of two may be one pair or two texts; "
            "give [(first, second)] for a pair, or [first, second] for two texts"
        )
    for n, item in enumerate(listed):
        if not are_pairs:
            require_text(f"{caller}: text {n}", item)
        elif _is_row(item) and len(item) == 2:
            for side, text in zip(("first", "second"), item, strict=True):
                require_text(f"{caller}: the {side} text of pair {n}", text)
        else:
            raise TypeError(f"{caller}: item {n} must be a pair of strings, got {item!r:.60}")
    return listed


def _is_row(item: object) -> bool:
    return isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.ndim == 1)
