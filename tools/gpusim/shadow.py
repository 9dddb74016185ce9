"""Moves data in simulated memory and checks every access, in loops compiled by Numba.

A region is an allocation or a variable. Regions lie gigabytes apart (variables, a megabyte), so an
address names its region and an overrun never lands in a neighbour. Beside its data a region keeps
one "written" flag a byte, and cells that hold the stamps of the last write and of two reads. A cell
covers 16 bytes until a narrower access makes the caller split the region's cells.

A stamp is ``time << 26 | thread << 2 | kind``, so stamps compare in order of execution.

Numba's disk cache follows one file, so everything that the loops use is defined here.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

GENERIC, SHARED, LOCAL, PARAM, GLOBAL = range(5)

# A variable's address is its row of the region table, shifted. An allocation's is above every host
# address. Generic addresses of variables lie in the window `space << REGION_SHIFT`.
VARIABLE_SHIFT = 20
VARIABLE_ROWS = 1024
REGION_SHIFT = 35
REGION_BIAS = 1 << 13
REGION_ROWS = 1 << 17

TIME_SHIFT = 26
MAX_THREADS = 1 << 24
_PLAIN, _ATOMIC, _SWAP = range(3)

LOAD, LOAD_NONCOHERENT, LOAD_ATOMIC, COPY_FROM, STORE, STORE_ATOMIC, COPY_TO = range(7)
ADD, FLOAT_ADD, MIN, MAX, UMIN, UMAX, INC, DEC, AND, OR, XOR, EXCH, CAS = range(7, 20)

OK, SPLIT, UNMAPPED, OUTSIDE, MISALIGNED, UNWRITTEN, OTHER_DEVICE, RACE, STALE = range(9)

# Rows of `synced`, which has a column for each thread of the wave.
BARRIER, WHOLE_WARP, SOME_LANES, LANE_MASK, ACQUIRED = range(5)
# Rows of `released`, which has a column for each thread of the launch.
HORIZON, RELEASED_AT, EARLIER_HORIZON = range(3)

REGION = np.dtype(
    [
        (name, np.int64)
        for name in (
            *("space", "device", "base", "size"),
            "stride",  # between the copies that blocks or threads have of a variable
            *("data", "written", "cells"),  # host addresses
            "cell_shift",  # a cell covers 2 ** cell_shift bytes
            *("loaded", "stored"),
            "next",  # in the list of allocations that the launch has touched
        )
    ]
)
STATE = np.dtype(
    [
        (name, np.int64)
        for name in (
            "time",
            "start",  # the first stamp of the running operation
            "settled",  # every earlier stamp is ordered before the running operation
            "device",
            "first_thread",
            "block_lanes",  # the block's size, rounded up to whole warps
            "block_start",  # the first lane of the block that the loop has reached
            "touched",
            *("lane", "row", "address", "width", "other"),  # where a loop stopped
        )
    ]
)

_F = TypeVar("_F", bound=Callable[..., Any])


def _inlined(function: _F) -> _F:
    return cast(_F, numba.njit(_nrt=False, forceinline=True)(function))


def _pointer(element: Any) -> Any:
    def typer(context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), generate

    return intrinsic(typer)


_i8, _i16, _i32, _i64 = (_pointer(t) for t in (types.int8, types.int16, types.int32, types.int64))
_f32, _f64 = _pointer(types.float32), _pointer(types.float64)
_ALL_WRITTEN = -1


@_inlined
def _peek(address: int, size: int) -> Any:
    if size == 4:
        return np.int64(_i32(address)[0])
    if size == 8:
        return _i64(address)[0]
    return np.int64(_i16(address)[0]) if size == 2 else np.int64(_i8(address)[0])


@_inlined
def _poke(address: int, size: int, value: int) -> None:
    if size == 4:
        _i32(address)[0] = value
    elif size == 8:
        _i64(address)[0] = value
    elif size == 2:
        _i16(address)[0] = value
    else:
        _i8(address)[0] = value


@_inlined
def _thread(stamp: int) -> int:
    return (stamp >> 2) & (MAX_THREADS - 1)


@_inlined
def _ordered(stamp: int, lane: int, state: Any, order: Any) -> bool:
    """Whether the access with this stamp happens before the lane's present one."""
    if stamp < state.settled:
        return True
    synced, released, unordered = order
    if stamp < state.start:
        for i in range(unordered.shape[0]):
            if unordered[i, 0] <= stamp < unordered[i, 1]:
                return False
        return True
    thread = _thread(stamp)
    other = thread - state.first_thread
    if other == lane:
        return True
    if synced.shape[1] == 0:
        return False
    if other >> 5 == lane >> 5:
        if stamp < synced[WHOLE_WARP, lane]:
            return True
        if stamp < synced[SOME_LANES, lane] and synced[LANE_MASK, lane] >> (other & 31) & 1:
            return True
    if stamp < synced[BARRIER, lane] and 0 <= other - state.block_start < state.block_lanes:
        return True
    if released.shape[1] == 0:
        return False
    if stamp < released[EARLIER_HORIZON, thread]:
        return bool(stamp < synced[ACQUIRED, lane])
    return bool(
        stamp < released[HORIZON, thread]
        and released[RELEASED_AT, thread] <= synced[ACQUIRED, lane]
    )


