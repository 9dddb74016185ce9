"""How a call picks its tokens: by its keywords, and else by the model's own settings."""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple, TypedDict

from mila_py import ops
from mila_py.models.loaded import LoadedModel
from mila_py.models.locating import GENERATION, Source
from mila_py.models.padding import Padding, padding_of
from mila_py.models.settings import Settings
from mila_py.tensor.shape import checked_count, is_integer

# Those that older models keep in config.json.
_KEYS = """
    bos_token_id eos_token_id pad_token_id decoder_start_token_id max_length max_new_tokens
    min_length min_new_tokens max_time stop_strings early_stopping do_sample num_beams
    num_beam_groups num_return_sequences penalty_alpha dola_layers use_cache cache_implementation
    cache_config temperature top_k top_p top_h min_p typical_p epsilon_cutoff eta_cutoff
    repetition_penalty encoder_repetition_penalty diversity_penalty length_penalty
    no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids force_words_ids
    forced_bos_token_id forced_eos_token_id suppress_tokens begin_suppress_tokens sequence_bias
    exponential_decay_length_penalty renormalize_logits remove_invalid_values token_healing
    guidance_scale watermarking_config low_memory prefill_chunk_size prompt_lookup_num_tokens
    max_matching_ngram_size num_assistant_tokens num_assistant_tokens_schedule
    assistant_confidence_threshold output_attentions output_hidden_states output_scores
    output_logits return_dict_in_generate
"""


def read_generation(source: Source, config: Settings) -> Settings:
    """generation_config.json if there is one, and then nothing at all from config.json."""
    if source.path(GENERATION):
        return source.settings(GENERATION)
    both = config.section("text_config"), config  # A multimodal model's overrule its text model's.
    values = {
        key: one.get(key) for one in both for key in _KEYS.split() if one.get(key) is not None
    }
    return Settings(values, config.where)


class Options(TypedDict, total=False):
    """The keywords of `generate` and `stream`. None turns off what the model's file says."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    stop_ids: Iterable[int] | None
    repetition_penalty: float | None
    suppress_tokens: Iterable[int] | None
    begin_suppress_tokens: Iterable[int] | None
    bad_words_ids: Iterable[Sequence[int]] | None
    no_repeat_ngram_size: int | None
    min_new_tokens: int | None
    min_length: int | None
    pad_token_id: int | None


_CUTS = ("top_k", "top_p", "min_p")
# These change transformers' tokens and are not computed here. Each has the value that does nothing.
_LACKING: dict[str, object] = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "token_healing": False,
    **dict.fromkeys(("dola_layers", "constraints", "force_words_ids", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "watermarking_config")),
    **dict.fromkeys(("exponential_decay_length_penalty", "stop_strings", "max_time")),
}
_LACKING_IN_DRAWS = {"top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}


class Bans(NamedTuple):
    """The tokens that the settings rule out at each step, as in transformers."""

    always: frozenset[int] = frozenset()
    at_first: frozenset[int] = frozenset()
    too_early: frozenset[int] = frozenset()  # Until both of the next two are reached.
    least_drawn: int = 0
    least_length: int = 0
    phrases: tuple[list[int], ...] = ()  # Of two tokens or more.
    ngram: int = 0  # No run of this many tokens may come twice.

    @property
    def read_the_text(self) -> bool:
        return bool(self.phrases or self.ngram)

    def after(self, ids: list[int], length: int, drawn: int) -> set[int]:
        """Those besides `always`. `ids` may lag behind `length`, unless they `read_the_text`."""
        banned = set(() if drawn else self.at_first)
        if drawn < self.least_drawn or length < self.least_length:
            banned |= self.too_early
        banned.update(
            phrase[-1] for phrase in self.phrases if ids[1 - len(phrase) :] == phrase[:-1]
        )
        if self.ngram:
            size = self.ngram - 1
            last = ids[len(ids) - size :]
            banned.update(ids[n] for n in range(size, len(ids)) if ids[n - size : n] == last)
        return banned


class Sampling(NamedTuple):
    """One call's settings, checked."""

    config: ops.SamplingConfig  # Its seed is always 0, so that calls can share an op.
    seed: int
    repetition_penalty: float
    bans: Bans
    stops: frozenset[int]
    padding: Padding | None


def sampling_for(caller: str, model: LoadedModel, options: Options) -> Sampling:
    origin, ends = model.origin, model.config.end_token_ids
    file = origin.settings.get(GENERATION, {})
    # With no padding id of its own, a model is padded with its end token.
    named = file.get("pad_token_id"), getattr(model.config, "padding_id", None), *ends
    choices = Choices(caller, options, file)
    return choices.sampling(model.context.next_seed(), ends, padding_of(origin, named))


