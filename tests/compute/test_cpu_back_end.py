"""The CPU back end in the processes that users really have."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import mila_py

CHECK = """
import mila_py as mila
from mila_py.ops import RmsNormConfig, RmsNormOp
from mila_py.testing.trial import Trial

ctx = mila.CpuExecutionContext(threads=2)

def new_trial(dtype="fp32"):
    return Trial(RmsNormOp(ctx, RmsNormConfig(1024), dtype), (128, 1024))
"""


def python(code, cwd=None, **environment):
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={**os.environ, **environment},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_two_threads_numpy_products_and_a_fork():
    script = """
import os, numpy as np
from concurrent.futures import ThreadPoolExecutor

def work(trial):
    trial.verify()
    expected, matrix = trial.output.numpy(), np.ones((128, 128), "float32")
    for _ in range(100):
        trial.output.fill(0)
        trial.forward()
        assert np.array_equal(trial.output.numpy(), expected) and (matrix @ matrix == 128).all()
    return expected.tobytes()

def fork(trial, expected):
    if (child := os.fork()) == 0:
        os._exit(work(trial) != expected or work(new_trial()) != expected)
    assert os.waitpid(child, 0)[1] == 0

trials = [new_trial(), new_trial()]
expected = work(trials[0])
fork(trials[0], expected)
with ThreadPoolExecutor(2) as pool:
    assert set(pool.map(work, trials)) == {expected}
    fork(trials[0], expected)
import multiprocessing
multiprocessing.set_start_method("spawn")  # It is still the program's to choose.
print("done")
"""
    assert python(CHECK + script) == "done"


def test_a_first_call_that_is_interrupted_again_and_again_works_in_the_end():
    script = """
import signal, sys
seen, interrupts = set(), 0
signal.signal(signal.SIGINT, signal.default_int_handler)

def press_ctrl_c(event, arguments):
    if event == "import" and arguments[0] not in seen:
        seen.add(name := arguments[0])
        if name.startswith(("numba", "llvmlite", "mila_py", "ml_dtypes")):
            signal.raise_signal(signal.SIGINT)

sys.addaudithook(press_ctrl_c)
while True:
    try:
        new_trial("bf16").verify()
        break
    except KeyboardInterrupt:
        interrupts += 1
print(interrupts)
"""
    assert int(python(CHECK + script)) >= 4


def test_a_fork_after_the_programs_own_numba_threads():
    script = f"""
import os, numba
numba.get_num_threads()  # It starts Numba's pool, as any prange does.
if (child := os.fork()) == 0:
    exec({CHECK!r})
    new_trial().verify()
    os._exit(0)
