"""Comparison, classification and selection."""

from collections.abc import Callable

import numpy as np

from ..memory import Array
from ..ptx.decoding import DTYPES, FLOATS, INTEGERS, Decoder, Registers, Step, instruction
from ..wave import Wave
from .formats import flush, flusher, narrow, widen

Test = Callable[[Array, Array], Array]
_NUMBERS = (*INTEGERS, *FLOATS)
_ORDERED: dict[str, Test] = {
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_INTEGER_TESTS: dict[str, Test] = _ORDERED | {
    "ne": np.not_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
}
_FLOAT_TESTS: dict[str, Test] = _ORDERED | {
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_COMBINE: dict[str, Test] = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}


def _test(d: Decoder, t: str) -> Test:
    if t in INTEGERS:
        return _INTEGER_TESTS[d.choice(_INTEGER_TESTS)]
    test = _FLOAT_TESTS[d.choice(_FLOAT_TESTS)]
    if d.flag("ftz"):
        to_zero = flusher(t)
        return lambda a, b: test(to_zero(widen(a, t)), to_zero(widen(b, t)))
    return lambda a, b: test(widen(a, t), widen(b, t))


@instruction("setp")
def _set_predicate(d: Decoder) -> Step:
    t = d.choice(_NUMBERS)
    test, how = _test(d, t), d.option(_COMBINE)
    results = d.operands[0]
    if how is None and isinstance(results, str) and not t.endswith("x2"):
        return d.compute(test, t, t)
    d.expect(4 if how else 3)
    a, b = (d.reader(operand, t) for operand in d.operands[1:3])
    c = d.reader(d.operands[3] if how else "1", "pred")
    outs = [d.result(name) for name in (results if isinstance(results, list) else [results])]
    combine = _COMBINE[how or "and"]

    def step(r: Registers, wave: Wave) -> None:
        holds, other = test(a(r), b(r)), c(r)
        pair = (holds[::2], holds[1::2]) if t.endswith("x2") else (holds, ~holds)
        for out, value in zip(outs, pair, strict=False):
            r[out] = combine(value, other)

    return step


@instruction("set")
def _set(d: Decoder) -> Step:
    result, t = d.choice(_NUMBERS), d.choice(_NUMBERS)
    test = _test(d, t)
    if result in FLOATS:
        return d.compute(lambda a, b: narrow(test(a, b).astype(np.float32), result), t, t)
    element = DTYPES["s16" if t.endswith("x2") else "s" + result[1:]]
    return d.compute(lambda a, b: (-test(a, b).astype(element)).view(DTYPES[result]), t, t)


def _choose(a: Array, b: Array, condition: Array) -> Array:
    return np.where(condition, a, b)


@instruction("selp")
def _select(d: Decoder) -> Step:
    t = d.choice(_NUMBERS)
    return d.compute(_choose, t, t, "pred")


@instruction("slct")
def _select_by_sign(d: Decoder) -> Step:
    t, condition, ftz = d.choice(_NUMBERS), d.choice(("s32", "f32")), d.flag("ftz")
    return d.compute(lambda a, b, c: _choose(a, b, (flush(c) if ftz else c) >= 0), t, t, condition)


def _is_subnormal(a: Array) -> Array:
    result: Array = (a != 0) & (np.abs(a) < np.finfo(a.dtype).smallest_normal)
    return result


_CLASSES: dict[str, Callable[[Array], Array]] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda a: a == a,
    "notanumber": np.isnan,
    "normal": lambda a: np.isfinite(a) & ~_is_subnormal(a),  # PTX counts zero as normal
    "subnormal": _is_subnormal,
}


@instruction("testp")
def _classify(d: Decoder) -> Step:
    return d.compute(_CLASSES[d.choice(_CLASSES)], d.choice(("f32", "f64")))
