"""Machine code (SASS), read with nvdisasm: what else a kernel's loop does beside its work."""

import importlib.metadata
import re
import subprocess
import tempfile
from pathlib import Path

from .nvrtc import CompileError

_WHEEL = "nvidia-cuda-nvdisasm"
_LABEL = re.compile(r"(\.L_\w+):")
_INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(?:@!?\w+\s+)?([\w.]+)(?:.*`\((\.L_\w+)\))?")


def disassemble(cubin: bytes) -> dict[str, str]:
    """Each kernel's listing, by symbol."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernels.cubin"
        path.write_bytes(cubin)
        done = subprocess.run([_nvdisasm(), "--print-code", path], capture_output=True, text=True)
    if done.returncode:
        raise CompileError(f"nvdisasm failed: {done.stderr}")
    _, *parts = re.split(r"^\.text\.(\w+):$", done.stdout, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def instructions_per_mma(listing: str) -> float:
    """In the shortest loop that has an HMMA, which counts too. It is 0 if there is no such loop."""
    return _instructions_per(listing, "HMMA", in_loop_with="HMMA")


def instructions_per_load(listing: str) -> float:
    """For each 128-bit global load, in the shortest loop that reads quads of shared memory.

    It is 0 if there is no such loop.
    """
    return _instructions_per(listing, r"LDG\S*\.128", in_loop_with=r"LDS\S*\.128")


def _instructions_per(listing: str, counted: str, in_loop_with: str) -> float:
    """Both are patterns for the start of an opcode with its modifiers."""
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    loops = []
    for line in listing.splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(opcodes)
        elif instruction := _INSTRUCTION.match(line):
            opcode, target = instruction.groups()
            opcodes.append(opcode)
            if opcode.startswith("BRA") and target in labels:
                loops.append(opcodes[labels[target] :])

    def count(pattern: str, loop: list[str]) -> int:
        return sum(bool(re.match(pattern, opcode)) for opcode in loop)

    loop = min((loop for loop in loops if count(in_loop_with, loop)), key=len, default=[])
    return len(loop) / found if (found := count(counted, loop)) else 0.0


def _nvdisasm() -> str:
    try:
        files = importlib.metadata.files(_WHEEL) or []
    except importlib.metadata.PackageNotFoundError:
        files = []
    for file in files:
        if file.stem == "nvdisasm":
            return str(file.locate())
    raise CompileError(f"reading machine code needs nvdisasm: pip install {_WHEEL}")
