"""How a CPU kernel sees a tensor: flat, read as FP32 and rounded when written.

One kernel body therefore serves every storage type. Offsets are 64-bit and are not checked.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from mila_py.compute.cpu.language.jit import inline, primitive
from mila_py.compute.cpu.language.simd import (
    FLOATS,
    I32,
    IS_AMD,
    IS_X86,
    LANES,
    WORDS,
    Lanes,
    call_llvm,
    first_lanes_mask,
    kernel_only,
    vector_of,
)
from mila_py.compute.cpu.language.storage import STORED, narrow, widen
from mila_py.tensor import TensorDataType

_I64 = ir.IntType(64)
_CACHE_LINE = 64
#: A result of this many bytes, with the inputs that made it, outgrows the cache of most machines.
STREAMING_BYTES = 32 << 20
# How far ahead of a result's stores its lines are claimed: about the latency of the last cache.
_WRITE_AHEAD = 1024


class Span:
    """A tensor's elements: `span[i]`, `len(span)`, and false if it is empty or was None."""

    if TYPE_CHECKING:

        def __getitem__(self, index: int) -> Any: ...
        def __setitem__(self, index: int, value: float) -> None: ...
        def __len__(self) -> int: ...


class SpanType(types.Type):  # type: ignore[misc]
    def __init__(self, storage: TensorDataType) -> None:
        self.storage = storage
        self.scalar = types.float32 if storage.is_floating else types.int32
        self.lanes = FLOATS if storage.is_floating else WORDS
        super().__init__(f"span_{storage}")


@register_model(SpanType)
class _SpanModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: SpanType) -> None:
        super().__init__(manager, kind, [("data", types.voidptr), ("size", types.int64)])


def pack_span(context: Any, builder: Any, kind: SpanType, address: Any, size: Any) -> Any:
    span = context.get_value_type(kind)(ir.Undefined)
    pointer = builder.inttoptr(address, context.get_value_type(types.voidptr))
    return builder.insert_value(builder.insert_value(span, pointer, 0), size, 1)


def load(span: Span, offset: int, count: int) -> Lanes:
    """A vector from `offset` on. Only the first `count` lanes are read; the others are 0."""
    kernel_only()


def store(span: Span, offset: int, count: int, value: Lanes) -> None:
    """Write the first `count` lanes from `offset` on."""
    kernel_only()


def store_result(span: Span, offset: int, count: int, value: Lanes) -> None:
    """As `store`, and faster, for a run of ascending writes that this launch does not read back.

    A result too large for the cache goes straight to memory, which spares reading what it replaces.
    """
    kernel_only()


def prefetch(span: Span, offset: int) -> None:
    """Start fetching the vector at `offset`. Any offset is safe."""
    kernel_only()


def address_of(span: Span, offset: int) -> int:
    """Where an element lies, for a library call."""
    kernel_only()


def span_at(like: Span, address: int, size: int) -> Span:
    """`size` elements of the same type as `like`'s, at an address."""
    kernel_only()


@inline
def share(total: int, chunk: int, chunks: int) -> tuple[int, int]:
    """This chunk's start and stop among `total` items."""
    return total * chunk // chunks, total * (chunk + 1) // chunks