@_inlined
def _record_read(cell: Any, stamp: int, mode: int, lane: int, state: Any, order: Any) -> int:
    """Stamps a cell. Returns the stamp of a write that races with this read, or zero."""
    write, first, second = cell[0], cell[1], cell[2]
    if write >= state.start and mode == LOAD_NONCOHERENT:
        return int(write)
    # A compare-and-swap loop starts with a plain read, whose staleness it tolerates.
    atomics = write & 3 != _PLAIN and stamp & 3 != _PLAIN
    allowed = write >= state.start and (atomics or write & 3 == _SWAP)
    if not allowed and not _ordered(write, lane, state, order):
        return int(write)
    if not _ordered(first, lane, state, order):
        # Of two unordered reads the farther is kept, since less can come to order it.
        thread = _thread(stamp)
        farther = abs(_thread(first) - thread) > abs(_thread(second) - thread)
        if (
            first < state.start
            or (farther and second >= state.start)
            or _ordered(second, lane, state, order)
        ):
            cell[2] = first
    cell[1] = stamp
    return 0


@_inlined
def _record_write(cell: Any, stamp: int, same: bool, lane: int, state: Any, order: Any) -> int:
    """Stamps a cell. Returns the stamp of an access that races with this write, or zero."""
    kind = stamp & 3
    for i in range(3):
        other = cell[i]
        if _ordered(other, lane, state, order):
            continue
        if other >= state.start:
            if (kind != _PLAIN and other & 3 != _PLAIN) or (kind == _SWAP and i > 0):
                continue
            # Threads that store the same value leave one result in any order.
            if same and i == 0 and other & 3 == _PLAIN:
                continue
        return int(other)
    cell[0] = stamp
    return 0


@_inlined
def _record(cell: Any, stamp: int, mode: int, same: bool, lane: int, state: Any, order: Any) -> int:
    if mode >= STORE:
        return _record_write(cell, stamp, same, lane, state, order)
    return _record_read(cell, stamp, mode, lane, state, order)


@_inlined
def _update(mode: int, target: int, size: int, operand: int, replacement: int) -> None:
    """An atomic's effect. The operands are given by their host addresses."""
    if mode == FLOAT_ADD:
        if size == 8:
            _f64(target)[0] += _f64(operand)[0]
        else:
            _f32(target)[0] += _f32(operand)[0]
        return
    old, new = _peek(target, size), _peek(operand, size)
    # Sign extension keeps the unsigned order of narrower values.
    below = np.uint64(old) < np.uint64(new)
    if mode == ADD:
        new += old
    elif mode == MIN:
        new = min(old, new)
    elif mode == MAX:
        new = max(old, new)
    elif mode == UMIN:
        new = old if below else new
    elif mode == UMAX:
        new = new if below else old
    elif mode == INC:
        new = old + 1 if below else 0
    elif mode == DEC:
        new = old - 1 if old != 0 and (below or old == new) else new
    elif mode == AND:
        new &= old
    elif mode == OR:
        new |= old
    elif mode == XOR:
        new ^= old
    elif mode == CAS:
        new = _peek(replacement, size) if old == new else old
    _poke(target, size, new)


@_inlined
def _stop(state: Any, code: int, lane: int, row: int, address: int, width: int) -> int:
    state.lane, state.row, state.address, state.width = lane, row, address, width
    return code


