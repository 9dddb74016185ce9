"""The decorators that make CPU kernels, their helpers and the primitives beneath them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core import types
from numba.extending import lower_builtin, overload_method, type_callable

from mila_py.compute.cpu.code_cache import note_source

Function = TypeVar("Function", bound=Callable[..., Any])

OPTIONS: dict[str, Any] = {
    # Division gives inf or NaN and does not raise, which would stop vectorisation.
    "error_model": "numpy",
    # Of the fast-math flags, only those under which NaN and infinity survive.
    "fastmath": {"reassoc", "contract"},
    # With no memory manager, a kernel that tries to allocate does not compile.
    "_nrt": False,
}
_NO_WRAPPERS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def inline(function: Function) -> Function:
    """A helper for kernels, compiled into each caller."""
    note_source(function)
    return cast(Function, numba.njit(forceinline=True, **_NO_WRAPPERS, **OPTIONS)(function))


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
            _inline_method(record, name, method)


def _inline_method(record: type, name: str, method: Any) -> None:
    note_source(method)

    @functools.wraps(method)  # Numba binds a call's arguments by this function's signature.
    def choose(self: Any, *arguments: Any, **named: Any) -> Any:
        return method if self.instance_class is record else None

    options = {"forceinline": True, **OPTIONS}
    overload_method(types.BaseNamedTuple, name, jit_options=options, strict=False)(choose)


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
