"""CuPy's own kernels, which owe nothing to this project, give NumPy's answers."""

import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tools import gpusim

RNG = np.random.default_rng(0)
X = RNG.normal(size=(37, 130)).astype(np.float32)
N = RNG.integers(-(2**62), 2**62, size=300)

CASES = {
    "broadcast and strides": lambda xp, x, n: x.T[::2] * x[:, 0],
    "double power": lambda xp, x, n: xp.power(x[0].astype("f8") + 9, x[1].astype("f8")),
    "integer division": lambda xp, x, n: n // (n[::-1] >> 40),
    "cast to half": lambda xp, x, n: x.astype(np.float16),
    "cast to bfloat16": lambda xp, x, n: x.astype(ml_dtypes.bfloat16),
    "cast to int8": lambda xp, x, n: (x * 20).astype(np.int8),
    "cast from int64": lambda xp, x, n: n.astype(np.float32),
    "sum": lambda xp, x, n: x.sum(axis=1, dtype=np.float64),
    "max": lambda xp, x, n: x.max(),
    "argmin": lambda xp, x, n: x.argmin(axis=0),
    "scan": lambda xp, x, n: xp.cumsum(n),
}


@pytest.mark.parametrize("name", CASES)
def test_same_answer_as_numpy(cp, name):
    expected = CASES[name](np, X, N)
    actual = CASES[name](cp, cp.asarray(X), cp.asarray(N)).get()
    assert actual.dtype == expected.dtype
    if expected.dtype == np.float64:
        np.testing.assert_allclose(actual, expected, rtol=1e-13)
    else:
        np.testing.assert_array_equal(actual, expected)


def test_arrays_on_both_devices(cp):
    with cp.cuda.Device(1):
        x = cp.asarray(X)
        x[0].fill(2)
        cp.cuda.Device().synchronize()
    copy = cp.empty_like(X)
    copy.data.copy_from_device(x.data, x.nbytes)
    assert (x.device.id, copy.device.id) == (1, 0)
    np.testing.assert_array_equal(copy.get(), np.vstack([np.full(130, 2), X[1:]]))
    assert b"Simulated" in cp.cuda.runtime.getDeviceProperties(1)["name"]
    assert cp.cuda.Device(1).compute_capability == "80"


def test_dlpack_and_unowned_memory_share_bytes(cp):
    x = cp.asarray(X.astype(ml_dtypes.bfloat16))
    shared = cp.from_dlpack(x)
    memory = cp.cuda.UnownedMemory(x.data.ptr, x.nbytes, x)
    alias = cp.ndarray(x.shape, x.dtype, cp.cuda.MemoryPointer(memory, 0))
    x.set(-X.astype(x.dtype))
    for view in (shared, alias):
        np.testing.assert_array_equal(view.get(), -X.astype(x.dtype))
    np.testing.assert_array_equal(np.from_dlpack(cp.asarray(X), device="cpu"), X)


def test_install_returns_the_one_simulator(sim):
    assert gpusim.install() is sim


def run_python(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def run_command(*arguments):
    return run_python("-m", "tools.gpusim", *arguments)


def test_the_command_runs_a_script_and_reports_a_fault_left_in_a_queue(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, cupy\n"
        "print(__name__, sys.argv[1:], cupy.cuda.runtime.getDeviceCount())\n"
        "cupy.empty((2, 2), 'f').T[::2] * cupy.empty(2, 'f')\n"
    )
    result = run_command(str(script), "-m", "x")
    assert result.stdout == "__main__ ['-m', 'x'] 2\n"
    assert result.returncode == 1
    assert "UnwrittenReadError: kernel cupy_multiply" in result.stderr.splitlines()[-1]


def test_the_command_runs_a_module():
    result = run_command("-m", "timeit", "-n1", "-r1", "import cupy; cupy.zeros(1).get()")
    assert (result.returncode, result.stderr) == (0, "")
    assert "1 loop" in result.stdout


def test_the_command_names_a_missing_script():
    result = run_command("missing.py")
    assert result.returncode == 1
    assert "no such script: missing.py" in result.stderr


def test_without_cupy_the_error_says_what_to_install():
    code = "import sys; from tools import gpusim; sys.path.clear(); gpusim.install()"
    assert "needs CuPy, though no GPU or driver: pip install -e" in run_python("-c", code).stderr


def test_asking_for_a_gpu_leaves_cupy_unimported_and_a_late_install_is_refused():
    code = (
        "import sys; from tools import gpusim\n"
        "print(gpusim.has_real_gpu(), 'cupy' in sys.modules)\n"
        "sys.modules['cupy'] = sys; gpusim.install()"
    )
    result = run_python("-c", code)
    assert result.stdout == "False False\n"
    assert "before CuPy is imported" in result.stderr
