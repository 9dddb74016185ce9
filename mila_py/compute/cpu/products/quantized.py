"""How CPU kernels read a quantised matrix. `ops/common/quantization.py` describes the format."""

from __future__ import annotations

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from mila_py.compute.cpu.language.jit import inline, inline_methods, primitive
from mila_py.compute.cpu.language.simd import (
    I32,
    LANES,
    Lanes,
    first_lanes,
    kernel_only,
    to_floats,
    vector_of,
    where,
)
from mila_py.compute.cpu.language.simd import WORDS as WORD_LANES
from mila_py.compute.cpu.language.spans import Span, address_of, span_at, store
from mila_py.compute.cpu.language.storage import widen
from mila_py.compute.cpu.products.packing import Matrix, pack_panels, round_up
from mila_py.compute.cpu.products.tiles import LINE, TILE_COLUMNS, prefetch_line
from mila_py.tensor import TensorDataType

GROUP_WORDS = 4
_I8, _I16 = ir.IntType(8), ir.IntType(16)


def _bytes(address: int) -> Lanes:
    """`LANES` bytes, each in a word of its own."""
    kernel_only()


def _nibbles(address: int) -> Lanes:
    """`LANES` half bytes, the low half first, each in a word of its own."""
    kernel_only()


def _scale(address: int) -> float:
    """An FP16 number."""
    kernel_only()


def _load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _repeat(builder: Any, vector: Any) -> Any:
    times = LANES // vector.type.count
    order = vector_of(I32)([lane // times for lane in range(LANES)])
    return builder.shuffle_vector(vector, vector, order)


@primitive(_bytes, lambda address: WORD_LANES, (types.int64,))
def _emit_bytes(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.zext(_load(builder, values[0], vector_of(_I8)), vector_of(I32))


@primitive(_nibbles, lambda address: WORD_LANES, (types.int64,))
def _emit_nibbles(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    words = _repeat(builder, _load(builder, values[0], ir.VectorType(I32, LANES // 8)))
    shifts = vector_of(I32)([4 * (lane % 8) for lane in range(LANES)])
    return builder.and_(builder.lshr(words, shifts), vector_of(I32)(15))


@primitive(_scale, lambda address: types.float32, (types.int64,))
def _emit_scale(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return widen(builder, _load(builder, values[0], _I16), TensorDataType.FP16)


class QuantizedMatrix(NamedTuple):
    """Rows of `width` weights of `bits` bits, which lie `pitch` bytes apart from `address` on.

    If `transposed`, `pack` takes them as columns.
    """

    address: int
    pitch: int
    width: int
    bits: int
    transposed: int

    def code_words(self) -> int:
        """In a row, before its scales."""
        return (self.width * self.bits + 127 >> 7) * GROUP_WORDS

    def load(self, row: int, column: int) -> Lanes:
        """Weights from `column` on, a multiple of `LANES`. Those past the row's end are 0."""
        codes = self.address + row * self.pitch
        scales = codes + 4 * self.code_words()
        if self.bits == 4:
            return to_floats(_nibbles(codes + (column >> 1)) - 8) * _scale(
                scales + 2 * (column >> 5)
            )
        values, at = to_floats(_bytes(codes + column) - 128), scales + 2 * (column >> 4)
        if LANES == 16:
            return values * _scale(at)
        values *= where(first_lanes(16), _scale(at), _scale(at + 2))
        # Past a row's last group lie its scales, which are no codes.
        return where(first_lanes(self.width - column), values, 0.0)

    def widen_row(self, row: int, column: int, count: int, target: Span, to: int) -> None:
        """Write `count` weights from `column` on, and the rest of their last vector."""
        for i in range(0, count, LANES):
            store(target, to + i, LANES, self.load(row, column + i))

    def prefetch_row(self, row: int) -> None:
        for at in range(0, self.pitch, LINE):
            prefetch_line(self.address + row * self.pitch + at)

    def pack(self, top: int, left: int, rows: int, columns: int, target: Span, slab: Span) -> None:
        """As `Matrix.pack`."""
        if self.transposed:
            pitch = round_up(rows, LANES)
            for j in range(0, columns, TILE_COLUMNS):
                count = min(TILE_COLUMNS, columns - j)
                for i in range(count):
                    self.prefetch_row(left + j + i + TILE_COLUMNS)
                    self.widen_row(left + j + i, top, rows, slab, i * pitch)
                panel = span_at(target, address_of(target, j * rows), 0)
                pack_panels(Matrix(slab, 0, pitch, 1), rows, count, panel)
        else:
            for i in range(rows):
                self.prefetch_row(top + i + 8)
                for j in range(0, columns, TILE_COLUMNS):
                    count, to = min(TILE_COLUMNS, columns - j), j * rows + i * TILE_COLUMNS
                    self.widen_row(top + i, left + j, count, target, to)


inline_methods(QuantizedMatrix)


@inline
def quantized_matrix(
    words: Span, rows: int, width: int, bits: int, transposed: int = 0
) -> QuantizedMatrix:
    return QuantizedMatrix(address_of(words, 0), 4 * (len(words) // rows), width, bits, transposed)
