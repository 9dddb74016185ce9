"""The visit script, with stand-ins for the interpreter and compute-sanitizer."""

import subprocess
import sys

import pytest

from tools import gpu_visit


@pytest.fixture
def visit(tmp_path, monkeypatch):
    """Runs the script with an interpreter that acts on its arguments as `cases` says."""
    monkeypatch.setenv("OUT", str(tmp_path / "out"))

    def script(name, body):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
        return str(tmp_path / name)

    def run(cases="", *arguments, sanitizer='shift 4; exec "$@"'):
        python = script("python", f'echo "ran $* in $PYTHONPATH"\ncase "$*" in {cases} esac')
        tool = script("sanitizer", sanitizer) if sanitizer else str(tmp_path / "absent")
        status = gpu_visit.main(["--python", python, "--sanitizer", tool, *arguments])
        lines = (tmp_path / "out/summary.txt").read_text().splitlines()
        return status, dict(line.split(maxsplit=1) for line in lines)

    return run


def test_every_step_runs_from_the_tree_and_leaves_a_log(visit, tmp_path):
    assert visit() == (0, dict.fromkeys(gpu_visit.STEPS, "passed"))
    logs = {name: (tmp_path / f"out/{name}.log").read_text() for name in gpu_visit.STEPS}
    assert f"ran -m mila_py info in {gpu_visit.ROOT}" in logs["info"]
    assert f"ran -m mila_py bench --device cuda --json {tmp_path}/out/" in logs["benchmark"]
    for tool in gpu_visit.SANITIZERS:
        assert f"--tool {tool} --error-exitcode 1" in logs[tool]
        assert "ran -c import sys, cupy; cupy.cuda.set_allocator(None)" in logs[tool]


def test_the_visit_goes_on_after_a_failure_and_a_hang(visit):
    status, results = visit(
        '*"mila_py check"*) exit 3;; *"-m pytest"*) sleep 600;;',
        *("--limit", "2"),
        sanitizer='[ "$2" != racecheck ]',
    )
    assert status == 1
    assert results == dict.fromkeys(gpu_visit.STEPS, "passed") | {
        "check": "FAILED with status 3",
        "suite": "TIMED OUT after 2 s",
        "racecheck": "FAILED with status 1",
    }


def test_a_missing_tool_is_not_a_pass(visit):
    status, results = visit('*"import pytest"*) exit 1;;', sanitizer=None)
    assert status == 2
    skipped = {name for name, result in results.items() if result.startswith("not run")}
    assert skipped == {"suite", *gpu_visit.SANITIZERS}


def test_without_a_gpu_the_simulator_does_not_count(visit):
    status, results = visit("*getDeviceCount*) exit 1;;", "info", "suite")
    assert status == 2
    assert results == {"info": "passed", "suite": "not run: CuPy finds no GPU (see probes.log)"}


def test_the_script_starts_from_any_folder_with_no_packages(tmp_path):
    command = [sys.executable, "-S", gpu_visit.__file__, "nothing"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert "the steps are info, check" in done.stderr


def test_the_sanitized_program_runs_the_full_check_without_the_pool(monkeypatch):
    import cupy

    from mila_py import cli

    calls = []
    monkeypatch.setattr(cupy.cuda, "set_allocator", calls.append)
    monkeypatch.setattr(cli.check, "run", lambda o: calls.append((o.device, o.full)) or 1)
    with pytest.raises(SystemExit, match="1"):
        exec(gpu_visit._CHECK_WITHOUT_POOL)
    assert calls == [None, ("cuda", True)]
