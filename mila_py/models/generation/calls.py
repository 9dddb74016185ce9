"""`generate` and `stream`: their arguments, and their loops."""

import contextlib
from collections.abc import Generator, Iterable, Sequence

from mila_py.compute.runtime.recording import refuse_in_capture
from mila_py.models.generation import warm
from mila_py.models.generation.batches import batches
from mila_py.models.generation.cache import KvCache
from mila_py.models.generation_settings import Options, Sampling, sampling_for
from mila_py.models.loaded import LoadedModel
from mila_py.models.token_ids import checked_row
from mila_py.tensor.shape import checked_count

_SEED_STEP = 0x9E3779B97F4A7C15  # Odd, and far from any seed that a user would try next.


def generate(
    model: LoadedModel, prompts: Sequence[Sequence[int]], max_new_tokens: int, options: Options
) -> list[list[int]]:
    refuse_in_capture("generate()")
    if not isinstance(prompts, Iterable):
        raise TypeError(f"generate: prompts must be a list of lists of token ids, got {prompts!r}")
    sampling, hint = sampling_for("generate", model, options), "; prompts is a list of them"
    rows = [_ids(f"generate: prompt {n}", model, sampling, p, hint) for n, p in enumerate(prompts)]
    count = checked_count("generate: max_new_tokens", max_new_tokens)
    new: list[list[int]] = [[] for _ in rows]
    if not (rows and count):
        return new
    longest, limit = max(map(len, rows)), model.config._longest_sequence
    if longest + count - 1 > limit:  # The last token drawn is never fed back.
        raise ValueError(
            f"generate: a prompt of {longest} tokens and {count} new ones do not fit the "
            f"model's max_seq_len, {limit}"
        )
    for batch in batches(list(map(len, rows)), count, model.context.device.type):
        found = _complete(model, [rows[n] for n in batch], count, sampling)
        for n, tokens in zip(batch, found, strict=True):
            new[n] = tokens
        # A draw depends on the seed and the row's place in its batch, so batches need other seeds.
        sampling = sampling._replace(seed=(sampling.seed + _SEED_STEP) % 2**64)
    return new


def _complete(
    model: LoadedModel, rows: list[list[int]], count: int, sampling: Sampling
) -> list[list[int]]:
    """The new tokens of one batch."""
    new: list[list[int]] = [[] for _ in rows]
    going, most = new, len(rows[0]) + count - 1
    decoder = warm.take(model, len(rows), most)
    decoder.start(rows, most, sampling, 0, None)
    while going and len(going[0]) < count:
        for tokens, token in zip(going, decoder.draw(), strict=True):
            tokens.append(token)
        going = [tokens for tokens in going if tokens[-1] not in sampling.stops]
    warm.give_back(model, decoder)
    return new


def stream(
    model: LoadedModel,
    prompt: Sequence[int],
    max_new_tokens: int,
    options: Options,
    cache: KvCache | None,
) -> Generator[int, None, None]:
    """Not itself a generator, so that a bad argument raises at the call."""
    refuse_in_capture("stream()")
    sampling = sampling_for("stream", model, options)
    ids = _ids("stream: prompt", model, sampling, prompt, "; generate takes several")
    count = checked_count("stream: max_new_tokens", max_new_tokens)
    limit, limit_name = model.config._longest_sequence, "the model's max_seq_len"
    if cache is not None:
        if not isinstance(cache, KvCache):
            raise TypeError(f"stream: cache must come from model.new_cache(), got {cache!r:.60}")
        if cache._model is not model:
            raise ValueError("stream: the cache is another model's; use this one's new_cache()")
        if cache.length < limit:
            limit, limit_name = cache.length, "the cache's length"
    if len(ids) > limit:
        raise ValueError(f"stream: a prompt of {len(ids)} tokens exceeds {limit_name}, {limit}")
    fitting = min(count, limit - len(ids) + 1)
    most = len(ids) + fitting - 1

    def tokens() -> Generator[int, None, None]:
        conversation = cache or KvCache(model, max(most, 1), remembers=False)
        with contextlib.closing(conversation._continue(ids, most, sampling)) as source:
            for _ in range(fitting):
                refuse_in_capture("Reading a stream")
                yield (token := next(source))
                if token in sampling.stops:
                    return
        if fitting < count:
            raise ValueError(f"stream: the conversation has reached {limit_name}, {limit}")

    return tokens()


def _ids(where: str, model: LoadedModel, sampling: Sampling, given: object, hint: str) -> list[int]:
    ids: list[int] = checked_row(where, given, "ids", model.config.vocab_size, hint).tolist()
    if not ids:
        raise ValueError(f"{where} is empty; begin it with the model's start token")
    if sampling.padding:
        sampling.padding.refuse_in(where, ids)
    return ids