def _access(
    regions: Any,
    states: Any,
    synced: Any,
    released: Any,
    unordered: Any,
    active: Any,
    addresses: Any,
    values: Any,
    displacement: int,
    space: int,
    mode: int,
    size: int,
    count: int,
    first_lane: int,
) -> int:
    """One memory instruction for the active lanes, from `first_lane` on.

    `values` holds `count` rows of one element a lane. An atomic's rows are its operand, which its
    result replaces, and the value that a compare-and-swap stores.
    """
    state = states[0]
    order = (synced, released, unordered)
    lanes = active.size
    width = size * count
    kind = _PLAIN
    if mode in (LOAD_ATOMIC, STORE_ATOMIC) or mode >= ADD:
        kind = _SWAP if mode == CAS else _ATOMIC
    storing = mode in (STORE, STORE_ATOMIC)
    if first_lane == 0:
        state.time += 1
    first_stamp = state.time << TIME_SHIFT | state.first_thread << 2 | kind
    buffer: Any = np.int64(values.ctypes.data)
    block = state.block_start = 0
    for lane in range(first_lane, lanes):
        if not active[lane]:
            continue
        while lane >= state.block_start + state.block_lanes:
            block += 1
            state.block_start += state.block_lanes
        address = addresses[lane] + displacement
        where = space
        if space == GENERIC:
            where = address >> REGION_SHIFT
            if SHARED <= where <= PARAM:
                address -= where << REGION_SHIFT
            else:
                where = GLOBAL
        if where == GLOBAL:
            row = (address >> REGION_SHIFT) - REGION_BIAS
            known = VARIABLE_ROWS <= row < REGION_ROWS
        else:
            if where == SHARED:
                address &= 0xFFFFFFFF
            row = address >> VARIABLE_SHIFT
            known = 0 <= row < VARIABLE_ROWS
        if not known or regions[row].space != where:
            return _stop(state, UNMAPPED, lane, row if known else 0, address, width)
        region = regions[row]
        offset = address - region.base
        if offset < 0 or offset > region.size - width:
            return _stop(state, OUTSIDE, lane, row, address, width)
        if address & (width - 1):
            return _stop(state, MISALIGNED, lane, row, address, width)
        if where == GLOBAL:
            if region.device != state.device:
                return _stop(state, OTHER_DEVICE, lane, row, address, width)
        elif where == SHARED:
            offset += block * region.stride
        else:
            offset += lane * region.stride
        data, written = region.data + offset, region.written + offset
        value = buffer + lane * size
        if not storing and mode != EXCH:
            flags = _peek(written, min(width, 8))
            for word in range(1, width >> 3):
                flags &= _i64(written)[word]
            if flags != _ALL_WRITTEN:
                return _stop(state, UNWRITTEN, lane, row, address, width)

        if where != LOCAL and where != PARAM:
            shift = region.cell_shift
            if (width | offset) & ((1 << shift) - 1):
                return _stop(state, SPLIT, lane, row, address, width | offset)
            same = storing
            if storing:
                for k in range(count):
                    same &= _peek(data + k * size, size) == _peek(value + k * lanes * size, size)
            stamp = first_stamp + (lane << 2)
            cell = region.cells + 24 * (offset >> shift)
            for _ in range(width >> shift):
                state.other = _record(_i64(cell), stamp, mode, same, lane, state, order)
                if state.other:
                    stale = mode == LOAD_NONCOHERENT and state.other >= state.start
                    return _stop(state, STALE if stale else RACE, lane, row, address, width)
                cell += 24
            if kind != _PLAIN and not storing:
                synced[ACQUIRED, lane] = stamp
            if where == GLOBAL:
                if region.loaded == 0 and region.stored == 0:
                    region.next, state.touched = state.touched, row
                if not storing:
                    region.loaded += width
                if mode >= STORE:
                    region.stored += width

        if mode >= ADD:
            old = _peek(data, size)
            _update(mode, data, size, value, value + lanes * size)
            _poke(written, size, _ALL_WRITTEN)
            _poke(value, size, old)
        elif storing:
            for k in range(count):
                _poke(data + k * size, size, _peek(value + k * lanes * size, size))
                _poke(written + k * size, size, _ALL_WRITTEN)
        else:
            for k in range(count):
                _poke(value + k * lanes * size, size, _peek(data + k * size, size))
    return OK


def _touch(
    regions: Any,
    states: Any,
    synced: Any,
    released: Any,
    unordered: Any,
    row: int,
    offsets: Any,
    length: int,
    mode: int,
    first_worker: int,
) -> int:
    """Checks and stamps runs of bytes for a copy or a library call, which moves the data itself.

    Each row of `offsets` belongs to one worker, and workers race with each other like threads.
    """
    state, region = states[0], regions[row]
    order = (synced, released, unordered)
    state.time += 1
    shift = region.cell_shift
    for i in range(offsets.shape[0]):
        worker = first_worker + i
        stamp = state.time << TIME_SHIFT | worker << 2
        for offset in offsets[i]:
            written = _i8(region.written + offset)
            if mode == STORE:
                for byte in range(length):
                    written[byte] = _ALL_WRITTEN
            elif mode == LOAD:
                flags = _ALL_WRITTEN
                for byte in range(length):
                    flags &= written[byte]
                if flags != _ALL_WRITTEN:
                    return _stop(state, UNWRITTEN, worker, row, region.base + offset, length)
            for index in range(offset >> shift, ((offset + length - 1) >> shift) + 1):
                cell = _i64(region.cells + 24 * index)
                state.other = _record(cell, stamp, mode, False, worker, state, order)
                if state.other:
                    address = region.base + (index << shift)
                    return _stop(state, RACE, worker, row, address, 1 << shift)
    return OK


def _entry_point(function: Callable[..., int], *arguments: Any) -> Callable[..., int]:
    """Compiles a loop, and skips the dispatcher, which costs more than a small access."""
    table = types.int64[:, ::1]
    shared = (numba.from_dtype(REGION)[::1], numba.from_dtype(STATE)[::1], table, table, table)
    dispatcher = numba.njit(cache=True, _nrt=False, error_model="numpy")(function)
    return cast(Callable[..., int], dispatcher.compile((*shared, *arguments)))


_INT = types.int64
access = _entry_point(_access, types.boolean[::1], _INT[::1], types.uint8[::1], *[_INT] * 6)
touch = _entry_point(_touch, _INT, _INT[:, ::1], _INT, _INT, _INT)
