"""Barriers and the instructions that a warp executes together.

The scheduler holds threads back until all that take part have arrived, so `wave.active` here is
made of whole blocks, or of all the living lanes of each member mask.
"""

from collections.abc import Callable

import numpy as np

from .. import lanes
from ..errors import DivergenceError, UnsupportedError
from ..memory import Array
from ..ordering import WARP
from ..ptx.decoding import Collective, Decoder, Registers, Step, instruction
from ..wave import MAX_LANES, Wave

_LANE_BITS = np.tile(1 << np.arange(WARP), MAX_LANES // WARP).astype(np.int32)
_SHUFFLES = {
    "up": lanes.SHUFFLE_UP,
    "down": lanes.SHUFFLE_DOWN,
    "bfly": lanes.SHUFFLE_XOR,
    "idx": lanes.SHUFFLE_INDEX,
}


def ballot(predicate: Array) -> Array:
    """For each lane, the bits of the predicate across its warp."""
    return np.packbits(predicate, bitorder="little").view(np.int32).repeat(WARP)


def _warp_wide(d: Decoder, run: Callable[[Registers, Wave, Array], None]) -> Collective:
    """`run` is given each lane's member mask, which is the last operand."""
    d.choice(("sync",))
    read = d.reader(d.operands[-1], "b32")

    def step(r: Registers, wave: Wave) -> None:
        members = read(r)
        outsiders = wave.active & (members & _LANE_BITS[: wave.lanes] == 0)
        if outsiders.any():
            who = wave.blame(int(outsiders.argmax()), d.text)
            raise DivergenceError(f"{who}: the thread is not in its own member mask")
        run(r, wave, members)
        wave.ordering.exchange(wave.active)

    return Collective(step, d.source(d.operands[-1], "b32"))


@instruction("bar", "barrier")
def _barrier(d: Decoder) -> Collective:
    if d.flag("warp"):
        return _warp_wide(
            d,
            lambda r, wave, mask: wave.ordering.warp_barrier(wave.active, mask, wave.memory.now()),
        )
    d.flag("cta")
    d.flag("aligned")

    def synchronise(r: Registers, wave: Wave) -> None:
        wave.ordering.barrier(wave.active, wave.memory.now())

    reduces = d.choice(("sync", "red")) == "red"
    if len(d.operands) != (3 if reduces else 1):
        raise UnsupportedError("barriers for part of a block are not simulated")
    if not reduces:
        return Collective(synchronise)
    how = d.choice(("popc", "and", "or"))
    d.choice(("u32", "pred"))
    read, out = d.reader(d.operands[2], "pred"), d.result(d.operands[0])

    def reduce(r: Registers, wave: Wave) -> None:
        synchronise(r, wave)
        launch = wave.launch
        count = (read(r) & wave.active).reshape(-1, launch.block_lanes).sum(1, dtype=np.int32)
        result = {"popc": count, "and": count == launch.block_threads, "or": count > 0}[how]
        r[out] = result.repeat(launch.block_lanes)

    return Collective(reduce)


@instruction("shfl")
def _shuffle(d: Decoder) -> Collective:
    d.choice(("sync",))
    d.choice(("b32",))
    d.expect(5)
    mode, results = _SHUFFLES[d.choice(_SHUFFLES)], d.operands[0]
    out, flag = (
        d.result(name) for name in (results if isinstance(results, list) else [results, "_"])
    )
    a, b, c, members = (d.reader(operand, "b32") for operand in d.operands[1:])

    def step(r: Registers, wave: Wave) -> None:
        values, in_range = np.empty(wave.lanes, np.int32), np.zeros(wave.lanes, np.bool_)
        lane = lanes.shuffle(values, in_range, a(r), b(r), c(r), members(r), wave.active, mode)
        if lane >= 0:
            raise DivergenceError(
                f"{wave.blame(lane, d.text)}: the thread, or the lane that it reads, has exited,"
                " does not exist or is not in the member mask"
            )
        r[out], r[flag] = values, in_range
        wave.ordering.exchange(wave.active)

    return Collective(step, d.source(d.operands[4], "b32"))


@instruction("vote")
def _vote(d: Decoder) -> Collective:
    how = d.choice(("all", "any", "uni", "ballot"))
    d.choice(("pred", "b32"))
    d.expect(3)
    read, out = d.reader(d.operands[1], "pred"), d.result(d.operands[0])

    def run(r: Registers, wave: Wave, members: Array) -> None:
        voters = ballot(wave.active) & members
        ayes = ballot(read(r)) & voters
        if how == "ballot":
            r[out] = ayes
        elif how == "any":
            r[out] = ayes != 0
        else:
            r[out] = (ayes == voters) | ((ayes == 0) & (how == "uni"))

    return _warp_wide(d, run)


def _peers(values: Array, wave: Wave, members: Array) -> tuple[Array, Array]:
    """For each lane, the values across its warp and which of them take part."""
    taking_part = (ballot(wave.active) & members)[:, None] & _LANE_BITS[:WARP] != 0
    return values.reshape(-1, WARP).repeat(WARP, axis=0), taking_part


@instruction("match")
def _match(d: Decoder) -> Collective:
    d.choice(("any",))
    d.expect(3)
    read, out = d.reader(d.operands[1], d.choice(("b32", "b64"))), d.result(d.operands[0])

    def run(r: Registers, wave: Wave, members: Array) -> None:
        values, taking_part = _peers(read(r), wave, members)
        equal = taking_part & (values == read(r)[:, None])
        r[out] = np.packbits(equal.ravel(), bitorder="little").view(np.int32)

    return _warp_wide(d, run)


_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@instruction("redux")
def _reduce(d: Decoder) -> Collective:
    how = d.choice(_REDUCTIONS)
    d.expect(3)
    read, out = d.reader(d.operands[1], d.choice(("b32", "s32", "u32"))), d.result(d.operands[0])

    def run(r: Registers, wave: Wave, members: Array) -> None:
        values, taking_part = _peers(read(r), wave, members)
        neutral = 0 if how in ("add", "xor") else read(r)[:, None]
        r[out] = _REDUCTIONS[how].reduce(np.where(taking_part, values, neutral), 1, values.dtype)

    return _warp_wide(d, run)


@instruction("activemask")
def _active_mask(d: Decoder) -> Step:
    d.choice(("b32",))
    out = d.result(d.operands[0])

    def step(r: Registers, wave: Wave) -> None:
        r[out] = ballot(wave.active)

    return step
