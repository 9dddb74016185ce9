"""Turns an instruction's modifiers and operands into register slots, once.

An instruction is added by registering a function that takes a `Decoder` and returns a `Step`. A
modifier that the function does not take is an error, so nothing is ignored by accident.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import UnsupportedError
from ..memory import Array
from ..wave import Wave, constant
from .flow import CARRY
from .syntax import Address, Body, Instruction, Operand, literal_bits, type_bits

# A register holds an array of its own width, in whichever dtype produced it.
Registers = list[Array]
Step = Callable[[Registers, Wave], None]
DType = np.dtype[Any]

INTEGERS = tuple(kind + bits for kind in "bsu" for bits in ("8", "16", "32", "64"))
FLOATS = ("f16", "bf16", "f16x2", "bf16x2", "f32", "f64")
TYPES = (*INTEGERS, *FLOATS, "pred")

# Bit types are signed because most integer instructions are, which saves views. Half-precision
# values are kept as their bits.
DTYPES: dict[str, DType] = {
    **{
        name: np.dtype(f"{'u' if name[0] == 'u' else 'i'}{int(name[1:]) // 8}") for name in INTEGERS
    },
    **{name: np.dtype(f"i{type_bits(name) // 8}") for name in FLOATS[:4]},
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    "pred": np.dtype(np.bool_),
}
_UNDEFINED = 0x7FF7_DEAD_7FF7_DEAD  # a NaN as a float or a double, and wild as an index


class RegisterFile:
    """Assigns slots to a kernel's registers and literals."""

    def __init__(self, body: Body, lasting: set[str], addresses: dict[str, int]) -> None:
        self.body = body
        self.addresses = addresses
        self.bits = body.register_bits | {CARRY: 1}
        self.initial: list[Array] = []
        self._slots: dict[object, int] = {}
        self._lasting = lasting
        self._spare: list[int] = []

    def slot(self, name: str) -> int:
        if name not in self._slots:
            if self._spare and name not in self._lasting:
                self._slots[name] = self._spare.pop()
            else:
                bits = self.bits.get(name, 32)
                dtype = DTYPES["pred" if bits == 1 else f"b{bits}"]
                self._add(name, constant(_UNDEFINED % (1 << bits), dtype))
        return self._slots[name]

    def literal(self, bits: int, dtype: DType) -> int:
        if (bits, dtype) not in self._slots:
            self._add((bits, dtype), constant(bits, dtype))
        return self._slots[bits, dtype]

    def retire(self, name: str) -> None:
        """Frees the slot of a register that lives within one block, so that its array is freed."""
        if name not in self._lasting and name in self._slots:
            self._spare.append(self._slots.pop(name))

    def _add(self, key: object, initial: Array) -> None:
        self._slots[key] = len(self.initial)
        self.initial.append(initial)


Source = tuple[int, DType]


@dataclass
class Collective:
    """A step that waits for its block, or with `members`, for those lanes of its warp."""

    step: Step
    members: Source | None = None


