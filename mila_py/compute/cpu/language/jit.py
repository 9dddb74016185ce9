"""The decorators that make CPU kernels, their helpers and the primitives beneath them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.extending import lower_builtin, overload, type_callable

from mila_py.compute.cpu.code_cache import note_source
from mila_py.compute.cpu.numba_internals import HELPER_OPTIONS, overload_record_method

Function = TypeVar("Function", bound=Callable[..., Any])


def inline(function: Function) -> Function:
    """A helper for kernels, compiled into each caller."""
    note_source(function)
    return cast(Function, numba.njit(**HELPER_OPTIONS)(function))


def routine(function: Function) -> Function:
    """A helper that is compiled once, where `inline` would be for each caller and each literal."""
    return routine_if(lambda *kinds, **named: True)(function)


def routine_if(is_needed: Callable[..., bool]) -> Callable[[Function], Function]:
    """As `routine`, if `is_needed` says so of the arguments' types. Else a call does nothing."""

    def register(function: Function) -> Function:
        note_source(function)

        @overload(function, jit_options=HELPER_OPTIONS | {"forceinline": False}, strict=False)
        def choose(*kinds: Any, **named: Any) -> Any:
            return function if is_needed(*kinds, **named) else _nothing

        return function

    return register


def _nothing(*arguments: Any) -> None:
    pass


def cpu_kernel(function: Function) -> Function:
    """A kernel `(chunk, chunks, ...)`, called once for each chunk, on any thread.

    It is launched by `ctx.kernel(function).launch(chunks, ...)`. Tensors arrive as `Span`s, None
    as an empty `Span`, ints as int64 and floats as float32.
    """
    return inline(function)


def inline_methods(record: type) -> None:
    """Make the methods of a NamedTuple class callable in kernels."""
    for name, method in vars(record).items():
        if callable(method) and not name.startswith("_"):
            note_source(method)
            overload_record_method(record, name, method)


def primitive(
    function: Any, result: Callable[..., Any], *patterns: tuple[Any, ...]
) -> Callable[[Function], Function]:
    """Give `function` a meaning in kernels by emitting LLVM IR, which costs no compilation.

    `result` maps the arguments' types to the result's, or to None to decline. The decorated
    emitter serves every call whose types fit one of `patterns`.
    """

    def register(emit: Function) -> Function:
        type_callable(function)(lambda typing_context: result)
        for pattern in patterns:
            lower_builtin(function, *pattern)(emit)
        return emit

    return register