print(os.waitpid(child, 0)[1])
"""
    assert python(script, NUMBA_THREADING_LAYER="omp") == "0"


def test_disabling_the_jit_is_named_as_the_cause(cpu, monkeypatch):
    from mila_py.compute.cpu import memory_kernels

    monkeypatch.setattr("numba.config.DISABLE_JIT", 1)
    with pytest.raises(RuntimeError, match="NUMBA_DISABLE_JIT is set"):
        cpu.kernel(memory_kernels.copy.py_func)  # As Numba's decorators then leave it.


def test_a_read_only_install_with_nowhere_to_cache(tmp_path):
    package = shutil.copytree(
        Path(mila_py.__file__).parent,
        tmp_path / "mila_py",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    # Permissions do not stop root, but nobody can make a folder where a file is.
    for folder in [package, *(path for path in package.rglob("*") if path.is_dir())]:
        (folder / "__pycache__").touch()
    (tmp_path / "home").touch()
    nowhere = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(tmp_path / "home"))
    before = sorted(tmp_path.rglob("*"))
    script = CHECK + "new_trial().verify(); print(mila.__file__)"
    assert python(script, tmp_path, **nowhere) == str(package / "__init__.py")
    assert sorted(tmp_path.rglob("*")) == before


def test_the_cache_sees_an_edited_helper_and_survives_a_torn_file(tmp_path):
    helper = (
        "from mila_py.compute.cpu.language import inline\n@inline\ndef value():\n    return {}\n"
    )
    (tmp_path / "kernels.py").write_text(
        "from mila_py.compute.cpu.language import cpu_kernel\nfrom helper import value\n"
        "@cpu_kernel\ndef put(chunk, chunks, y):\n    y[0] = value()\n"
    )
    script = """
        import sys, mila_py, kernels
        ctx = mila_py.create_context("cpu")
        ctx.kernel(kernels.put).launch(1, y := ctx.empty(1))
        print(y.item(), "compiled" if kernels.put.signatures else "loaded")
        assert "scipy.linalg" not in sys.modules
        assert ("numba.np.arraymath" in sys.modules) == bool(kernels.put.signatures)
    """
    options = {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
    (tmp_path / "helper.py").write_text(helper.format(1))
    assert python(script, tmp_path, **options) == "1.0 compiled"
    assert python(script, tmp_path, **options) == "1.0 loaded"
    (tmp_path / "helper.py").write_text(helper.format(2))
    for file in (tmp_path / "cache").glob("*/*"):
        if file.stat().st_mtime == min(f.stat().st_mtime for f in file.parent.iterdir()):
            continue  # The first kernel's file stays whole, so that it could be served stale.
        file.write_bytes(file.read_bytes()[:100])
    assert python(script, tmp_path, **options) == "2.0 compiled"


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize(
    ("name", "features"), [("haswell", "+avx2,+fma,+f16c"), ("x86-64", "+sse2,-avx,-f16c")]
)
def test_processors_without_avx512_or_fp16(name, features):
    script = """
import numpy as np
new_trial("fp16").verify()
bits = np.arange(2**16, dtype=np.uint32)
wide = np.concatenate([bits << 16 | low for low in (0, 0x1000, 0x3000, 0x1001)]).view("float32")
for source, kind in ((bits.astype("uint16").view("float16"), "float32"), (wide, "float16")):
    result = ctx.tensor(ctx.tensor(source), kind).numpy()
    assert np.array_equal(result, source.astype(kind), equal_nan=True)
from mila_py.compute.cpu.language.simd import LANES
print(LANES)
"""
    assert python(CHECK + script, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features) == "16"


def test_importing_loads_neither_back_end():
    script = """
        import sys, mila_py, mila_py.testing, mila_py.nn, mila_py.optim
        from mila_py.ops import *
        print(sorted({"cupy", "ml_dtypes", "numba", "torch", "scipy"} & sys.modules.keys()))
    """
    assert python(script) == "[]"


@pytest.mark.parametrize(
    ("setup", "cause"),
    [("import sys; sys.modules['cupy'] = None", "CuPy is not installed"), ("", "CUDARuntimeError")],
)
def test_without_cupy_or_a_gpu_the_cpu_works_and_cuda_says_what_to_do(setup, cause):
    script = """
import warnings
warnings.simplefilter("error")
assert str(mila.create_context("auto").device) == "cpu"
new_trial().verify()
try:
    mila.create_context("cuda")
except RuntimeError as error:
    print(error)
"""
    message = python(setup + CHECK + script, CUDA_VISIBLE_DEVICES="")
    assert f"cuda:0 cannot be used: {cause}" in message
    assert 'create_context("cpu")' in message or "CUDA_VISIBLE_DEVICES" in message


def test_methods_of_one_record_hide_neither_fields_nor_methods_of_another(cpu):
    from typing import NamedTuple

    from mila_py.compute.cpu.language.jit import cpu_kernel, inline_methods

    class Pair(NamedTuple):
        total: int  # The name of one of `Row`'s methods, as is `part`.
        other: int

        def part(self):
            return self.total - self.other

    inline_methods(Pair)
    from mila_py.compute.cpu.language.rows import row_at

    @cpu_kernel
    def kernel(chunk, chunks, y):
        pair = Pair(7, 2)
        y[0], y[1], y[2] = pair.total, pair.part(), row_at(0, 0, 8, 1).part(1, 4).width

    y = cpu.zeros(3)
    cpu.kernel(kernel).launch(1, y)
    assert y.numpy().tolist() == [7, 5, 3]
