"""Launching the product of few rows, which few_rows.cu describes."""

from pathlib import Path
from typing import TypeAlias

from mila_py.compute.cuda.context import CudaExecutionContext
from mila_py.compute.cuda.launcher import PACK_BYTES, is_aligned
from mila_py.ops.common.normalization import Terms
from mila_py.tensor import Tensor

KERNELS = Path(__file__).with_name("few_rows.cu")
# With a quantised weight, each further four rows cost about seven instructions a weight. From here
# on, that is likely to take longer than it takes to widen the weight for cuBLAS.
MOST_ROWS = 16
MOST_PLAIN_ROWS = 4  # These take one pass over the weight, as any number do in cuBLAS.
_WARP, _OUTPUTS, _QUAD = 32, 4, 4  # As in few_rows.cu.
# By the rows of x that a block takes: the columns that it stages at a time, in 16 or 32 KB.
_TILE_COLUMNS = {1: 4096, 4: 2048}

Norm: TypeAlias = tuple[Tensor, float, float]  # An RMSNorm's weight, epsilon and unit offset.


def serves(rows: int, bits: int, weight: Tensor) -> bool:
    """Whether the kernel takes this product, in place of cuBLAS."""
    if bits:
        return rows <= MOST_ROWS and is_aligned(weight)
    outputs, inputs = weight.shape
    # One warp goes through a whole row, so a few long rows would leave most of the GPU idle.
    is_shallow = inputs <= 8 * max(outputs, 1024)
    is_packed = is_aligned(weight) and inputs * weight.dtype.itemsize % PACK_BYTES == 0
    return rows <= MOST_PLAIN_ROWS and is_shallow and is_packed


def multiply_few_rows(
    context: CudaExecutionContext,
    bits: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    y: Tensor,
    norm: Norm | None = None,
    terms: Terms | None = None,
) -> None:
    """Launch y = x Wᵀ + bias, or the same of x's `norm`. With `terms` too, x is written first.

    The weight must be aligned. With a `norm`, so must its weight, and the rows of x and `terms`.
    """
    inputs, outputs = x.shape[-1], y.shape[-1]
    rows, group = x.size // inputs, 8 * PACK_BYTES // (bits or 8 * x.dtype.itemsize)
    together = 1 if rows == 1 else 4
    tile = min(-(-inputs // group), _TILE_COLUMNS[together] // group)
    # Every block stages all of x, so blocks are large unless that leaves too few of them.
    warps = 8 if outputs >= 4 * 8 * _OUTPUTS * context.multiprocessors else 4
    blocks = -(-outputs // (warps * _OUTPUTS)) * -(-rows // together)
    source, addend, scale = terms or (x, None, 0.0)
    context.kernel(KERNELS, "linear_few_rows", x.dtype, bits, together).launch(
        blocks, warps * _WARP, rows, inputs, outputs, tile, source, weight, bias, y,
        *(norm or (None, 0.0, 0.0)), addend, scale, x,
        shared_bytes=4 * _QUAD * tile * (together * group // _QUAD | 1),
    )  # fmt: skip
