"""What is remembered of one conversation between its turns."""

import os
import threading
import weakref
from collections.abc import Generator

from mila_py.compute.checksum import checksum
from mila_py.compute.runtime.settable import Settable
from mila_py.models.generation import warm
from mila_py.models.generation.keys import Keys
from mila_py.models.generation_settings import Sampling
from mila_py.models.loaded import LoadedModel
from mila_py.models.parts import Parts, Watch
from mila_py.tensor.shape import checked_count


class KvCache(Settable):
    """The keys and values of one conversation, from `model.new_cache`.

    Give `model.stream` the whole conversation each time, with this as its `cache`. It computes only
    the tokens after those that the cache still holds. Memory is taken as the conversation grows.
    """

    def __init__(self, model: LoadedModel, length: int, *, remembers: bool = True) -> None:
        self._keys = Keys(1, of_conversation=remembers)
        length = min(checked_count("new_cache: length", length, 1), model.config._longest_sequence)
        self._model, self._length, self._lock = model, length, threading.Lock()
        self._decoder: warm.AnyDecoder | None = None  # Borrowed while a stream is open.
        self._parts: Parts | None = None  # Those that computed the keys.
        self._weights = ""  # The checksum of their weights.
        self._user: object = None  # The stream that the decoder is set for.
        _caches.add(self)

    @property
    def length(self) -> int:
        """The most tokens that the conversation may have. The model's limit bounds it."""
        return self._length

    @property
    def memory_size(self) -> int:
        """The bytes that it has taken on the device so far."""
        return self._keys.memory_size

    def clear(self) -> None:
        """Forget the conversation and free the memory. The cache can still be used."""
        with self._lock:
            self._forget()

    def _forget(self) -> None:
        old, self._user, self._decoder = self._keys, None, None
        self._keys = Keys(1, of_conversation=old.of_conversation)
        if old.length and getattr(warm.idle.get(self._model), "keys", None) is old:
            warm.idle.pop(self._model, None)  # It would keep them alive.

    __del__ = _forget

    def __repr__(self) -> str:
        return f"KvCache({len(self._keys.ids)} of {self._length} tokens)"

    def _continue(
        self, prompt: list[int], most: int, sampling: Sampling
    ) -> Generator[int, None, None]:
        """The tokens that follow `prompt`. Other streams may use the cache between two of them."""
        ids, this_stream = list(prompt), object()
        try:
            while True:
                with self._lock:
                    decoder = self._decoder if self._user is this_stream else None
                    self._user = None  # After an error, the decoder must be started again.
                    if decoder is None or self._watch.has_changed():
                        decoder = self._start(ids, most, sampling, len(ids) - len(prompt))
                    (token,) = decoder.draw()
                    self._keys.ids += ids[len(self._keys.ids) :]
                    self._user = this_stream
                ids.append(token)
                yield token
        finally:
            # It never waits: the collector may close a stream in the thread that has the lock.
            if self._lock.acquire(blocking=False):
                try:
                    if self._user is this_stream and (decoder := self._decoder):
                        self._user = self._decoder = None
                        warm.give_back(self._model, decoder)
                finally:
                    self._lock.release()

    def _start(self, ids: list[int], most: int, sampling: Sampling, drawn: int) -> warm.AnyDecoder:
        model, parts = self._model, self._parts
        if not (parts and parts.are_built_in and parts.are_those_of(model)):
            self._forget()
        decoder = self._decoder = self._decoder or warm.take(model, 1, self._length)
        self._parts, self._watch = decoder.parts, Watch(model, decoder.parts)
        keys = self._keys if self._keys.of_conversation else None  # Or else the decoder's own.
        if keys:
            if (weights := checksum(decoder.parts.weights)) != self._weights:
                keys.ids, self._weights = [], weights
            keys.keep_start_of(ids[:-1])  # The last token is always computed, for its logits.
        decoder.start([ids], most, sampling, drawn, keys)
        return decoder


def _free_after_fork() -> None:
    """The child has no thread that could release a lock, or finish what was begun under it."""
    for cache in _caches:
        if cache._lock.locked():
            cache._lock = threading.Lock()
            cache.clear()


_caches: weakref.WeakSet[KvCache] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_after_fork)