class Choices:
    """A call's keywords over the model's file. An error says which of the two was wrong."""

    def __init__(self, caller: str, options: Mapping[str, Any], file: Mapping[str, Any]) -> None:
        for key in options.keys() - {*Options.__annotations__, *_LACKING, *_LACKING_IN_DRAWS}:
            raise TypeError(
                f"{caller}: there is no option {key}; these are: "
                + ", ".join(Options.__annotations__)
            )
        self._caller, self._options, self._file = caller, options, file

    def sampling(self, next_seed: int, ends: Sequence[int], padding: Padding | None) -> Sampling:
        """`ends` and `padding` are the model's own."""
        config, given = self._config(), self._options.get("stop_ids")
        for key, neutral in (_LACKING | (_LACKING_IN_DRAWS if config.temperature else {})).items():
            if self._get(key) not in (None, neutral, [], {}):
                raise ValueError(
                    f"{self._name(key)} = {self._get(key)!r:.60} is not supported; "
                    f"pass {key}=None to do without it"
                )
        stops = frozenset(ends if given is None else self._ids("stop_ids", given))
        if "pad_token_id" in self._options:
            pad = self._get("pad_token_id")
            padding = None if pad is None else Padding(self._count("pad_token_id"), False)
        return Sampling(
            dataclasses.replace(config, seed=0),
            next_seed if config.seed is None else config.seed,
            self._penalty(),
            self._bans(stops),
            stops,
            padding and padding.beside([*ends, self._file.get("bos_token_id")]),
        )

    def _config(self) -> ops.SamplingConfig:
        """Only a keyword makes a call sample. The file then fills in the rest."""
        keys = "temperature", *_CUTS
        given = {key: self._options.get(key) for key in (*keys, "seed")}
        config = ops.SamplingConfig(**given)
        if not config.temperature:
            return ops.SamplingConfig(seed=config.seed)
        own = {key: self._file.get(key) for key in keys if key not in self._options}
        if given["temperature"] is None:
            own["temperature"] = self._file.get("temperature")
        own |= {key: None for key in ("top_k", "temperature") if own.get(key) == 0}  # 0 is "unset".
        with Settings({}, f"{self._caller}: {GENERATION}").explaining({}):
            return ops.SamplingConfig(**given | own)

    def _penalty(self) -> float:
        where, penalty = self._name("repetition_penalty"), self._get("repetition_penalty", 1)
        if isinstance(penalty, bool) or not isinstance(penalty, Real):
            raise TypeError(f"{where} must be a number, got {penalty!r}")
        overflows = isinstance(penalty, int) and abs(penalty) > sys.float_info.max
        if overflows or not 0 < float(penalty) < math.inf:
            raise ValueError(f"{where} must be above 0 and finite, got {penalty}; 1 is none")
        return float(penalty)

    def _bans(self, stops: frozenset[int]) -> Bans:
        """As in transformers, a stop is no bad word, and `min_new_tokens` hides `min_length`."""
        words = self._get("bad_words_ids", ())
        words = words if isinstance(words, Iterable) else [words]
        words = [self._ids("bad_words_ids", word, "lists of ") for word in words]
        always, at_first = (
            frozenset(self._ids(key, self._get(key, ())))
            for key in ("suppress_tokens", "begin_suppress_tokens")
        )
        least_drawn = self._count("min_new_tokens")
        least_length = self._count("min_length") if self._get("min_new_tokens") is None else 0
        return Bans(
            always | {word[0] for word in words if len(word) == 1 and word[0] not in stops},
            at_first,
            stops if least_drawn or least_length else frozenset(),
            least_drawn,
            least_length,
            tuple(word for word in words if len(word) > 1),
            self._count("no_repeat_ngram_size"),
        )

    def _get(self, key: str, default: object = None) -> Any:
        value = self._options.get(key, self._file.get(key))
        return default if value is None else value

    def _name(self, key: str) -> str:
        return f"{self._caller}: {key if key in self._options else f'{GENERATION}: {key}'}"

    def _count(self, key: str) -> int:
        return checked_count(self._name(key), self._get(key, 0))

    def _ids(self, key: str, value: object, nesting: str = "") -> list[int]:
        ids: list[Any] = list(value) if isinstance(value, Iterable) else [None]
        if not all(map(is_integer, ids)):
            raise TypeError(
                f"{self._name(key)} must be a list of {nesting}token ids, got {value!r:.60}"
            )
        return list(map(int, ids))
