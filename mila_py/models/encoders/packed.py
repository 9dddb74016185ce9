"""An encoder whose products do no work on padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from mila_py import nn, ops
from mila_py.compute.op.sequence import treats_tokens_alone
from mila_py.compute.op.tensor_checks import check_tensor
from mila_py.compute.runtime.recording import refuse_in_capture
from mila_py.models.encoders.rows import Limits, Lists, Row, Rows
from mila_py.models.encoders.tables import TokenTypeOp
from mila_py.models.parts import Parts, copy_of, is_built_in, ops_of
from mila_py.nn.describing import describe
from mila_py.tensor import Shape, Tensor
from mila_py.tensor.shape import ShapeLike, as_shape

# Each new shape is checked and planned once, so a batch's tokens are rounded up to this.
_LEAST_STEP = 16


class PackedEncoder(nn.Sequential):
    """An encoder's twin for rows of uneven lengths. `Encoder.packed()` makes one.

    Build it for (rows, tokens in the longest row), and pass `feed(rows)` to `forward` and
    `backward`. Its parts see one row, in which each of the batch's rows is a document.
    """

    _limits: Limits
    _last_feed: object = None
    _rows = 0  # Of the last feed.

    @classmethod
    def _of(cls, encoder: nn.Sequential, limits: Limits, *, pools_early: bool) -> Self:
        if path := mixer_in(encoder):
            raise ValueError(
                f"Encoder.packed: {path} may mix tokens, and would be given those of all rows as "
                "one list; if it treats each token alone, give its class takes_pieces = True"
            )
        parts = {name: copy_of(part) for name, part in encoder.own_parts().items()}
        if pools_early and Parts(encoder).are_built_in:
            _pool_before_last_mlp(parts)
        twin = cls(**parts)
        for name, layer in twin["blocks"].named_layers().items():
            if isinstance(layer.op, ops.AttentionOp):  # Checkpoints have its draws under this name.
                twin["blocks"][name] = nn.Sequential(padded=layer)
        twin._limits = limits
        return twin

    def build(self, input_shape: ShapeLike, **options: Any) -> None:
        """For up to (rows, tokens in a row). The options are those of any component."""
        room = as_shape(input_shape, "PackedEncoder.build: input_shape", least=1)
        if len(room) != 2:
            raise ValueError(f"PackedEncoder.build: input_shape must be (rows, tokens), got {room}")
        ctx, shape = self.context, (1, room[0] * room[1])
        self._room, self._ids = room, ctx.zeros(shape, "int32")
        # They are bound once, so that graphs of all shapes stay valid.
        self._documents, self._length = ctx.zeros(shape, "int32"), ctx.zeros(1, "int32")
        self._types = ctx.zeros(shape, "int32")
        self._skipped = ctx.zeros(room[0], "int32") if self._limits.skips_prompts else None
        bind_marks(self, self._types, self._skipped)
        self.set_documents(self._documents, room[0], longest=room[1])
        super().set_lengths(self._length)
        super().build(shape, **options)
        output = describe(self, shape).output
        self._output_grad = ctx.empty(output.shape, output.dtype)

    def output_shape(self, input_shape: ShapeLike) -> Shape:
        return (as_shape(input_shape)[0], *super().output_shape((1, 1))[1:])

    def forward(self, x: Tensor) -> Tensor:
        """A vector for each row of the last `feed`."""
        return super().forward(self._fed(x))[: self._rows]

    def backward(self, x: Tensor, output_grad: Tensor, *, input_grad: bool = True) -> None:
        ids, rows, padded = self._fed(x), self._rows, self._output_grad
        where, given = "PackedEncoder.backward", padded[:rows]
        check_tensor(where, "output_grad", output_grad, self.context, [given.dtype], given.shape)
        if rows < self._room[0]:  # Pooling gives the rows that it was built for.
            given.copy_from(output_grad)
            padded[rows:].fill(0)
        super().backward(ids, padded if rows < self._room[0] else output_grad)

    def set_lengths(self, lengths: Tensor | None) -> None:
        raise TypeError("PackedEncoder: feed sets the lengths; give padded ids to the Encoder")

    def _fed(self, x: Tensor) -> Tensor:
        check_tensor("PackedEncoder", "x", x, self.context)
        if not (self._rows and x.address == self._ids.address):
            raise ValueError("PackedEncoder: x must be what its last feed(rows) gave")
        return x

    def feed(self, rows: Lists, types: Lists | None = None) -> Tensor:
        """Put a batch on the device. Gives the ids to pass on, which are good until the next feed.

        A row longer than the encoder's `max_seq_length` is cut, and keeps its last id.
        `types` has each token's type, which is otherwise 0.
        """
        caller, limits = "PackedEncoder.feed", self._limits
        refuse_in_capture(f"{caller}()")
        given = Rows(caller, rows, types, limits)
        batch = [given[n] for n in range(len(given))]
        lengths = [len(row.ids) for row in batch]
        if not self.is_built:
            raise RuntimeError(f"{caller}: call build((rows, tokens)) first")
        shape = len(batch), max(lengths, default=0)
        if not batch or shape[0] > self._room[0] or shape[1] > self._room[1]:
            raise ValueError(
                f"{caller}: it was built for 1 to {self._room[0]} rows of up to {self._room[1]} "
                f"tokens, got {shape[0]} rows of up to {shape[1]}"
            )
        if not all(lengths):
            raise ValueError(f"{caller}: each row must have a token")
        self._last_feed = this_feed = object()

        def check() -> None:
            if self._last_feed is not this_feed:
                raise RuntimeError(
                    f"{caller}: a later feed has overwritten these ids; put both sides of the "
                    "pairs in one batch, or give each side its own encoder.packed()"
                )

        # Eight sizes to an octave, so that few graphs serve all batches.
        step = max(_LEAST_STEP, 1 << sum(lengths).bit_length() >> 4)
        return self._feed(batch, step).lent(check)

    def _feed(self, rows: Sequence[Row], step: int = _LEAST_STEP) -> Tensor:
        numbers = np.repeat(np.arange(len(rows)), [len(row.ids) for row in rows])
        count, room = len(numbers), self._ids.size
        ids = np.zeros((1, min(-(-count // step) * step, room)), np.int32)
        documents = np.full((1, room), len(rows), np.int32)
        types = np.zeros_like(documents)
        ids[0, :count] = np.concatenate([row.ids for row in rows])
        types[0, :count] = np.concatenate([row.types for row in rows])
        documents[0, :count] = numbers
        fed = self._ids.reshape(room)[: ids.size].reshape(ids.shape)
        fed.copy_from(ids)
        self._documents.copy_from(documents)
        self._types.copy_from(types)
        if self._skipped:
            self._skipped[: len(rows)].copy_from([row.skipped for row in rows])
        self._length.copy_from([count])
        self._rows = len(rows)
        return fed


def _pool_before_last_mlp(parts: dict[str, Any]) -> None:
    """If pooling reads one token, the last MLP needs no other. Parameters keep their names."""
    names, pooling = list(parts), getattr(parts["pool"], "op", None)
    if not (isinstance(pooling, ops.PoolingOp) and pooling.picks_one_token):
        return
    if names[1:3] != ["blocks", "pool"] or type(parts["blocks"]) is not nn.Sequential:
        return
    last = parts["blocks"][-1]
    if list(last.own_parts())[-2:] == ["mlp", "mlp_norm"] and all(
        map(treats_tokens_alone, ops_of(last[-2:]))
    ):
        inner = {**last[:-2].own_parts(), "pool": parts.pop("pool"), **last[-2:].own_parts()}
        parts["blocks"][-1] = nn.Sequential(**inner)


def type_tables(encoder: nn.Sequential) -> list[TokenTypeOp]:
    return [op for op in ops_of(encoder) if isinstance(op, TokenTypeOp)]


def bind_marks(encoder: nn.Sequential, types: Tensor, skipped: Tensor | None) -> None:
    """What a batch of `Row`s has beside its ids."""
    for table in type_tables(encoder):
        table.set_token_types(types)
    if skipped:
        poolings = [op for op in ops_of(encoder) if isinstance(op, ops.PoolingOp)]
        if not (poolings and all(map(is_built_in, poolings))):
            raise ValueError("the model has include_prompt = false, which only PoolingOp follows")
        for op in poolings:
            op.set_skipped(skipped)


def mixer_in(encoder: nn.Sequential) -> str | None:
    """The name of a layer that needs each row's tokens apart."""
    for path, layer in encoder.named_layers().items():
        if not (getattr(layer.op, "takes_documents", False) or treats_tokens_alone(layer.op)):
            return path
    return None
