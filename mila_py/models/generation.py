"""Generating tokens with a KV cache."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mila_py import ops
from mila_py.compute import BuildContext, RuntimeMode
from mila_py.tensor.shape import is_integer

if TYPE_CHECKING:
    from mila_py.models.language_model import LanguageModel

# Of all rows together, at a time. It bounds the buffers, and keeps the products efficient.
_PREFILL_TOKENS = 1024


def generate(
    model: LanguageModel,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    sampling: ops.SamplingConfig,
    stop_ids: Iterable[int] | None,
) -> list[list[int]]:
    model.context._refuse_in_capture("generate()")
    if not isinstance(prompts, Iterable):
        raise TypeError(f"generate: prompts must be a list of lists of token ids, got {prompts!r}")
    rows = [_prompt(n, prompt, model.config.vocab_size) for n, prompt in enumerate(prompts)]
    stops = _stops(model.config.end_token_ids if stop_ids is None else stop_ids)
    if not is_integer(max_new_tokens) or max_new_tokens < 0:
        error = ValueError if is_integer(max_new_tokens) else TypeError
        raise error(f"generate: max_new_tokens must be an int from 0 up, got {max_new_tokens!r}")
    new: list[list[int]] = [[] for _ in rows]
    if not (rows and max_new_tokens):
        return new
    longest, limit = max(map(len, rows)), model.config._longest_sequence
    capacity = longest + max_new_tokens - 1  # The last token drawn is never fed back.
    if limit is not None and capacity > limit:
        raise ValueError(
            f"generate: a prompt of {longest} tokens and {max_new_tokens} new ones do not fit the "
            f"model's max_seq_len, {limit}"
        )
    decoder = _Decoder(model, rows, capacity, sampling)
    going = np.ones(len(rows), bool)
    for _ in range(max_new_tokens):
        tokens = decoder.draw()
        for row in np.flatnonzero(going):
            new[row].append(tokens[row])
            going[row] = tokens[row] not in stops
        if not going.any():
            break
    return new


class _Decoder:
    """The model's parameters, with buffers and a cache of its own."""

    def __init__(
        self,
        model: LanguageModel,
        rows: Sequence[NDArray[Any]],
        capacity: int,
        sampling: ops.SamplingConfig,
    ) -> None:
        ctx, config, batch = model.context, model.config, len(rows)
        # Each prompt's last token goes through the one-token step. So the head never sees the
        # others, and no row's last hidden state has to be picked out from among padding.
        self._cached = np.array([len(row) - 1 for row in rows], np.int32)
        chunk = max(1, min(int(self._cached.max()), _PREFILL_TOKENS // batch))
        body, head, inference = model[:-1].share(), model[-1].share(), RuntimeMode.INFERENCE
        body.build((batch, chunk), runtime_mode=inference, cache_length=capacity)
        head.build((batch, 1, config.embedding_dim), runtime_mode=inference)
        sampler = ops.SamplingOp(ctx, sampling, model.data_type)
        sampler.build(BuildContext((batch, 1, config.vocab_size), inference))
        lengths, self._positions = ctx.zeros(batch, "int32"), ctx.zeros(batch, "int32")
        body.set_lengths(lengths)
        body.set_positions(self._positions)

        ids = ctx.empty((batch, chunk), "int32")
        for start in range(0, self._cached.max(), chunk):
            pieces = [row[:-1][start : start + chunk] for row in rows]
            ids.copy_from([np.pad(piece, (0, chunk - len(piece))) for piece in pieces])
            lengths.copy_from([len(piece) for piece in pieces])
            self._positions.copy_from(np.minimum(self._cached, start))
            body.forward(ids)

        lengths.fill(1)
        self._tokens = tokens = ctx.tensor([row[-1:] for row in rows], "int32")
        self._step = ctx.capture(
            lambda: sampler.forward(head.forward(body.forward(tokens)), tokens)
        )

    def draw(self) -> list[int]:
        """The next token of each row. Only these leave the device."""
        self._positions.copy_from(self._cached)
        self._step.replay()
        self._cached += 1
        drawn: list[int] = self._tokens.numpy().ravel().tolist()
        return drawn


def _prompt(number: int, prompt: object, vocab_size: int) -> NDArray[Any]:
    where = f"generate: prompt {number}"
    try:
        ids = np.asarray(prompt)
    except ValueError:
        ids = np.array(None)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise TypeError(
            f"{where} must be a list of token ids, got {prompt!r:.60}; prompts is a list of them"
        )
    if not ids.size:
        raise ValueError(f"{where} is empty; begin it with the model's start token")
    if outside := ids[(ids < 0) | (ids >= vocab_size)].tolist():
        raise IndexError(f"{where} must have ids in [0, {vocab_size}), got {outside[0]}")
    return ids.astype(np.int32)


def _stops(stop_ids: object) -> set[int]:
    ids = list(stop_ids) if isinstance(stop_ids, Iterable) else [None]
    if not all(map(is_integer, ids)):
        raise TypeError(f"generate: stop_ids must be a list of token ids, got {stop_ids!r}")
    return {int(token) for token in ids if token is not None}
