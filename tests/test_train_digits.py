import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = str(Path(__file__).parents[1] / "examples" / "train_digits.py")


@pytest.fixture
def example(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [EXAMPLE, *map(str, arguments)])
        runpy.run_path(EXAMPLE, run_name="__main__")
        return capsys.readouterr().out

    return run


def accuracy(output):
    return float(re.search(r"held-out accuracy: ([\d.]+)%", output)[1])


def test_reaches_97_percent(example, dtype):
    output = example("--device", "cpu", "--dtype", dtype)
    assert accuracy(output) >= 97
    assert output.startswith("device: cpu") and "samples a second" in output


def test_cuda_losses_match_the_cpu_s_captured_and_not(example, cuda, dtype):
    def losses(*options):
        output = example("--steps", 6, "--width", 32, "--batch", 128, "--dtype", dtype, *options)
        return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]

    expected, captured = losses("--device", "cpu"), losses("--device", "cuda")
    assert len(expected) == 6 and expected[-1] < expected[0] - 0.1
    np.testing.assert_allclose(captured, expected, atol=1e-5 if dtype.itemsize == 4 else 2e-3)
    assert losses("--device", "cuda", "--no-capture") == captured
    assert losses("--device", "cpu", "--no-capture") == expected


def test_a_user_s_own_data(example, tmp_path):
    rng = np.random.default_rng(0)
    classes = rng.integers(3, size=60)
    images = rng.integers(40, size=(60, 3, 5)) + 200 * (
        np.arange(3)[:, None] == classes[:, None, None]
    )
    labels = np.array(["cat", "dog", "owl"])[classes, None]
    np.savez(tmp_path / "pets.npz", images=images.astype(np.uint8), labels=labels)
    assert (
        accuracy(example("--data", tmp_path / "pets.npz", "--device", "cpu", "--steps", 50)) == 100
    )


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": np.ones(9)}, r"needs arrays named x and y, got \['a'\]"),
        ({"x": np.ones((9, 2)), "y": np.ones(8)}, "a label for each"),
        ({"x": np.full((9, 2), np.nan), "y": np.ones(9)}, "finite numbers"),
        ({"x": np.array([{}] * 9), "y": np.ones(9)}, "Object arrays cannot be loaded"),
        (None, "not an .npz file"),
    ],
)
def test_bad_data_is_named(example, tmp_path, arrays, message):
    path = tmp_path / "bad.npz"
    np.savez(path, **arrays) if arrays else path.write_text("1,2,3\n")
    with pytest.raises(SystemExit, match=f"bad.npz: .*{message}"):
        example("--data", path)
