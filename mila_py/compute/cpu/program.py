"""Runs a list of launches in one native call, without the GIL.

Results depend on the number of chunks and never on which thread ran one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import types

from mila_py.compute.cpu.code_cache import CodeCache
from mila_py.compute.cpu.launcher import Launch
from mila_py.compute.cpu.native import read_word
from mila_py.compute.cpu.numba_internals import compile_python_function
from mila_py.compute.cpu.thread_pool import (
    ARGUMENTS,
    COUNT,
    ENTRY,
    most_threads,
    run_launch,
    shared_pool,
)
from mila_py.compute.runtime.compiling import compiling
from mila_py.compute.runtime.recording import Program

# A table is 64-bit words: these, then the launches. An entry of 0 ends it.
_POOL, _THREADS, _LAUNCHES = range(3)


def _walk(table: int) -> None:
    launch = table + 8 * _LAUNCHES
    while read_word(launch, ENTRY):
        run_launch(read_word(table, _POOL), launch, read_word(table, _THREADS))
        launch += 8 * (ARGUMENTS + read_word(launch, COUNT))


@functools.cache
def _native() -> tuple[Callable[[int], None], int]:
    """`_walk` for Python to call, and the pool."""
    with compiling():
        walk = compile_python_function(_walk, (types.int64,), CodeCache(_walk, ""), nogil=True)
        return walk, shared_pool()


def compile_program(launches: Sequence[Launch], threads: int) -> Program:
    walk, pool = _native()
    words = [pool, min(threads, most_threads())]
    for entry, chunks, packed in launches:
        words += entry, chunks, len(packed), *packed
    table = np.array([*words, 0], np.int64)
    program: Any = functools.partial(walk, table.ctypes.data)
    program.table = table  # Its address is valid as long as the program.
    run: Program = program
    return run
