"""Reading `// variants:` lines, and the plugin that holds the tests to them."""

import os
import subprocess
import sys

import pytest

from tools.kernel_report.variants import PACKAGE, DeclarationError, find_kernels


def kernel_with(folder, comment, template):
    text = f"{comment}\ntemplate <{template}>\n__global__ void k(const T* x, float* y) {{}}\n"
    (folder / "kernels.cu").write_text(text)
    (kernel,) = find_kernels(folder)
    return kernel


@pytest.mark.parametrize(
    ("comment", "template", "expected"),
    [
        ("// variants: T", "class T", ["float", "fp16", "bf16"]),
        ("// variants: N = 1 | 2; T = int", "class T, int N", ["int, 1", "int, 2"]),
        ("// variants: T,N = int,1 |\n//   fp16,2", "class T, int N", ["int, 1", "fp16, 2"]),
        ("// variants: T = int\n//   | fp16\n// Prose.", "class T", ["int", "fp16"]),
        ("// variants: T = int\n// N = 3", "class T, int N", ["int, 3"]),
        (
            "// Prose.\n// variants: T = int;\n// ALIGNED",
            "class T, bool ALIGNED",
            ["int, true", "int, false"],
        ),
        (
            "// variants: T,P = data_and_parameters",
            "class T, class P",
            ["float, float", "fp16, fp16", "fp16, float", "bf16, bf16", "bf16, float"],
        ),
    ],
)
def test_a_line_expands_to_the_launchers_spelling(tmp_path, comment, template, expected):
    kernel = kernel_with(tmp_path, comment, template)
    assert [v.expression for v in kernel.variants] == [f"k<{text}>" for text in expected]


def test_the_vector_layouts_are_the_aligned_ones(tmp_path):
    kernel = kernel_with(tmp_path, "// variants: T = fp16; LAYOUT", "class T, int LAYOUT")
    assert [v.is_aligned for v in kernel.variants] == [True, True, False, False, False, False]
    assert kernel.reads_data
    assert not kernel.writes_data


@pytest.mark.parametrize(
    ("comment", "message"),
    [
        ("// Prose.", "no `// variants:` line"),
        (
            "// variants: T; N = 1\ntemplate <class T, int N> __global__ void j() {}",
            "k is a template",
        ),
        ("// variants: T", "but declares"),
        ("// variants: T; N", "needs a value"),
        ("// variants: T,N = float,1 | fp16", "needs a value"),
    ],
)
def test_a_missing_or_wrong_line_is_an_error(tmp_path, comment, message):
    with pytest.raises(DeclarationError, match=message):
        kernel_with(tmp_path, comment, "class T, int N")


def test_two_kernels_may_not_share_a_name(tmp_path):
    for name in ("a.cu", "b.cu"):
        (tmp_path / name).write_text("__global__ void k() {}")
    with pytest.raises(DeclarationError, match=r"a\.cu and .*b\.cu"):
        find_kernels(tmp_path)


SUITE = """
from pathlib import Path
import pytest
from tools import gpusim
gpusim.install()
import mila_py

@pytest.mark.parametrize("n", {numbers})
def test_launch(n):
    context = mila_py.CudaExecutionContext()
    context.kernel(Path(__file__).with_name("kernels.cu"), "k", n).launch(1, 1, context.empty(1))
    context.synchronize()
"""


@pytest.mark.parametrize(
    ("numbers", "workers", "status", "lines"),
    [
        ([1, 2], "2", 0, ["all 2 kernel variants executed"]),
        ([1, 3], "0", 1, ["never executed: k<2>", "executed but not declared: k<3>"]),
    ],
)
def test_the_plugin_compares_what_ran_with_what_is_declared(
    sim, tmp_path, numbers, workers, status, lines
):
    kernel = "// variants: N = 1 | 2\ntemplate <int N> __global__ void k(float* y) { *y = N; }"
    (tmp_path / "kernels.cu").write_text(kernel)
    (tmp_path / "test_it.py").write_text(SUITE.format(numbers=numbers))
    flags = ["-p", "tools.variant_coverage", "--every-variant", "--variants-under=.", "-n", workers]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *flags],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(PACKAGE.parent)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done.stdout + done.stderr
    for line in ["2 passed", *lines]:
        assert line in done.stdout
