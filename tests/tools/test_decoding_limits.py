"""A decoded token and its products keep their limits, and the report notices a breach."""

import pytest

from mila_py.ops.linear import cuda_few_rows
from tools.kernel_report import decoding, few_rows, nvrtc, resources, sass
from tools.kernel_report.variants import find_kernels

LISTING = """
.L_x_0:
        /*0000*/                   LDG.E.128.CONSTANT R4, [R2.64] ;
        /*0010*/               @P0 BRA `(.L_x_0) ;
.L_x_1:
        /*0020*/               @P1 LDG.E.128.CONSTANT R4, [R2.64] ;
        /*0030*/                   LDG.E.U16.CONSTANT R8, [R6.64] ;
        /*0040*/                   LDS.128 R12, [R0] ;
        /*0050*/               @P0 BRA `(.L_x_1) ;
        /*0060*/                   BRA `(.L_x_0) ;
"""


@pytest.mark.parametrize("call", [("bf16", None, 1), ("fp32", "int4", 1), ("fp16", "int8", 4)])
def test_a_llama_layer_decodes_in_seven_launches(sim, call):
    step = decoding.measure(*call)
    assert not list(decoding.breaches(step))
    assert step.layer["linear_few_rows"] == 4


def test_products_that_go_to_cublas_break_that_limit(sim, monkeypatch):
    monkeypatch.setattr(cuda_few_rows, "MOST_PLAIN_ROWS", 0)
    launches, reads = decoding.breaches(decoding.measure("bf16", None, 1))
    assert "9 launches a layer" in launches and "each matrix once" in reads


def test_a_token_reads_its_weight_once_and_widening_is_caught(sim, monkeypatch):
    for quantization in ("int4", None):
        assert not list(few_rows.product_breaches(few_rows.measure(quantization, 1)))
    monkeypatch.setattr(cuda_few_rows, "MOST_ROWS", 0)
    monkeypatch.setattr(few_rows, "INPUTS", 256)
    found = "\n".join(few_rows.product_breaches(few_rows.measure("int4", 1)))
    assert "3 launches" in found and "and not once" in found


def test_the_loop_that_multiplies_is_counted_by_its_wide_loads():
    assert sass.instructions_per_load(LISTING) == 4
    assert sass.instructions_per_load(LISTING.replace("@P1 LDG.E.128", "@P1 LDG.E.64")) == 0


@pytest.mark.parametrize("figure", [5.0, float("inf")])
def test_a_slow_or_narrow_loop_breaks_the_limit(figure):
    assert "under 5" in next(few_rows.loop_breaches({"k<bf16, 4, 1>": {90: figure}}))


def test_the_machine_code_of_the_real_kernel_keeps_the_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNEL_REPORT_CACHE_DIR", str(tmp_path))
    (kernel,) = (k for k in find_kernels(folders=["linear"]) if k.name == resources.STREAMING)
    kernel = kernel._replace(variants=kernel.variants[:1])
    found = resources.compile_kernel(kernel, 90, nvrtc.find_library(), nvrtc.cupy_options())
    ((figure,),) = (row.values() for row in few_rows.loops({(kernel, 90): found}).values())
    assert 3 < figure < 5
