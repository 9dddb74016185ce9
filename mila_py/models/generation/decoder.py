"""A copy of a model that reads prompts into a KV cache, and then draws one token at a time."""

from collections.abc import Callable
from typing import cast

import numpy as np

from mila_py import ops
from mila_py.compute import Graph, RuntimeMode, SequenceOperation
from mila_py.models import parts
from mila_py.models.generation.keys import Keys
from mila_py.models.generation.picker import Picker
from mila_py.models.generation_settings import Sampling
from mila_py.models.loaded import LoadedModel
from mila_py.ops.sampling.between_tokens import advance
from mila_py.tensor import DeviceType, Tensor
from mila_py.tensor.shape import power_of_two, round_up

_CPU, _CUDA, _INFERENCE = DeviceType.CPU, DeviceType.CUDA, RuntimeMode.INFERENCE
# These count the tokens of all rows together.
_PIECE_TOKENS = {_CPU: 1024, _CUDA: 2048}  # A GPU widens each quantised weight once a piece.
_PIECE_STEP = {_CPU: 8, _CUDA: 128}  # Each width is captured once, so a piece is padded to these.
_CACHE_STEP = 256  # The KV cache is a multiple of this, and the buffers hold at least as many.

_LEAST_PIECE = 16  # However small a window is.
_MOST_GRAPHS = 24
# Rows that have ended leave once only this share goes on, since that takes a new capture.
_GOING_SHARE = {_CPU: 3 / 4, _CUDA: 1 / 2}


