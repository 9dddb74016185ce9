"""A user's op with three parameters: checked, trained and tuned."""

import ast
import importlib
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from examples import custom_op
from mila_py import cli
from mila_py.testing import check_op
from mila_py.testing.trial import Trial
from mila_py.tuning import search
from mila_py.tuning.timer import Timing


@pytest.fixture
def losses(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["custom_op.py", *arguments])
        custom_op.main()
        output = capsys.readouterr().out
        assert "agrees with its reference" in output and "tanh: DynamicTanhOp" in output
        return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]

    return run


def make(context, dtype="fp32"):
    return custom_op.DynamicTanhOp(context, custom_op.DynamicTanhConfig(), dtype)


def test_it_learns(losses):
    first, *_, last = losses("--device", "cpu")
    assert first > 0.6 and last < 0.01


def test_cuda_trains_as_the_cpu_does(losses, cuda):
    found, expected = (losses("--device", device, "--steps", "4") for device in ("cuda", "cpu"))
    np.testing.assert_allclose(found, expected, atol=2e-5)
    assert found[-1] < found[0]


def test_it_runs_in_16_bits(losses, cuda):
    first, last = losses("--device", "cuda", "--dtype", "bf16", "--steps", "4")
    assert last < first


@pytest.mark.parametrize(("shape", "offset"), [((1,), 0), ((2, 19, 70), 1)])
def test_any_shape_and_address(ctx, shape, offset):
    check_op(make(ctx), shape, offset=offset)


def test_16_bits_on_the_cpu(cpu):
    check_op(make(cpu, "bf16"), (19, 70))


def test_a_frozen_parameter_and_an_absent_input_gradient_are_skipped(ctx):
    whole, part = (Trial(make(ctx), (9, 40)) for _ in range(2))
    part.op.freeze("weight")
    for trial, input_grad in ((whole, whole.input_grads["input"]), (part, None)):
        trial.forward()
        trial.op.backward(trial.inputs["input"], trial.output_grad, input_grad)
    assert not part.gradients["weight"].numpy().any()
    for name in ("alpha", "bias"):
        np.testing.assert_array_equal(part.gradients[name].numpy(), whole.gradients[name].numpy())


def test_the_tuner_checks_each_of_its_schedules(ctx, monkeypatch, capsys):
    def measure(clock, contenders, seconds):
        return dict.fromkeys(contenders, Timing(1e-6, 0.0, 6))

    monkeypatch.setattr(search, "measure", measure)
    monkeypatch.setattr(sys, "path", list(sys.path))
    name = "examples.custom_op:DynamicTanhOp"
    assert cli.main(["tune", name, "--shape", "37x67", "--device", str(ctx.device)]) == 0
    tried, repeats = re.search(r"(\d+) tried, 0 rejected, (\d+) ", capsys.readouterr().out).groups()
    assert int(tried) + int(repeats) == len(make(ctx).schedules)


def test_it_imports_only_public_names():
    for node in ast.walk(ast.parse(Path(custom_op.__file__).read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("mila_py"):
            module = importlib.import_module(node.module)
            for alias in node.names:
                assert alias.name in module.__all__ or getattr(module, alias.name).__all__
        elif isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_")


@pytest.mark.parametrize("arguments", [["--steps", "0"], ["--device", "tpu"]])
def test_bad_arguments(losses, arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        losses(*arguments)
    assert arguments[1] in capsys.readouterr().err.splitlines()[-1]
