"""A recorded launch of either device, in a form that can be printed, hashed and compared."""

from __future__ import annotations

import functools
import inspect
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mila_py.compute.cuda.launcher import KernelLaunch


class Listing(NamedTuple):
    call: str  # Which variant of which kernel, on how many threads.
    words: Sequence[Any]  # Its arguments, with addresses for tensors.
    texts: Sequence[str] = ()
    ingredients: Sequence[str] = ()  # All that the compiled code depends on.


def of_cuda(launch: Any) -> Listing:
    if isinstance(launch, KernelLaunch):
        sizes = [size if len(size) > 1 else size[0] for size in (launch.blocks, launch.threads)]
        sizes += [launch.shared_bytes] if launch.shared_bytes else []
        call = f"{launch.expression}<<<{', '.join(map(str, sizes))}>>>"
        texts = [launch.source.text]
        return Listing(call, [value.item() for value in launch.values], texts, texts)
    if isinstance(launch, functools.partial):
        name, arguments = launch.args
        return Listing(name, [value for value in arguments if isinstance(value, int)])
    return Listing("a copy or fill by the CUDA runtime", ())


def of_cpu(launch: Any) -> Listing:
    from mila_py.compute.cpu.launcher import _entries

    key: Any = next(key for key, entry in list(_entries.items()) if entry.address == launch.entry)
    function, constants, kinds = key
    names = list(inspect.signature(function.py_func).parameters)[2:]
    arguments = [f"{name}={value}" for name, value in zip(names, constants, strict=False)]
    arguments += [f"{n}: {kind}" for n, kind in zip(names[len(constants) :], kinds, strict=True)]
    call = f"{function.__name__}(chunks={launch.chunks}, {', '.join(arguments)})"
    # The address tells apart two kernels of one name.
    return Listing(call, [str(launch.entry), *launch.words], *_cpu_source(function))


@functools.cache
def _cpu_source(function: Any) -> tuple[list[str], list[str]]:
    from mila_py.compute.cpu.code_cache import ingredients

    texts = [_text(reached) for reached in _inlined(function.py_func, set())]
    return texts, [repr([*ingredients(function), *texts])]


def _inlined(function: Any, seen: set[Any]) -> Iterator[Any]:
    """A kernel, then the compiled functions that it calls by name."""
    seen.add(function)
    yield function
    for name in function.__code__.co_names:
        callee = getattr(function.__globals__.get(name), "py_func", None)
        if callee is not None and callee not in seen:
            yield from _inlined(callee, seen)


def _text(function: Any) -> str:
    try:
        return textwrap.dedent(inspect.getsource(function))
    except OSError:  # Typed at a prompt.
        code = function.__code__
        return f"# {code.co_name} has no source file: {code.co_code.hex()} {code.co_consts}"
