"""The CPU's matrix products, called as an op would call them."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mila_py.compute import CpuExecutionContext
from mila_py.compute.cpu.language.jit import cpu_kernel
from mila_py.compute.cpu.language.spans import address_of
from mila_py.compute.cpu.products.openblas import sgemm
from mila_py.compute.cpu.products.plan import Product, Products
from mila_py.compute.cpu.products.tiles import TILE_COLUMNS
from mila_py.tensor import TensorDataType
from mila_py.testing.tolerance import assert_close

OFFSET, PADDING = 3, 5
products = given(
    m=st.integers(1, 20) | st.sampled_from([97, 210]),
    n=st.integers(1, 140),
    k=st.integers(1, 140),
    ta=st.booleans(),
    tb=st.booleans(),
    beta=st.sampled_from([0.0, 1.0, -0.5]),
)


@cpu_kernel
def by_openblas(chunk, chunks, ta, tb, m, n, k, a, lda, b, ldb, beta, c, ldc):
    at, bt, ct = address_of(a, OFFSET), address_of(b, OFFSET), address_of(c, OFFSET)
    sgemm(ta, tb, m, n, k, 0.75, at, lda, bt, ldb, beta, ct, ldc)


def padded(values):
    """The flat form of a matrix that has NaN before it and after each row."""
    rows = np.pad(values, ((0, 0), (0, PADDING)), constant_values=np.nan)
    return np.concatenate([np.full(OFFSET, np.nan), rows.ravel()])


def operands(m, n, k, ta, tb, beta):
    """A, B and C as they are stored, then A B and beta · C. Every sum of them is exact in FP32."""
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-60, 64, shape) / 16 for shape in ((m, k), (k, n), (m, n)))
    return (a.T if ta else a, b.T if tb else b, c if beta else c * np.nan), a @ b, beta * c


@products
def test_sgemm(cpu, m, n, k, ta, tb, beta):
    stored, product, rest = operands(m, n, k, ta, tb, beta)
    left, right, result = ((cpu.tensor(padded(x), "fp32"), x.shape[1] + PADDING) for x in stored)
    cpu.kernel(by_openblas).launch(1, ta, tb, m, n, k, *left, *right, beta, *result)
    assert_close(result[0].numpy(), padded(0.75 * product + rest))


@pytest.mark.parametrize("dtype", [TensorDataType.FP32, TensorDataType.BF16])
@pytest.mark.parametrize("chunks", [1, 3])
@products
def test_blocks_round_once_and_stay_inside_their_scratch(dtype, chunks, m, n, k, ta, tb, beta):
    """The blocks are tiny, so there are several along each axis. The build may be larger."""
    ctx, guards = CpuExecutionContext(threads=chunks), []

    def take(name, shape, kind="fp32"):
        size = int(np.prod(shape))
        memory = ctx.tensor(np.full(size + 500, np.nan if kind == "fp32" else 7), kind)
        guards.append((memory[size:], memory[size:].numpy()))
        return memory[:size].reshape(shape)

    stored, product, rest = operands(m, n, k, ta, tb, beta)
    (a, b, c), bias = (ctx.tensor(x, dtype) for x in stored), np.arange(n) / 4
    with pytest.MonkeyPatch.context() as patch:
        sizes = {"BLOCK_FLOATS": 2 * TILE_COLUMNS**2, "KEPT_ROWS": 100, "KEPT_COLUMNS": 64}
        sizes |= {"OWN_FLOATS": TILE_COLUMNS**2, "MOST_UNSHARED_ROWS": n % 3 * 100}
        for name, size in sizes.items():
            patch.setattr(f"mila_py.compute.cpu.products.blocking._{name}", size)
        launcher = Products(ctx, dtype, {"chunks": chunks, "block_depth": TILE_COLUMNS})
        launcher.reserve(
            take, dtype.itemsize < 4, Product(m + n % 2 * 50, n, k + m % 2 * 50, ta, tb)
        )
        launcher.multiply(
            Product(m, n, k, ta, tb), a, b, c, beta=beta, bias=ctx.tensor(bias, "fp32")
        )
    np.testing.assert_array_equal(c.numpy(), (product + rest + bias).astype(dtype.numpy_dtype))
    for guard, before in guards:
        np.testing.assert_array_equal(guard.numpy(), before)


def test_a_product_has_the_same_bits_on_any_number_of_threads():
    rng, product, results = np.random.default_rng(0), Product(250, 700, 900), set()
    a, b = (rng.standard_normal(shape, "float32") for shape in ((250, 900), (900, 700)))
    for threads in 1, 2, 7:
        ctx = CpuExecutionContext(threads=threads)
        launcher, c = (
            Products(ctx, TensorDataType.FP32, {}),
            ctx.tensor(np.full((250, 700), np.nan, "f4")),
        )
        launcher.reserve(lambda name, *spec, ctx=ctx: ctx.empty(*spec), False, product)
        launcher.multiply(product, ctx.tensor(a), ctx.tensor(b), c)
        assert_close(c.numpy(), a.astype(float) @ b)
        results.add(c.numpy().tobytes())
    assert len(results) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="asks the ELF loader")
def test_openblas_is_private_and_has_one_thread():
    script = (
        "import ctypes, sys; from mila_py.compute.cpu.products import openblas as blas;"
        "print(blas._library.scipy_openblas_get_num_threads(), 'scipy_openblas32' in sys.modules,"
        " hasattr(ctypes.CDLL(None), 'scipy_cblas_sgemm'))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == ["1", "False", "False"]
