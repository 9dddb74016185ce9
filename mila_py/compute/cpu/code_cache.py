"""Compiled kernels on disk.

Numba's own cache misses edits to a helper in another file, fails where no folder is writable, and
keeps an index that two processes can garble. This one has a file for each variant, named by a
hash of all that went into it, and does without the disk when it must.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import tempfile
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numba

from mila_py.compute.cpu.numba_internals import Cache, cache_root

_digests: dict[types.CodeType, bytes | None] = {}


def _digest_of(path: str | Path) -> bytes | None:
    try:
        return hashlib.sha256(Path(path).read_bytes()).digest()
    except OSError:
        return None


# What decides how any kernel compiles, although no kernel names it.
_COMPILER_FILES = "numba_internals.py", "launcher.py", "native.py", "language/[!_]*.py"
_BACK_END = [
    _digest_of(path)
    for pattern in _COMPILER_FILES
    for path in sorted(Path(__file__).parent.glob(pattern))
]


def note_source(function: Any) -> None:
    """Hash a function's file as it is on import, which is the text that will be compiled."""
    _digests[function.__code__] = _digest_of(function.__code__.co_filename)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def ingredients(value: Any, seen: set[int] | None = None) -> Iterator[object]:
    """The source hashes and constants that compiled code can reach from `value`; None if unread."""
    seen = set() if seen is None else seen
    value = getattr(value, "py_func", value)
    if isinstance(value, int | float | str | tuple):
        yield repr(value)
    elif hasattr(value, "tobytes") and not isinstance(value, type | types.ModuleType):
        yield value.tobytes()
    elif isinstance(value, type) and issubclass(value, tuple) and id(value) not in seen:
        seen.add(id(value))  # A NamedTuple, whose methods kernels may call.
        yield repr([getattr(value, name, None) for name in ("_fields", "_field_defaults")])
        for name, method in vars(value).items():
            if isinstance(method, types.FunctionType) and not name.startswith("_"):
                yield from ingredients(method, seen)
    elif isinstance(value, types.FunctionType) and id(value) not in seen:
        seen.add(id(value))
        if value.__code__ not in _digests:
            note_source(value)
        yield _digests[value.__code__]
        yield value.__qualname__
        names = list(_names(value.__code__))
        reached = [value.__globals__[name] for name in names if name in value.__globals__]
        for module in [found for found in reached if isinstance(found, types.ModuleType)]:
            reached += [vars(module)[name] for name in names if name in vars(module)]
        reached += [cell.cell_contents for cell in value.__closure__ or ()]
        for found in [*reached, *(value.__defaults__ or ())]:
            yield from ingredients(found, seen)


class CodeCache(Cache):
    """The files of `function` compiled as `variant`: one for each kind of processor."""

    def __init__(self, function: Any, variant: str) -> None:
        parts = list(ingredients(function))
        self._keeps = None not in parts  # Source typed at a prompt cannot be told from its edits.
        text = repr([parts, variant, _BACK_END, numba.__version__, sys.version])
        self.digest = hashlib.sha256(text.encode()).hexdigest()[:32]

    def _path(self, processor: str) -> Path:
        suffix = hashlib.sha256(processor.encode()).hexdigest()[:8]
        return Path(cache_root(), "cpu-kernels", f"{self.digest}-{suffix}")

    def read(self, processor: str) -> bytes | None:
        try:
            stored = self._path(processor).read_bytes()
        except OSError:
            return None
        checksum, payload = stored[:32], stored[32:]
        return payload if hashlib.sha256(payload).digest() == checksum else None

    def write(self, processor: str, payload: bytes) -> None:
        if not self._keeps:
            return
        path = self._path(processor)
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                draft = Path(folder, path.name)
                draft.write_bytes(hashlib.sha256(payload).digest() + payload)
                os.replace(draft, path)
