"""An installed copy, away from the checkout, has all that it needs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def call(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def from_wheel(folder):
    call(
        sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT
    )  # Via the sdist.
    return next(folder.glob("*.whl"))


def from_git(folder):
    if not shutil.which("git"):
        pytest.skip("needs git")
    # A repository of the working tree, so that what .gitignore hides is missing here too.
    git = ["git", "--git-dir", folder / "repository", "--work-tree", ROOT]
    call("git", "init", "--bare", folder / "repository")
    call(*git, "add", "--all", cwd=ROOT)
    call(*git, "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "test")
    return f"git+{(folder / 'repository').as_uri()}"


@pytest.mark.parametrize("source", [from_wheel, from_git])
def test_an_install_runs_the_example(tmp_path, source):
    site = tmp_path / "site"
    call(*PIP, "install", *OFFLINE, "--target", site, source(tmp_path))
    wanted = [
        p for pattern in ("*.cu", "*.cuh", "py.typed") for p in ROOT.glob(f"mila_py/**/{pattern}")
    ]
    assert wanted and all((site / path.relative_to(ROOT)).is_file() for path in wanted)
    assert not (site / "tools").exists()
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    found = call(sys.executable, "-c", "import mila_py; print(mila_py.__file__)", **options)
    assert found.startswith(str(site))
    example = shutil.copy(ROOT / "examples" / "train_digits.py", tmp_path)
    assert "held-out accuracy: 9" in call(sys.executable, example, "--device", "cpu", **options)
