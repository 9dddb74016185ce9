"""Conversion between number formats."""

from collections.abc import Callable

import numpy as np

from ..memory import Array
from ..ptx.decoding import DTYPES, FLOATS, INTEGERS, Decoder, Registers, Step, instruction
from ..ptx.syntax import type_bits
from ..wave import Wave
from .formats import ROUNDINGS, flush, narrow, saturate, two_sum, widen

Convert = Callable[[Array], Array]
_NUMBERS = (*INTEGERS, *FLOATS)
_TO_INTEGRAL: dict[str, Convert] = {
    "rni": np.rint,
    "rzi": np.trunc,
    "rmi": np.floor,
    "rpi": np.ceil,
}


@instruction("cvt")
def _convert(d: Decoder) -> Step:
    to, source = d.choice(_NUMBERS), d.choice(_NUMBERS)
    if to.endswith("x2"):
        pair = _between_floats(d, to, source)
        return d.compute(lambda high, low: pair(np.stack((low, high), 1).ravel()), source, source)
    if source in INTEGERS:
        convert = _between_integers(d, to) if to in INTEGERS else _from_integer(d, to, source)
    else:
        convert = _to_integer(d, to, source) if to in INTEGERS else _between_floats(d, to, source)
    d.expect(2)
    extend = d.widener(d.operands[0], to)
    if extend is None and d.bits(d.operands[1], source) == type_bits(source):
        return d.compute(convert, source)
    read, out = d.reader(d.operands[1], source), d.result(d.operands[0])

    def step(r: Registers, wave: Wave) -> None:
        value = convert(read(r))
        r[out] = extend(value) if extend else value

    return step


def _between_integers(d: Decoder, to: str) -> Convert:
    if not d.flag("sat"):
        bits = DTYPES["s" + to[1:]]
        return lambda a: a.astype(bits)
    limits = np.iinfo(DTYPES[to])

    def clamp(a: Array) -> Array:
        own = np.iinfo(a.dtype)
        result: Array = a.clip(max(own.min, limits.min), min(own.max, limits.max))
        return result.astype(DTYPES[to])

    return clamp


def _from_integer(d: Decoder, to: str, source: str) -> Convert:
    rounding = d.choice(ROUNDINGS)
    d.flag("ftz")  # no integer is subnormal
    if rounding == "rn" and to in ("f32", "f64"):
        return lambda a: a.astype(DTYPES[to])
    if type_bits(source) < 64:
        return lambda a: narrow(a.astype(np.float64), to, rounding)

    def convert(a: Array) -> Array:
        value, error = two_sum((a >> 32 << 32).astype(np.float64), (a & 0xFFFFFFFF).astype(float))
        return narrow(value, to, rounding, error)

    return convert


def _to_integer(d: Decoder, to: str, source: str) -> Convert:
    integral, ftz = _TO_INTEGRAL[d.choice(_TO_INTEGRAL)], d.flag("ftz") and source == "f32"
    d.flag("sat")  # these conversions always saturate
    dtype = DTYPES[to]
    limits = np.iinfo(dtype)
    lowest, highest = dtype.type(limits.min), dtype.type(limits.max)
    # PTX gives zero for NaN, except that a 64-bit source or result gives the top bit alone.
    top_bit = np.array(1 << limits.bits - 1, f"u{dtype.itemsize}").view(dtype)
    for_nan = top_bit if source == "f64" or limits.bits == 64 else dtype.type(0)

    def convert(a: Array) -> Array:
        value = integral(flush(a) if ftz else widen(a, source))
        result = value.astype(dtype)
        fits = (value >= float(limits.min)) & (value < float(limits.max + 1))
        if fits.all():
            return result
        clamped = np.where(value != value, for_nan, np.where(value < 0, lowest, highest))
        return np.where(fits, result, clamped)

    return convert


def _between_floats(d: Decoder, to: str, source: str) -> Convert:
    integral = d.option(_TO_INTEGRAL)
    rounding = d.option(ROUNDINGS) or "rn"
    ftz, clamp, relu = d.flag("ftz"), d.flag("sat"), d.flag("relu")

    def convert(a: Array) -> Array:
        value = flush(a) if ftz and source == "f32" else widen(a, source)
        if integral:
            value = _TO_INTEGRAL[integral](value)
        if clamp:
            value = saturate(value)
        if relu:
            value = np.maximum(value, 0)
        value = narrow(value, to, rounding)
        return flush(value) if ftz and to == "f32" else value

    return convert
