"""Shapes: tuples of Python ints, whatever the caller wrote them as."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

Shape: TypeAlias = tuple[int, ...]
ShapeLike: TypeAlias = int | Sequence[int]


def is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def checked_count(where: str, count: int, least: int = 0) -> int:
    if not is_integer(count) or count < least:
        error = ValueError if is_integer(count) else TypeError
        raise error(f"{where} must be an int from {least} up, got {count!r}")
    return int(count)


def as_shape(value: Any, what: str = "shape", *, least: int = 0) -> Shape:
    """`value` as a shape whose sizes are all `least` or more. An int is a 1-D shape."""
    is_sequence = isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim)
    sizes = value if is_sequence else (value,)
    if not all(map(is_integer, sizes)):
        raise TypeError(f"{what} must be an int or a sequence of ints, got {value!r}")
    shape = tuple(map(int, sizes))
    if shape and min(shape) < least:
        raise ValueError(f"{what} must have sizes of at least {least}, got {shape}")
    return shape


def reshaped(shape: Shape, wanted: Any) -> Shape:
    """`wanted` as a shape of as many elements. One size may be -1."""
    sizes, count = as_shape(wanted, least=-1), math.prod(shape)
    known = math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) == 1 and known:
        sizes = tuple(count // known if size == -1 else size for size in sizes)
    if -1 in sizes or math.prod(sizes) != count:
        raise ValueError(f"cannot reshape {shape} to {wanted}")
    return sizes


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
