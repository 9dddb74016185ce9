"""One file leans on Numba's internals, and kernels survive the loss of its optional hooks."""

import ast
import math
import os
import re
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import numba
import pytest

import mila_py
from mila_py.compute.cpu import numba_internals
from mila_py.compute.cpu.language import cpu_kernel, inline

ROOT = Path(__file__).parents[2]
PUBLIC = re.compile(r"numba(\.(njit|__version__|(config|extending|types)(\.[^_]\w*)*))?")


def names_used(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def test_only_one_file_names_a_private_part_of_numba():
    leaning = {
        path.name
        for folder in ("mila_py", "examples")
        for path in (ROOT / folder).rglob("*.py")
        for name in names_used(path)
        if name.partition(".")[0] == "numba" and not PUBLIC.fullmatch(name)
    }
    assert leaning == {"numba_internals.py"}


def test_numba_and_llvmlite_are_capped_at_the_minor_version_tested():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    for name in ("numba", "llvmlite"):
        major, minor = map(int, version(name).split(".")[:2])
        assert f"{name}>={major}.{minor},<{major}.{minor + 1}" in project["dependencies"]


def test_a_kernel_runs_without_the_hooks_that_only_save_time(tmp_path):
    (tmp_path / "script.py").write_text("""
import sys, numba
from numba.core import codegen, compiler
del codegen.JITCodeLibrary, compiler.CompileResult._reduce, compiler.CompileResult._rebuild
sys.modules["numba.misc.appdirs"] = None

import mila_py
from mila_py.compute.cpu.language import cpu_kernel, inline, splat, sum_lanes, LANES
from mila_py.compute.cpu.numba_internals import HELPER_OPTIONS

@inline
def mean(value):
    return sum_lanes(splat(value)) / LANES

@cpu_kernel
def put(chunk, chunks, y):
    y[chunk] = mean(3.0)

del numba.core.ccallback
ctx = mila_py.CpuExecutionContext(threads=2)
ctx.kernel(put).launch(2, y := ctx.zeros(2))
print(y.numpy().sum(), "pipeline_class" in HELPER_OPTIONS)
""")
    result = subprocess.run(
        [sys.executable, tmp_path / "script.py"],
        env={**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "cache")},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.stdout.split() == ["6.0", "False"], result.stderr
    assert not (tmp_path / "cache").exists()


def test_this_numba_has_the_compilers_hooks():
    assert "pipeline_class" in numba_internals.HELPER_OPTIONS
    assert "pipeline_class" in numba_internals._ENTRY_OPTIONS


@pytest.fixture
def ctx(monkeypatch):
    """A CPU context whose kernels are compiled, whatever the disk holds."""
    monkeypatch.setattr("mila_py.compute.cpu.code_cache.CodeCache.read", lambda *_: None)
    return mila_py.CpuExecutionContext(threads=1)


def test_a_kernel_may_use_what_numba_compiles_beyond_our_own_kernels(ctx, capsys):
    @numba.njit
    def own(n):
        return max(n, 2)

    @inline
    def up_to(n):
        i = 0
        while i < n:
            yield i
            i += 1

    @inline
    def say(n):
        print("helper", n)

    @cpu_kernel
    def kernel(chunk, chunks, n, y):
        def scaled(value):
            return n * value

        for i in up_to(n):
            y[i] = scaled(math.sqrt(own(i * i)))
        say(n)

    ctx.kernel(kernel).launch(1, 3, y := ctx.zeros(4))
    assert y.numpy() == pytest.approx([3 * 2**0.5, 3 * 2**0.5, 6, 0])
    assert capsys.readouterr().out == "helper 3\n"
    assert own(1) == 2  # Python can still call what the kernel had compiled.


def test_a_kernels_mistake_is_shown_and_leaves_numba_as_it_was(ctx):
    @cpu_kernel
    def wrong(chunk, chunks, y):
        y[0] = y + 1

    with pytest.raises(numba.TypingError, match=r"(?s)span_fp32.*y\[0\] = y \+ 1"):
        ctx.kernel(wrong).launch(1, ctx.zeros(1))
    for owner, name, original, shortcut in numba_internals._SHORTCUTS:
        assert getattr(owner, name) is original is not shortcut


def test_another_thread_gets_numba_as_it_is_while_a_kernel_compiles(ctx):
    """A stencil is read without Numba's lock."""
    made = []

    def pause():
        pass

    @numba.extending.overload(pause)
    def while_compiling():
        with ThreadPoolExecutor(1) as other:
            made.append(other.submit(numba.stencil, lambda a: a[-1] + a[1]))
        return lambda: None

    @cpu_kernel
    def kernel(chunk, chunks):
        pause()

    ctx.kernel(kernel).launch(1)
    assert callable(made[0].result())
