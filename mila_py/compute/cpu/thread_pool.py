"""The worker threads, and how a launch's chunks are shared with them.

Each worker watches a mailbox. A caller posts a share of the chunks to each worker that is free,
runs a share itself, and takes back every share that has not been started. So it never waits for a
worker that is asleep, busy with another caller or lost in a fork.

Numba's own pools are not used. Its TBB layer spends about 20 µs on a launch, where this one spends
under 1. Its other layers abort when two threads call in, or after a fork.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from typing import Any

import numba
from numba import types

from mila_py.compute.cpu.code_cache import CodeCache
from mila_py.compute.cpu.language.jit import routine
from mila_py.compute.cpu.native import (
    call,
    finish_stores,
    float_mode,
    pause,
    read_word,
    replace_word,
    set_float_mode,
    write_word,
)
from mila_py.compute.cpu.numba_internals import compile_c_function

#: A launch is 64-bit words: these, and then the `COUNT` words of its kernel's arguments.
ENTRY, CHUNKS, COUNT, ARGUMENTS = range(4)

_SPACING = 128  # Bytes for each mailbox. Cores fetch cache lines in pairs.
# The pool opens with the number of mailboxes and the addresses of some C functions.
_WORKERS, _SERVE, _START_THREAD, _NEW_LOCK, _ACQUIRE, _RELEASE, _YIELD = range(7)
# The mailboxes follow.
_STATE, _SHARE, _SHARES, _FLOAT_MODE, _POOL, _LOCK = range(6)
# A state is one of the first four, or the address of a launch plus one of the last two.
_UNBORN, _IDLE, _ASLEEP, _RESERVED, _POSTED, _TAKEN = range(6)
# A thread that waits offers its core to others after each `_PAUSES`. A worker sleeps after
# `_ROUNDS` of those, about 0.2 ms, which outlasts the Python between two calls.
_PAUSES, _ROUNDS = 64, 128


@routine
def _run_share(launch: int, share: int, shares: int) -> None:
    chunk, chunks = share, read_word(launch, CHUNKS)
    while chunk < chunks:
        call(read_word(launch, ENTRY), (launch + 8 * ARGUMENTS, chunk, chunks))
        chunk += shares
    finish_stores()


@routine
def _wait(pool: int, turn: int) -> None:
    pause()
    if turn % _PAUSES == _PAUSES - 1:
        call(read_word(pool, _YIELD), (0,))


def _serve(box: int) -> None:
    """A worker's whole life. It sleeps by acquiring a lock that it already holds."""
    pool, turn = read_word(box, _POOL), 0
    while True:
        state = read_word(box, _STATE)
        launch = state & ~7
        if state == launch + _POSTED and replace_word(box, _STATE, state, launch + _TAKEN):
            set_float_mode(read_word(box, _FLOAT_MODE))
            _run_share(launch, read_word(box, _SHARE), read_word(box, _SHARES))
            write_word(box, _STATE, _IDLE)
            turn = 0
        elif turn >= _PAUSES * _ROUNDS and replace_word(box, _STATE, _IDLE, _ASLEEP):
            call(read_word(pool, _ACQUIRE), (read_word(box, _LOCK), 1))
            turn = 0
        else:
            _wait(pool, turn)
            turn += 1


@routine
def _post(pool: int, box: int, launch: int, share: int, shares: int) -> bool:
    """Offer a share to a worker, starting or waking it if need be. False if it is not free."""
    state = read_word(box, _STATE)
    if state >= _RESERVED or not replace_word(box, _STATE, state, _RESERVED):
        return False
    write_word(box, _SHARE, share)
    write_word(box, _SHARES, shares)
    write_word(box, _FLOAT_MODE, float_mode())
    if state == _UNBORN:
        lock = call(read_word(pool, _NEW_LOCK), (0,))
        call(read_word(pool, _ACQUIRE), (lock, 1))
        write_word(box, _LOCK, lock)
        write_word(box, _POOL, pool)
        # If no thread can be started, its shares are all taken back.
        call(read_word(pool, _START_THREAD), (read_word(pool, _SERVE), box))
    write_word(box, _STATE, launch + _POSTED)
    if state == _ASLEEP:
        call(read_word(pool, _RELEASE), (read_word(box, _LOCK),))
    return True


@routine
def run_launch(pool: int, launch: int, threads: int) -> None:
    """Run every chunk, on up to `threads` threads."""
    shares, posted = min(threads, read_word(launch, CHUNKS)), 1
    first = end = pool + _SPACING
    while posted < shares and end < first + _SPACING * read_word(pool, _WORKERS):
        posted += _post(pool, end, launch, posted, shares)
        end += _SPACING
    _run_share(launch, 0, shares)
    while posted < shares:
        _run_share(launch, posted, shares)
        posted += 1
    for box in range(first, end, _SPACING):
        offer = launch + _POSTED
        if read_word(box, _STATE) == offer and replace_word(box, _STATE, offer, _RESERVED):
            share = read_word(box, _SHARE)
            write_word(box, _STATE, _IDLE)
            _run_share(launch, share, shares)
    for box in range(first, end, _SPACING):
        turn = 0
        while read_word(box, _STATE) == launch + _TAKEN:
            _wait(pool, turn)
            turn += 1


def most_threads() -> int:
    """The caller and all the workers: `NUMBA_NUM_THREADS`, or else one for each usable core."""
    return int(numba.config.NUMBA_NUM_THREADS)


@functools.cache
def shared_pool() -> int:
    """The address of the process's pool. Call it within `compiling()`.

    Its memory is never freed, since workers may still be watching it as Python exits.
    """
    python, workers = ctypes.pythonapi, most_threads() - 1
    allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
    pool: int = allocate(_address(python.PyMem_RawCalloc))(workers + 2, _SPACING)
    pool += -pool % _SPACING
    if sys.platform == "win32":
        give_way = ctypes.windll.kernel32.SwitchToThread
    else:
        give_way = ctypes.CDLL(None).sched_yield
    functions = (
        python.PyThread_start_new_thread,
        python.PyThread_allocate_lock,
        python.PyThread_acquire_lock,
        python.PyThread_release_lock,
        give_way,
    )
    header = [workers, _compiled_serve().address, *map(_address, functions)]
    (ctypes.c_int64 * len(header)).from_address(pool)[:] = header
    if hasattr(os, "register_at_fork"):  # A child has no workers, and starts its own.
        os.register_at_fork(
            after_in_child=lambda: ctypes.memset(pool + _SPACING, 0, workers * _SPACING)
        )
    return pool


@functools.cache
def _compiled_serve() -> Any:
    return compile_c_function(_serve, types.void(types.int64), CodeCache(_serve, ""))


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