class Decoder:
    """A model's weights with other buffers, for `batch` rows. It is of use only if `is_exact`.

    A user's op that keeps a cache of its own cannot grow it, so that holds `most` tokens a row.
    """

    def __init__(self, model: LoadedModel, batch: int, most: int) -> None:
        self.context = ctx = model.context
        self.batch, self.parts, self._device = batch, parts.Parts(model), ctx.device.type
        self._body, self._head = parts.copy_of(model[:-1]), parts.copy_of(model[-1])
        placed = [op for op in parts.ops_of(self._body) if isinstance(op, SequenceOperation)]
        self._attention = [op for op in placed if isinstance(op, ops.AttentionOp)]
        self._has_users_cache = any(getattr(op, "takes_pieces", False) for op in placed)
        self._limit = most if self._has_users_cache else model.config._longest_sequence
        self._going_share = 0 if self._has_users_cache else _GOING_SHARE[self._device]
        self._widest = min(self._widest_piece(), self._limit)

        self._graphs: dict[object, tuple[Graph, Tensor]] = {}  # With their results, oldest first.
        self._width = self._capacity = 0  # A row's tokens in the buffers, and in the bound cache.
        self._build(_LEAST_PIECE)
        self._head.build(self._body.output_shape((batch, 1)), runtime_mode=_INFERENCE)
        # The head sees only the last token, and has no cache.
        alone = all(map(parts.treats_tokens_alone, parts.ops_of(self._head)))
        built = (self._body, batch, self._width), (self._head, batch, 1)
        self.is_exact = alone and all(parts.takes_pieces(*each) for each in built)
        self._tokens = ctx.empty((batch, 1), "int32")
        self._lengths, self._positions = ctx.zeros(batch, "int32"), ctx.zeros(batch, "int32")
        self._body.set_lengths(self._lengths)
        self._body.set_positions(self._positions)

        # A user's op may report errors that only a wait for the whole device collects.
        self._runs_ahead = self._device is _CUDA and self.parts.are_built_in
        self.keys = Keys(batch)
        self._picker: Picker | None = None
        self._last_hidden: Tensor | None = None
        self._position, self._most = 0, most  # That of the longest row's next token, and its bound.
        self._going = batch  # The rows whose length is not 0.

    @property
    def memory_size(self) -> int:
        return self._bytes + (self._picker.memory_size if self._picker else 0)

    def start(
        self, rows: list[list[int]], most: int, sampling: Sampling, drawn: int, keys: Keys | None
    ) -> None:
        """Read the prompts, longest first, and pick a token. `drawn` counts earlier draws.

        At most `most` tokens of a row go through the model. What `keys` hold is not read again.
        """
        if keys is None:
            is_reusable = self.keys.rows == self.batch and not self.keys.of_conversation
            keys = self.keys if is_reusable else Keys(self.batch)
        if keys is not self.keys:
            self.keys, self._capacity = keys, 0
        self._position, self._most, self._going = len(rows[0]), most, self.batch
        kept = len(keys.ids)
        self._build(self._position - kept)
        self._make_room(self._position)
        keys.written = max(self._position, keys.written if kept else 0)
        for first in range(kept, self._position, self._widest):
            self._read_piece(rows, first)
        self._lengths.fill(1)
        self._positions.copy_from([len(row) for row in rows])
        logits = self._run("head", lambda: self._head.forward(cast(Tensor, self._last_hidden)))
        if self._picker is None or not self._picker.serves(sampling):
            self._picker = None
            self._picker = Picker(logits, self._tokens, sampling, self._runs_ahead)
        self._picker.start(rows, drawn, sampling.seed)
        self._picker.pick(logits)

    def draw(self) -> list[int]:
        """The next token of each row that has not ended. Only these leave the device."""
        picker = cast(Picker, self._picker)
        some_ended = len(picker.going) < self._going
        if some_ended and len(picker.going) <= self._going_share * self.keys.rows:
            self._drop_ended_rows(picker)
        if not picker.unread:
            self._step(picker)
        # Until they are dropped, ended rows read no keys. This comes after the step, which a GPU
        # may or may not have had already, so that both ways give the same bits.
        if some_ended:
            self._lengths.copy_from(np.isin(np.arange(self.batch), picker.going).astype(np.int32))
            self._going = len(picker.going)
        # A GPU gets the next step before the host waits for this one, unless that needs set-up.
        is_ready = picker.runs_ahead and self.keys.rows in self._graphs
        if is_ready and self._position < min(self._most, self._capacity):
            self._step(picker)
        return picker.read()

    def _step(self, picker: Picker) -> None:
        """Feed the tokens that were picked last, and pick the next."""
        self._position += 1
        self._make_room(self._position)
        self.keys.written = max(self.keys.written, self._position)
        picker.pick(self._run(self.keys.rows, self._launch_step))

    def _launch_step(self) -> Tensor:
        logits: Tensor = self._head.forward(self._body.forward(self._tokens[: self.keys.rows]))
        advance(self._positions)
        return logits

    def _drop_ended_rows(self, picker: Picker) -> None:
        """A step that ran ahead is taken again, so that the draws do not depend on it."""
        rows = [picker.rows[n] for n in picker.going]
        self.keys.keep_rows(picker.going)
        picker.start(rows, picker.drawn, picker.seed)
        self._position = len(rows[0]) - 1
        self._positions[: len(rows)].copy_from([len(row) - 1 for row in rows])
        self._lengths.fill(1)

    def _read_piece(self, rows: list[list[int]], first: int) -> None:
        """Store the tokens from `first` on. Of a row that ends here, keep the last hidden state."""
        pieces = [row[first : first + self._widest] for row in rows]
        lengths = [len(piece) for piece in pieces]
        width = round_up(lengths[0], max(1, _PIECE_STEP[self._device] // self.batch))
        width = min(width, power_of_two(lengths[0]), self._widest)
        # Rows that have been read to their end are left out, a quarter of the batch at a time.
        quarter = self.batch if self._has_users_cache else -(-self.batch // 4)
        height = min(self.batch, round_up(sum(map(bool, lengths)), quarter))
        ids, padded = self._ids[: height * width], np.zeros((height, width), np.int32)
        for n, piece in enumerate(pieces[:height]):
            padded[n, : len(piece)] = piece
        ids.copy_from(padded.ravel())
        self._lengths.copy_from(lengths)
        self._positions.copy_from([min(first, len(row)) for row in rows])
        hidden = self._run(padded.shape, lambda: self._body.forward(ids.reshape(height, width)))
        hidden = hidden.reshape(height * width, 1, -1)
        if self._last_hidden is None:
            self._last_hidden = self.context.empty((self.batch, *hidden.shape[1:]), hidden.dtype)
        for n, row in enumerate(rows):
            if first < len(row) <= first + self._widest:
                last = n * width + lengths[n] - 1
                self._last_hidden[n : n + 1].copy_from(hidden[last : last + 1])

    def _run(self, key: object, launch: Callable[[], Tensor]) -> Tensor:
        """Replay the graph of `launch`. To freeze a parameter rebinds ops, and so outdates it."""
        found = self._graphs.pop(key, None)
        if found is None or not found[0].replay_if_current():
            results: list[Tensor] = []
            graph = self.context.capture(lambda: results.append(launch()))
            graph.replay()
            found = graph, results[0]
            if len(self._graphs) >= _MOST_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
        self._graphs[key] = found
        return found[1]

    def _widest_piece(self) -> int:
        """A rolling cache holds its window and one piece, so a piece is no wider than a window.

        But on a GPU, widening a quantised weight more often would cost more than that memory.
        """
        widest = max(1, _PIECE_TOKENS[self._device] // self.batch)
        if self._device is _CUDA and not all(w.dtype.is_floating for w in self.parts.weights):
            return widest
        windows = [op.config.window or 0 for op in self._attention if op.config.rolling_cache]
        return min([widest, *(max(_LEAST_PIECE, window) for window in windows)])

    def _build(self, tokens: int) -> None:
        """Make the buffers wide enough to read this many tokens a row."""
        width = min(power_of_two(max(tokens, _CACHE_STEP // self.batch)), self._widest)
        if width > self._width:
            self._graphs, self._width, self._capacity = {}, 0, 0
            length = self._limit if self._has_users_cache else 1  # Attention's gives way to `keys`.
            self._body.build((self.batch, width), runtime_mode=_INFERENCE, cache_length=length)
            self._ids = self.context.empty(self.batch * width, "int32")
            self._width = width

    def _make_room(self, tokens: int) -> None:
        """Bind a cache that holds this many tokens a row."""
        if tokens <= self._capacity:
            return
        length, step = self.keys.length, max(1, _CACHE_STEP // self.batch)
        if tokens > length:
            length = round_up(min(self._most, max(tokens + step // 2, 2 * length)), step)
        self._graphs, self._capacity = {}, 0  # The graphs would keep every layer's old cache alive.
        self.keys.lend(self._attention, min(length, self._limit), self._widest)
        self._bytes = sum(map(parts.bytes_beside_weights, (self._body, self._head)))
        self._capacity = self.keys.length
