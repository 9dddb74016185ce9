"""`mila-py tune` and the example."""

import runpy
import sys
from pathlib import Path

import pytest

import mila_py as mila
from mila_py.cli import main
from mila_py.cli.named_ops import make_op
from mila_py.ops import RmsNormConfig, RmsNormOp
from mila_py.testing import catalogue


def test_the_commands_choice_reaches_a_program(paper, tmp_path, capsys):
    paper.first = paper.second = {256: 2e-6, 128: 1e-6}
    path = tmp_path / "records.jsonl"
    arguments = (
        f"tune rms_norm --shape 5x264 --device cuda --dtype bf16 --trials 7 --records {path}"
    )
    assert main([*arguments.split(), "--print-source", "--config", "has_bias=false"]) == 0
    context = mila.create_context("cuda", tuning_records=path)
    norm = RmsNormOp(context, RmsNormConfig(264, has_bias=False), "bf16")
    norm.build((5, 264))
    assert norm.schedule["block_size"] == 128
    assert capsys.readouterr().out.endswith(norm.source())


def test_a_users_op_is_named_by_its_module(square, cpu, paper, monkeypatch, capsys):
    op = square(cpu)
    monkeypatch.setitem(sys.modules, "mine", sys.modules[type(op).__module__])
    monkeypatch.setattr(sys, "path", list(sys.path))
    arguments = ["tune", "mine:SquareOp", "--shape", "50", "--device", "cpu", "--config"]
    assert main([*arguments, "kinds=0,1"]) == 0
    assert "1 rejected" in capsys.readouterr().out
    assert main([*arguments, "kinds=1,3"]) == 1
    assert "no schedule of CpuSquareOp is right" in capsys.readouterr().err


@pytest.mark.parametrize("name", catalogue.op_names())
def test_every_op_has_a_config_for_a_models_shape(cpu, name):
    op = make_op(name, cpu, (2, 16, 576), [], "fp32")
    op.build((2, 16, 576))
    assert type(op.config) is type(catalogue.cases_of(name)[0].config)


@pytest.mark.parametrize(
    ("width", "settings", "heads"),
    [(2304, [], (12, 64)), (960, ["num_kv_heads=3"], (9, 64)), (768, ["num_heads=2"], (2, 128))],
)
def test_heads_follow_the_width(cpu, width, settings, heads):
    config = make_op("attention", cpu, (1, 4, width), settings, "fp32").config
    assert (config.num_heads, config.head_dim) == heads


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("rmsnorm --shape 8", "the ops are"),
        ("residual --shape 0", "sizes of at least 1"),
        ("residual --shape 1,000", "sizes of at least 1"),
        ("residual --shape 8 --trials 0", "--trials must be at least 1"),
        ("residual --shape 8 --seconds nan", "--seconds must be positive"),
        ("residual --shape 8 --config scale=2", "the fields are scaling_factor"),
        ("residual --shape 8 --config scaling_factor", "FIELD=VALUE"),
        ("residual --shape 8 --config scaling_factor=big", "scaling_factor"),
        ("residual --shape 8 --records no/such/file", "a folder that exists"),
        ("residual --shape 8 --device tpu", "tpu"),
        ("attention --shape 8", "[batch, tokens"),
        ("no_such_module:Op --shape 8", "cannot be imported"),
        ("pathlib:Path --shape 8", "subclass of Operation"),
    ],
)
def test_bad_arguments(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(["tune", "--device", "cpu", *arguments.split()]) == 2
    out, err = capsys.readouterr()
    assert message in err and not out


def test_the_example_says_why_tuning_gains_nothing(paper, monkeypatch, capsys):
    example = Path(__file__).parents[2] / "examples/tune_vector_add.py"
    monkeypatch.setattr(sys, "argv", ["", "--device", "cpu", "--sizes", "256", "100000"])
    runpy.run_path(str(example), run_name="__main__")
    _, small, large = " ".join(capsys.readouterr().out.split()).split("elements ====")
    assert "launch cost dominates" in small and "Shared memory cannot help" in small
    assert "bound by memory" in large
