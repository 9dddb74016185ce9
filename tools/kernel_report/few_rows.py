"""The limits of the product of a decoded token, or a few, with a weight."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from mila_py import BuildContext, CudaExecutionContext, RuntimeMode
from mila_py.ops import LinearConfig, LinearOp
from mila_py.ops.common.quantization import GROUP_BYTES, Quantization
from mila_py.testing.trial import Trial
from tools import gpusim

from .figures import Compiled, by_variant
from .resources import STREAMING, Resources
from .tables import aligned
from .variants import Kernel

# About what an H100 can issue while its memory delivers one 4-bit weight. Each row after the first
# is allowed its one multiply-add more.
MOST_INSTRUCTIONS_PER_WEIGHT = 5
_QUANTIZATIONS: list[Quantization | None] = ["int4", "int8", None]
CALLS = [(quantization, rows) for rows in (1, 4) for quantization in _QUANTIZATIONS]
INPUTS, OUTPUTS = 4352, 32  # More columns than a block stages at once, and no padding.

_KEY = f"""\
A BF16 product with a weight of {OUTPUTS} × {INPUTS}. `read` is the bytes requested of the
weight, over its size. `conflicts` are in reading x from shared memory. The last table is
instructions for each weight, in the loop's machine code. Only weights in 128-bit loads count."""


class Product(NamedTuple):
    quantization: str
    rows: int
    launches: int  # With cuBLAS's.
    read: float
    conflicts: int  # In the loop's reads of x. Staging it is a small part of the work.
    sector_use: float


def measure(quantization: Quantization | None, rows: int) -> Product:
    simulator, context = gpusim.install(), CudaExecutionContext()
    op = LinearOp(context, LinearConfig(INPUTS, OUTPUTS, quantization=quantization), "bf16")
    trial = Trial(op, BuildContext((rows, INPUTS), RuntimeMode.INFERENCE))
    with simulator.measure() as measured:
        trial.forward()
    runs, weight = measured.launches, trial.parameters["weight"]
    return Product(
        quantization or "plain",
        rows,
        len(runs) + measured.cublas_calls,
        sum(run.loaded_by_allocation.get(weight.data.data.mem.ptr, 0) for run in runs)
        / weight.nbytes,
        sum(
            count
            for run in runs
            for instruction, count in run.conflicts_by_instruction.items()
            if "ld.shared" in instruction
        ),
        min(run.sector_use for run in runs),
    )


def product_breaches(found: Product) -> Iterator[str]:
    where = f"the {found.quantization} product of {found.rows} row(s)"
    if found.launches != 1:
        yield f"{where} makes {found.launches} launches; the limit is 1"
    if found.read != 1:
        yield f"{where} reads its weight {found.read:.2f} times, and not once"
    if found.conflicts:
        yield f"{where} has {found.conflicts} bank conflicts in reading x"


def loops(found: Compiled) -> dict[str, dict[int, float]]:
    """Instructions for each weight by variant, on the architectures whose machine code was read."""

    def figure(kernel: Kernel, expression: str, used: Resources) -> float | None:
        if kernel.name != STREAMING or used.instructions_per_load is None:
            return None
        weights = 8 * GROUP_BYTES // _bits_and_rows(expression)[0]
        return used.instructions_per_load / weights or math.inf

    return by_variant(found, figure)


def loop_breaches(figures: Mapping[str, Mapping[int, float]]) -> Iterator[str]:
    for expression, by_architecture in figures.items():
        most = MOST_INSTRUCTIONS_PER_WEIGHT + _bits_and_rows(expression)[1] - 1
        for architecture, figure in by_architecture.items():
            if figure >= most:
                yield (
                    f"{expression} on sm_{architecture} runs {figure:.2f} instructions for each "
                    f"weight of a 128-bit load; it must be under {most}"
                )


def table(products: Sequence[Product], figures: Mapping[str, Mapping[int, float]]) -> str:
    counts = [["weights", "rows", "launches", "read", "conflicts", "sector use"]]
    for p in products:
        memory = f"{p.read:.2f}", str(p.conflicts), f"{p.sector_use:.1%}"
        counts.append([p.quantization, str(p.rows), str(p.launches), *memory])
    architectures = sorted({number for row in figures.values() for number in row})
    code = [["kernel", *(f"sm_{number}" for number in architectures)]]
    code += [[name, *(f"{row[n]:.2f}" for n in architectures)] for name, row in figures.items()]
    return "\n\n".join([*(aligned(rows, 1) for rows in (counts, code) if rows[1:]), _KEY])


def _bits_and_rows(expression: str) -> tuple[int, int]:
    dtype, bits, rows = expression.rstrip(">").split(",")[:3]
    return int(bits) or (32 if dtype.endswith("float") else 16), int(rows)
