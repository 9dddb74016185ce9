"""NVRTC through ctypes. CuPy's binding is tied to one major version, and this loads any."""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class CompileError(RuntimeError):
    """NVRTC is missing, or refused a source."""


class Compiled(NamedTuple):
    symbols: dict[str, str]  # By name expression.
    log: str
    ptx: str
    cubin: bytes


def find_library(folder: Path | None = None) -> str:
    """The path of the NVRTC under `folder`, or else of the one that CuPy uses."""
    if folder is None:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return str(load_nvidia_dynamic_lib("nvrtc").abs_path)
    found = sorted(folder.rglob("libnvrtc.so.*"))
    if not found:
        raise CompileError(f"there is no libnvrtc.so.* under {folder}")
    return str(found[0].resolve())


def cupy_options() -> tuple[str, ...]:
    """What CuPy compiles a RawModule with, but for the architecture."""
    from cupy._core.core import assemble_cupy_compiler_options

    return (*assemble_cupy_compiler_options(()), "-ftz=true", "--device-as-default-execution-space")


@functools.cache
def _load(library: str) -> ctypes.CDLL:
    # NVRTC opens its builtins by name, which finds them only if they are already loaded.
    for builtins in Path(library).parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    return ctypes.CDLL(library)


def version(library: str) -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _load(library).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def compile_source(
    library: str, text: str, expressions: Sequence[str], options: Sequence[str]
) -> Compiled:
    nvrtc, program = _load(library), ctypes.c_void_p()

    def call(function: str, *arguments: object) -> None:
        if status := getattr(nvrtc, f"nvrtc{function}")(*arguments):
            raise CompileError(f"nvrtc{function} returned {status}")

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        call(f"Get{what}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        call(f"Get{what}", program, buffer)
        return buffer.raw

    if version(library) >= (12, 9):
        options = [*options, "--no-cache"]  # A hit in the driver's cache would skip ptxas's log.
    call("CreateProgram", ctypes.byref(program), text.encode(), b"kernels.cu", 0, None, None)
    try:
        for expression in expressions:
            call("AddNameExpression", program, expression.encode())
        array = (ctypes.c_char_p * len(options))(*map(str.encode, options))
        failed = nvrtc.nvrtcCompileProgram(program, len(options), array)
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if failed:
            raise CompileError(log)
        symbols, symbol = {}, ctypes.c_char_p()
        for expression in expressions:
            call("GetLoweredName", program, expression.encode(), ctypes.byref(symbol))
            symbols[expression] = (symbol.value or b"").decode()
        return Compiled(symbols, log, fetch("PTX").decode(), fetch("CUBIN"))
    finally:
        call("DestroyProgram", ctypes.byref(program))