class Decoder:
    def __init__(self, instruction: Instruction, registers: RegisterFile) -> None:
        self.opcode, self.text = instruction.opcode, instruction.text
        self.operands = instruction.operands
        self.modifiers = list(instruction.modifiers)
        self.registers = registers

    def flag(self, name: str) -> bool:
        """Takes a modifier if it is there."""
        return self.option((name,)) is not None

    def option(self, names: Collection[str]) -> str | None:
        """Takes the first modifier that is one of `names`, if any."""
        for modifier in self.modifiers:
            if modifier in names:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def choice(self, names: Collection[str]) -> str:
        modifier = self.option(names)
        if modifier is None:
            raise UnsupportedError(f"expected one of .{' .'.join(names)}")
        return modifier

    def expect(self, count: int) -> None:
        if len(self.operands) != count:
            raise UnsupportedError(f"expected {count} operands")

    def result(self, operand: Operand) -> int:
        if not isinstance(operand, str) or not (operand in self.registers.bits or operand == "_"):
            raise UnsupportedError(f"unknown result {operand}")
        return self.registers.slot(operand)

    def bits(self, operand: Operand, default: str) -> int:
        """A register's declared width, or for a literal, that of the type `default`."""
        return self.registers.bits.get(str(operand)) or type_bits(default)

    def source(self, operand: Operand, type_name: str) -> Source:
        registers, dtype = self.registers, DTYPES[type_name]
        if isinstance(operand, str):
            if operand in registers.bits:
                if registers.bits[operand] != type_bits(type_name):
                    raise UnsupportedError(f"{operand} is not as wide as .{type_name}")
                return registers.slot(operand), dtype
            if operand[0] in "-0123456789":
                return registers.literal(literal_bits(operand, type_name), dtype), dtype
            if operand == "WARP_SZ":
                return registers.literal(32, dtype), dtype
            name, _, offset = operand.partition("+")
            if name in registers.addresses:
                return registers.literal(registers.addresses[name] + int(offset or 0), dtype), dtype
        raise UnsupportedError(f"unknown operand {operand}")

    def reader(self, operand: Operand, type_name: str) -> Callable[[Registers], Array]:
        """Reads an operand that may be a negated predicate, or a register wider than the type."""
        if isinstance(operand, str) and operand[0] == "!":
            plain = self.reader(operand[1:], type_name)
            return lambda r: ~plain(r)
        bits, wanted = self.bits(operand, type_name), type_bits(type_name)
        if bits > wanted:
            wide = self.reader(operand, f"b{bits}")
            narrow, dtype = DTYPES[f"b{wanted}"], DTYPES[type_name]
            return lambda r: wide(r).astype(narrow).view(dtype)
        slot, dtype = self.source(operand, type_name)

        def read(r: Registers) -> Array:
            value = r[slot]
            return value if value.dtype is dtype else value.view(dtype)

        return read

    def widener(self, operand: Operand, type_name: str) -> Callable[[Array], Array] | None:
        """Extends a result to the width of its register, where that is wider than the type."""
        bits = self.bits(operand, type_name)
        if bits == type_bits(type_name):
            return None
        narrow = DTYPES[("s" if type_name[0] == "s" else "u") + str(type_bits(type_name))]
        wide = DTYPES[f"b{bits}"]
        return lambda value: value.view(narrow).astype(wide)

    def address(self, operand: Operand) -> Address:
        if not isinstance(operand, Address):
            raise UnsupportedError(f"{operand} is not an address")
        return operand

    def is_register(self, operand: Operand) -> bool:
        return isinstance(operand, str) and operand in self.registers.bits

    def compute(self, function: Callable[..., Array], *types: str) -> Step:
        """The usual step: the first operand is `function` of the others, which have `types`."""
        self.expect(len(types) + 1)
        sources = [self.source(*pair) for pair in zip(self.operands[1:], types, strict=True)]
        return bind(function, self.result(self.operands[0]), sources)


def bind(function: Callable[..., Array], out: int, sources: Sequence[Source]) -> Step:
    """Most of a run is spent in these closures, so the common arities are written out."""
    if len(sources) == 1:
        ((i, s),) = sources

        def step(r: Registers, wave: Wave) -> None:
            a = r[i]
            r[out] = function(a if a.dtype is s else a.view(s))

    elif len(sources) == 2:
        (i, s), (j, t) = sources

        def step(r: Registers, wave: Wave) -> None:
            a, b = r[i], r[j]
            r[out] = function(a if a.dtype is s else a.view(s), b if b.dtype is t else b.view(t))

    elif len(sources) == 3:
        (i, s), (j, t), (k, u) = sources

        def step(r: Registers, wave: Wave) -> None:
            a, b, c = r[i], r[j], r[k]
            r[out] = function(
                a if a.dtype is s else a.view(s),
                b if b.dtype is t else b.view(t),
                c if c.dtype is u else c.view(u),
            )

    else:

        def step(r: Registers, wave: Wave) -> None:
            r[out] = function(*[r[slot].view(dtype) for slot, dtype in sources])

    return step


Rule = Callable[[Decoder], Step | Collective]
_RULES: dict[str, list[tuple[Collection[str] | None, Rule]]] = {}


def instruction(*opcodes: str, types: Collection[str] | None = None) -> Callable[[Rule], Rule]:
    """Registers a rule for opcodes; with `types`, only where the last modifier is one of them."""

    def register(rule: Rule) -> Rule:
        for opcode in opcodes:
            _RULES.setdefault(opcode, []).append((types, rule))
        return rule

    return register


def decode(source: Instruction, registers: RegisterFile) -> Step | Collective:
    for types, rule in _RULES.get(source.opcode, ()):
        if types is None or (source.modifiers and source.modifiers[-1] in types):
            decoder = Decoder(source, registers)
            step = rule(decoder)
            if decoder.modifiers:
                raise UnsupportedError(f"unknown modifier .{decoder.modifiers[0]}")
            return step
    raise UnsupportedError("unknown instruction")