@inline
def share_vectors(total: int, chunk: int, chunks: int) -> tuple[int, int]:
    """As `share`, cut at whole vectors: loop over `range(start, stop, LANES)`."""
    first, last = share((total + LANES - 1) // LANES, chunk, chunks)
    return first * LANES, min(last * LANES, total)


@inline
def my_scratch(scratch: Span, chunk: int, chunks: int) -> Span:
    """This chunk's equal part of `scratch`."""
    size = len(scratch) // chunks
    return span_at(scratch, address_of(scratch, chunk * size), size)


def _integer(context: Any, builder: Any, signature: Any, values: Any, position: int) -> Any:
    return context.cast(builder, values[position], signature.args[position], types.int64)


def _element(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """A pointer to the element that the first two arguments name."""
    stored = STORED[signature.args[0].storage]
    data = builder.bitcast(builder.extract_value(values[0], 0), stored.as_pointer())
    return builder.gep(data, [_integer(context, builder, signature, values, 1)])


def _whole_or_part(builder: Any, count: Any) -> Any:
    return builder.if_else(builder.icmp_signed(">=", count, _I64(LANES)), likely=True)


def _masked(action: str, vector: Any) -> str:
    return f"llvm.masked.{action}.v{LANES}{vector.element.intrinsic_name}.p0"


def _if_span(span: Any, result: Any, *offsets: Any) -> Any:
    fits = isinstance(span, SpanType) and all(isinstance(n, types.Integer) for n in offsets)
    return result(span) if fits else None


_AT = (SpanType, types.Integer)


@primitive(load, lambda s, i, n: _if_span(s, lambda s: s.lanes, i, n), (*_AT, types.Integer))
def _load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    storage = signature.args[0].storage
    vector = vector_of(STORED[storage])
    pointer = builder.bitcast(_element(context, builder, signature, values), vector.as_pointer())
    count = _integer(context, builder, signature, values, 2)
    with _whole_or_part(builder, count) as (whole, part):
        with whole:
            sources = [(builder.load(pointer, align=storage.itemsize), builder.block)]
        with part:
            arguments = pointer, I32(1), first_lanes_mask(builder, count), vector(None)
            loaded = call_llvm(builder, _masked("load", vector), vector, *arguments)
            sources.append((loaded, builder.block))
    stored = builder.phi(vector)
    for source in sources:
        stored.add_incoming(*source)
    return widen(builder, stored, storage)


def _store_type(span: Any, offset: Any, count: Any, value: Any) -> Any:
    return _if_span(span, lambda s: types.none if value == s.lanes else None, offset, count)


@primitive(store, _store_type, (*_AT, types.Integer, types.Any))
def _store(context: Any, builder: Any, signature: Any, values: Any, result: bool = False) -> Any:
    storage = signature.args[0].storage
    value = narrow(builder, values[3], storage)
    element = _element(context, builder, signature, values)
    pointer = builder.bitcast(element, value.type.as_pointer())
    count = _integer(context, builder, signature, values, 2)
    with _whole_or_part(builder, count) as (whole, part):
        with whole:
            if result and IS_X86:
                _stream_or_store(builder, values[0], storage, value, pointer)
            else:
                builder.store(value, pointer, align=storage.itemsize)
        with part:
            arguments = value, pointer, I32(1), first_lanes_mask(builder, count)
            call_llvm(builder, _masked("store", value.type), ir.VoidType(), *arguments)
    return context.get_dummy_value()


@primitive(store_result, _store_type, (*_AT, types.Integer, types.Any))
def _store_result(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return _store(context, builder, signature, values, result=True)


def _stream_or_store(
    builder: Any, span: Any, storage: TensorDataType, value: Any, pointer: Any
) -> None:
    alignment = min(_CACHE_LINE, LANES * storage.itemsize)
    least = _I64(STREAMING_BYTES // storage.itemsize)
    large = builder.icmp_signed(">=", builder.extract_value(span, 1), least)
    past = builder.and_(builder.ptrtoint(pointer, _I64), _I64(alignment - 1))
    aligned = builder.icmp_signed("==", past, _I64(0))
    with builder.if_else(builder.and_(large, aligned)) as (streamed, cached):
        with streamed:
            # Other threads see such a store only after the fence that ends each chunk.
            hint = builder.module.add_metadata([I32(1)])
            builder.store(value, pointer, align=alignment).set_metadata("nontemporal", hint)
        with cached:
            _fetch(builder, pointer, storage, ahead=_WRITE_AHEAD, to_write=True)
            builder.store(value, pointer, align=storage.itemsize)


def _fetch(
    builder: Any, pointer: Any, storage: TensorDataType, ahead: int = 0, to_write: bool = False
) -> None:
    """Into the first-level cache to write. To read, Intel's cores are faster with the second."""
    start = builder.bitcast(pointer, ir.IntType(8).as_pointer())
    for line in range(ahead, ahead + LANES * storage.itemsize, _CACHE_LINE):
        hints = I32(int(to_write)), I32(3 if to_write or IS_AMD else 2), I32(1)
        call_llvm(
            builder, "llvm.prefetch.p0", ir.VoidType(), builder.gep(start, [_I64(line)]), *hints
        )


@primitive(prefetch, lambda s, i: _if_span(s, lambda s: types.none, i), _AT)
def _prefetch(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    _fetch(builder, _element(context, builder, signature, values), signature.args[0].storage)
    return context.get_dummy_value()


@primitive(address_of, lambda s, i: _if_span(s, lambda s: types.int64, i), _AT)
def _address_of(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.ptrtoint(_element(context, builder, signature, values), _I64)


@primitive(span_at, lambda s, a, n: _if_span(s, lambda s: s, a, n), (*_AT, types.Integer))
def _span_at(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    address, size = (_integer(context, builder, signature, values, n) for n in (1, 2))
    return pack_span(context, builder, signature.return_type, address, size)


@primitive(operator.getitem, lambda s, i: _if_span(s, lambda s: s.scalar, i), _AT)
def _get_item(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    stored = builder.load(_element(context, builder, signature, values))
    return widen(builder, stored, signature.args[0].storage)


@primitive(
    operator.setitem,
    lambda s, i, v: _if_span(s, lambda s: types.none if isinstance(v, types.Number) else None, i),
    (*_AT, types.Number),
)
def _set_item(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    span = signature.args[0]
    value = context.cast(builder, values[2], signature.args[2], span.scalar)
    pointer = _element(context, builder, signature, values)
    builder.store(narrow(builder, value, span.storage), pointer)
    return context.get_dummy_value()


@primitive(len, lambda s: _if_span(s, lambda s: types.int64), (SpanType,))
def _length(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.extract_value(values[0], 1)


@primitive(bool, lambda s: _if_span(s, lambda s: types.boolean), (SpanType,))
def _truth(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.icmp_signed("!=", builder.extract_value(values[0], 1), _I64(0))
