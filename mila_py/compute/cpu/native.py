"""What threads need of the machine: atomic words, calls by address, and the rounding mode."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from mila_py.compute.cpu.language.jit import primitive
from mila_py.compute.cpu.language.simd import I32, IS_X86, call_llvm, kernel_only

_I64 = ir.IntType(64)


def read_word(address: int, index: int) -> int:
    """A 64-bit word. What its writer did before `write_word` can be seen after this."""
    kernel_only()


def write_word(address: int, index: int, value: int) -> None:
    kernel_only()


def replace_word(address: int, index: int, expected: int, value: int) -> bool:
    """Write `value` if the word is `expected`, as one step, and say whether it was."""
    kernel_only()


def add_to_word(address: int, index: int, count: int) -> int:
    """Add as one step, and give what the word was."""
    kernel_only()


def call(function: int, arguments: tuple[int, ...]) -> int:
    """Call a C function that takes only addresses and integers."""
    kernel_only()


def finish_stores() -> None:
    """Order the streamed stores of `store_result`, which nothing else is sure to do."""
    kernel_only()


def pause() -> None:
    """Tell the core that this thread is waiting."""
    kernel_only()


def float_mode() -> int:
    """How this thread rounds, and whether it takes subnormals as 0. Only x86's mode is read."""
    kernel_only()


def set_float_mode(mode: int) -> None:
    kernel_only()


def _on_words(function: Any, result: Any, count: int, emit: Callable[..., Any]) -> None:
    """Define a primitive of `count` integers."""
    signature = result(*[types.int64] * count)
    typers = (
        lambda: signature,
        lambda a: signature,
        lambda a, b: signature,
        lambda a, b, c: signature,
        lambda a, b, c, d: signature,
    )

    @primitive(function, typers[count], (types.Integer,) * count)
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = emit(builder, *values)
        return context.get_dummy_value() if result is types.none else value


def _pointer(builder: Any, address: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(address, _I64.as_pointer()), [index])


def _read(builder: Any, address: Any, index: Any) -> Any:
    return builder.load_atomic(_pointer(builder, address, index), "acquire", 8)


def _write(builder: Any, address: Any, index: Any, value: Any) -> None:
    builder.store_atomic(value, _pointer(builder, address, index), "release", 8)


def _replace(builder: Any, address: Any, index: Any, expected: Any, value: Any) -> Any:
    pointer = _pointer(builder, address, index)
    return builder.extract_value(builder.cmpxchg(pointer, expected, value, "acq_rel", "acquire"), 1)


def _add(builder: Any, address: Any, index: Any, count: Any) -> Any:
    return builder.atomic_rmw("add", _pointer(builder, address, index), count, "acq_rel")


def _on_x86(name: str) -> Callable[..., None]:
    def emit(builder: Any, *arguments: Any) -> None:
        if IS_X86:
            call_llvm(builder, f"llvm.x86.{name}", ir.VoidType(), *arguments)

    return emit


def _mode_in_memory(builder: Any, mode: Any, instruction: str) -> Any:
    with builder.goto_entry_block():
        slot = builder.alloca(I32)
    builder.store(builder.trunc(mode, I32), slot)
    _on_x86(instruction)(builder, builder.bitcast(slot, ir.IntType(8).as_pointer()))
    return builder.zext(builder.load(slot), _I64)


_on_words(read_word, types.int64, 2, _read)
_on_words(write_word, types.none, 3, _write)
_on_words(replace_word, types.boolean, 4, _replace)
_on_words(add_to_word, types.int64, 3, _add)
_on_words(finish_stores, types.none, 0, _on_x86("sse.sfence"))
_on_words(pause, types.none, 0, _on_x86("sse2.pause"))
_on_words(float_mode, types.int64, 0, lambda b: _mode_in_memory(b, _I64(0), "sse.stmxcsr"))
_on_words(set_float_mode, types.none, 1, lambda b, mode: _mode_in_memory(b, mode, "sse.ldmxcsr"))


@primitive(call, lambda function, arguments: types.int64, (types.Integer, types.BaseTuple))
def _call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    arguments = [builder.extract_value(values[1], n) for n in range(len(signature.args[1]))]
    function = ir.FunctionType(_I64, [_I64] * len(arguments))
    return builder.call(builder.inttoptr(values[0], function.as_pointer()), arguments)
