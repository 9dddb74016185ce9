"""The benchmark's checks and arithmetic. Every timing here is made up."""

import dataclasses
import inspect
import json
import os
import subprocess
import sys
import types

import numpy as np
import pytest

from mila_py import ops
from mila_py.bench import (
    OpWorkload,
    Result,
    StepWorkload,
    array_code,
    engine,
    memory,
    pytorch,
    run,
    scaling,
    table,
    workload_names,
    workloads_of,
)
from mila_py.bench.floors import FLOORS, Verdict, verdicts
from mila_py.bench.workload import BOTH, FORWARD
from mila_py.bench.workloads import adamw, encoder, language_model, sgd
from mila_py.bench.workloads.cosine_loss import cosine_embedding_loss, cosine_similarity
from mila_py.bench.workloads.residual import WORKLOADS as RESIDUALS
from mila_py.bench.workloads.residual import add, add_into
from mila_py.cli import main
from mila_py.ops.cosine_loss import CosineLossConfig, CosineLossOp, CpuCosineLossOp
from mila_py.ops.residual import ResidualConfig, ResidualOp
from mila_py.testing.trial import Trial
from mila_py.tuning import limits
from mila_py.tuning.timer import Timing
from mila_py.tuning.work import Limits, Work

COSINE = OpWorkload(CosineLossOp, CosineLossConfig(), (4, 32), [cosine_similarity], fixed=("b",))
ADD = OpWorkload(ResidualOp, ResidualConfig(), (256,), [add], into=add_into, passes=(FORWARD,))
SMALL_ADD = ["bench", "residual", "--device", "cpu", "--match", " 256 "]


class AlwaysOne(CpuCosineLossOp):
    """Nearly right on independent noise, and very fast."""

    def _forward(self, a, b, output, state):
        output.fill(1)


@pytest.fixture
def torch(monkeypatch):
    """PyTorch with a compiler that changes nothing, and malloc left alone."""
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(torch.compiler, "reset", lambda: None)
    monkeypatch.setattr(pytorch, "remove_page_faults", lambda: True)
    return torch


@pytest.fixture
def times(monkeypatch):
    """Seconds by a contender's name or kind, in place of the timer's."""
    times = {"ours": 1e-6, "eager": 8e-6, "compiled": 4e-6, "copy": 5e-7, "read": 1e-7}
    times |= {"launch": 1e-7, "peak": 1e-3}

    def measure(clock, contenders, seconds, used):
        for calls in contenders.values():
            calls[0]()
        return {n: Timing(times.get(n, times[n.split()[0]]), 0.0, 6) for n in contenders}

    monkeypatch.setattr(engine, "measure", measure)
    return times


def test_bytes_and_ratios(cpu, torch, times):
    times["eager cosine_embedding_loss"] = 6e-6
    workload = dataclasses.replace(COSINE, formulas=[cosine_similarity, cosine_embedding_loss])
    forward, both = run(cpu, workload)
    assert (forward.passes, both.passes, both.rejected) == (FORWARD, BOTH, {})
    assert (forward.work.bytes_moved, both.work.bytes_moved) == (2 * 512 + 4, 5 * 512 + 8)
    assert (both.ratio("eager"), both.ratio("compiled")) == pytest.approx((6, 4))
    assert both.bandwidth == pytest.approx(2568e6)
    assert both.share_of_copy == pytest.approx(2568e6 / (limits._LEAST_ON_CPU / 5e-7))


def test_a_wrong_kernel_gets_no_time(cpu, times):
    (result,) = run(cpu, dataclasses.replace(COSINE, op_class=AlwaysOne), peers=False)
    assert result.timings == {}
    assert "the output is wrong" in result.rejected["ours"]
    assert "WRONG" in table.lines(result)[0]


def test_a_peer_that_does_another_job_gets_no_time(cpu, torch, times):
    def summed(torch, a, b):
        return cosine_similarity(torch, a, b) * len(a)

    def wrong_gradient(torch, a, b):
        return cosine_similarity(torch, a, b) + (a - a.detach()).sum()

    def not_a_number(torch, a, b):
        return cosine_similarity(torch, a, b) * float("nan")

    formulas = [summed, wrong_gradient, not_a_number]
    forward, both = run(cpu, dataclasses.replace(COSINE, formulas=formulas))
    assert [name for name in forward.timings if "eager" in name] == ["eager wrong_gradient"]
    assert both.ratio("eager") is None
    assert "the gradient of a is wrong" in both.rejected["eager wrong_gradient"]
    assert both.seconds() == times["ours"]


def test_a_peer_that_writes_nothing_gets_no_time(cpu, torch, times):
    def idle(torch, out, a, b):
        return lambda: None

    (result,) = run(cpu, dataclasses.replace(ADD, into=idle))
    assert list(result.rejected) == ["eager idle"]


def test_a_compiler_that_fails_costs_only_its_column(cpu, torch, times, monkeypatch):
    def fail(function, **options):
        raise RuntimeError("no C++ compiler\nand a long story")

    monkeypatch.setattr(torch, "compile", fail)
    (result,) = run(cpu, ADD)
    assert result.rejected == {"compiled add": "no C++ compiler"}
    assert result.ratio("eager") == pytest.approx(8)


@pytest.mark.parametrize(("module", "passes"), [(adamw, 7), (sgd, 5)])
def test_an_optimizer_is_checked_on_both_sides(cpu, torch, times, module, passes):
    workload = dataclasses.replace(module.WORKLOADS[0], shapes=[(3, 50), (7,)])
    (result,) = run(cpu, workload)
    assert (result.rejected, result.work.bytes_moved) == ({}, passes * 4 * 157)
    assert result.ratio("eager") == pytest.approx(8)

    def without_decay(parameters, **settings):
        return workload.optimizer(parameters, **settings | {"weight_decay": 0.0})

    (result,) = run(cpu, dataclasses.replace(workload, optimizer=without_decay))
    assert (result.timings, list(result.rejected)) == ({}, ["ours"])


def test_pytorch_shares_memory_in_every_dtype(cpu, torch, dtype):
    tensor = cpu.tensor([1.5, -2.0], dtype)
    view = pytorch.view(torch, tensor)
    assert (view.data_ptr(), view.tolist()) == (tensor.address, [1.5, -2.0])


def test_the_simulator_runs_rotated_inputs_and_reports_no_time(cuda, sim, monkeypatch):
    monkeypatch.setattr(limits, "cache_bytes", lambda context: 4096)
    (contest,) = ADD.contests(cuda, None)
    with sim.measure() as measured:
        for call in contest.calls:
            call()
    assert len({base for launch in measured.launches for base in launch.loaded_by_allocation}) == 6
    (result,) = run(cuda, ADD, peers=False)
    assert (result.timings, result.rejected, result.share_of_copy) == ({}, {}, None)
    assert "tells no time" in table.lines(result)[0]


def test_a_gpu_adds_cupys_array_code_and_graph_replay(cuda, times, monkeypatch):
    times |= {"cupy": 3e-6, "graph": 7e-7}
    monkeypatch.setattr(pytorch, "load", lambda context: None)
    monkeypatch.setattr(engine, "tells_time", lambda clock: True)
    monkeypatch.setattr(limits, "_LEAST_ON_GPU", 4096)
    monkeypatch.setattr(limits, "cache_bytes", lambda context: 4096)
    (result,) = run(cuda, RESIDUALS[0])
    assert (result.rejected, result.bound) == ({}, "memory")
    assert table.lines(result, on_gpu=True)[0].split()[-3:] == ["3.00×", "0.70", "µs"]
    (result,) = run(cuda, dataclasses.replace(ADD, array_code=lambda cupy, a, b: a - b))
    assert list(result.rejected) == ["cupy arrays"]


@pytest.mark.parametrize(
    ("op_class", "config", "shape"),
    [
        (ops.ActivationOp, ops.ActivationConfig("silu"), (5, 9)),
        (ops.CrossEntropyOp, ops.CrossEntropyConfig(), (37, 9)),
        (ops.AttentionOp, ops.AttentionConfig(4, 8, num_kv_heads=2), (2, 5, 64)),
    ],
)
def test_array_code_computes_the_reference(cpu, op_class, config, shape):
    trial = Trial(op_class(cpu, config), shape)
    inputs = {name: trial.host(tensor) for name, tensor in trial.inputs.items()}
    found = array_code._FORMULAS[op_class.__name__](np, config, **inputs)
    np.testing.assert_allclose(found, trial.op.reference(list(inputs.values()), {}), atol=1e-12)


def test_a_step_that_differs_from_its_peers_gets_no_time(cpu, torch, times):
    def job(loss):
        return lambda *arguments: lambda: np.float32(loss)

    (same,) = run(cpu, StepWorkload("job", job(2), {"eager theirs": job(2.001)}))
    assert same.ratio("eager") == pytest.approx(8)
    (alone,) = run(cpu, StepWorkload("job", job(2), {"eager theirs": lambda *arguments: 1 / 0}))
    assert same.checked and table.lines(alone)[-1] == "  not checked: no peer ran"
    (other,) = run(cpu, StepWorkload("job", job(2), {"eager theirs": job(2.1)}))
    assert other.timings == {} and "differs from eager theirs" in other.rejected["ours"]


@pytest.mark.parametrize("name", workload_names())
def test_every_formula_takes_what_its_op_has(cpu, name):
    for workload in workloads_of(name):
        if isinstance(workload, OpWorkload):
            op = workload.op_class(cpu, workload.config, workload.dtype)
            specs = [*op.input_specs(workload.shape), *op.parameter_specs()]
            for formula in workload.formulas:
                inspect.signature(formula).bind("torch", **{spec.name: None for spec in specs})


@pytest.mark.parametrize("workload", language_model.WORKLOADS, ids=lambda workload: workload.label)
def test_the_language_model_s_peers_do_its_job(cpu, torch, times, monkeypatch, workload):
    sizes = {"embedding_dim": 18, "feed_forward_dim": 16, "num_layers": 1, "vocab_size": 64}
    monkeypatch.setattr(
        language_model, "CONFIG", dataclasses.replace(language_model.CONFIG, **sizes)
    )
    chats = [chat._replace(ids=chat.ids % 64) for chat in language_model._CHATS]
    monkeypatch.setattr(language_model, "_CHATS", chats)
    monkeypatch.setattr(language_model, "_IDS", language_model._IDS[:, :17] % 64)
    monkeypatch.setattr(language_model, "_PROMPT", [3, 5, 8])
    monkeypatch.setattr(memory, "peak", lambda context, job: None)
    (result,) = run(cpu, workload)
    assert (result.rejected, result.checked, result.ratio("eager")) == ({}, True, 8)


@pytest.mark.parametrize("workload", encoder.WORKLOADS, ids=lambda workload: workload.label)
def test_the_encoders_peers_do_their_job(cpu, torch, times, monkeypatch, workload):
    sizes = {"embedding_dim": 32, "num_heads": 1, "feed_forward_dim": 16, "num_layers": 1}
    for name in ("CONFIG", "MPNET"):
        monkeypatch.setattr(encoder, name, dataclasses.replace(getattr(encoder, name), **sizes))
    monkeypatch.setattr(memory, "peak", lambda context, job: None)
    (result,) = run(cpu, workload)
    assert (result.rejected, result.checked, result.ratio("eager")) == ({}, True, 8)


def test_every_floor_has_a_workload_and_pytorch_is_not_imported():
    workloads = [workload for name in workload_names() for workload in workloads_of(name)]
    assert len({workload.label for workload in workloads}) == len(workloads)
    assert set(FLOORS) <= {(w.label, passes) for w in workloads for passes in w.passes}
    script = (
        "import sys, mila_py.bench as b; list(map(b.workloads_of, b.workload_names()));"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("against", "figure", "share", "outcome"),
    [
        ("eager", 1.5, 0.95, "met at its limit"),
        ("eager", 1.5, 0.85, "missed"),
        ("eager", 0.9, 0.95, "missed"),
        ("memory", 1.5, 0.95, "missed"),
    ],
)
def test_an_op_at_its_limit_need_only_be_ahead(against, figure, share, outcome):
    assert Verdict("op", "forward", against, 3, figure, False, share).outcome == outcome


@pytest.mark.parametrize(
    ("seconds", "read_spread", "outcome"),
    [(1.4, 0, "met"), (1.45, 0, "missed"), (1.4, 4, "too noisy to tell")],
)
def test_a_floor_can_be_a_share_of_the_limit(seconds, read_spread, outcome):
    """The limit is a read's, which takes 1 s. A copy would take 2."""
    timings = {"ours": Timing(seconds, 0, 6), "read": Timing(1, read_spread, 6)}
    label = "CosineLossOp 4096×4096 fp32"
    result = Result(label, FORWARD, timings, work=Work(100, 100), limits=Limits(0, 50, 100))
    (verdict,) = verdicts(result)
    assert verdict.outcome == outcome and "floor    70%" in str(verdict)


@pytest.mark.parametrize(("seconds", "outcome"), [(1e-6, "met"), (9e-6, "missed")])
def test_the_command_holds_results_to_their_floors(
    torch, times, tmp_path, capsys, seconds, outcome
):
    times["ours"], path = seconds, tmp_path / "figures.json"
    status = main([*SMALL_ADD, "--strict", "--json", str(path)])
    assert status == (outcome == "missed")
    assert capsys.readouterr().out.rstrip().endswith(outcome)
    report = json.loads(path.read_text())
    assert [floor["outcome"] for floor in report["floors"]] == [outcome]
    assert [rows[0]["seconds"] for rows in report["results"].values()] == [seconds] * 2


@pytest.mark.parametrize("noise", [{"spread": 4.0}, {"waiting": 0.8}])
@pytest.mark.parametrize("kind", ["ours", "eager"])
def test_noisy_times_give_no_ratio_and_no_verdict(
    torch, times, tmp_path, capsys, monkeypatch, kind, noise
):
    steady, path = engine.measure, tmp_path / "figures.json"

    def measure(*arguments, **options):
        timings = steady(*arguments, **options).items()
        return {n: dataclasses.replace(t, **noise) if kind in n else t for n, t in timings}

    monkeypatch.setattr(engine, "measure", measure)
    assert main([*SMALL_ADD, "--strict", "--page-faults", "removed", "--json", str(path)]) == 1
    printed, report = capsys.readouterr().out, json.loads(path.read_text())
    assert f"too noisy to compare: for {kind}" in printed and "8.00×" not in printed
    assert [(f["figure"], f["outcome"]) for f in report["floors"]] == [(None, "too noisy to tell")]
    ((result,),) = report["results"].values()
    assert result["ratios"]["eager"] is None and result["seconds"] == 1e-6
    # What is held against a steady contender stays.
    assert (result["share_of_limit"] is None) == (kind == "ours")


def test_noise_that_passes_is_measured_again(cpu, times, monkeypatch):
    spreads = iter([4.0, 0.0])

    def measure(clock, contenders, seconds, used):
        return dict.fromkeys(contenders, Timing(1e-6, next(spreads), 6))

    monkeypatch.setattr(engine, "measure", measure)
    (result,) = run(cpu, ADD, peers=False)
    assert result.any_noise is None and result.share_of_limit


@pytest.mark.parametrize(
    ("ratios", "strict", "given"),
    [
        ([1.2], True, 1.2),
        ([0.9], False, 0.9),
        ([0.9, 1.3, 1.4, 1.2, 0.8, 1.1, 1.5, 1.0, 1.6], True, 1.2),
        ([1.1, 0.7, 0.6, 0.8, 1.2, 0.9, 0.5, 1.3, 0.4], True, 0.8),  # A lucky first one is no help.
    ],
)
def test_a_result_near_its_floor_is_the_median_of_several(cpu, ratios, strict, given):
    left = iter(ratios)

    def timer():
        timings = {"ours": Timing(1, 0, 6), "eager": Timing(next(left), 0, 6)}
        return Result("ResidualOp 256 fp32", FORWARD, timings)  # Its floor is 1.

    workload = types.SimpleNamespace(contests=lambda context, torch: [timer])
    (result,) = run(cpu, workload, peers=False, strict=strict)
    assert result.ratio("eager") == given and next(left, None) is None


@pytest.mark.parametrize(
    ("strict", "spread", "seconds_each", "calls"),
    [(False, 4, 1, 1), (True, 4, 1, 24), (True, 4, 30, 8), (True, 0, 20, 5), (True, 0, 100, 3)],
)
def test_a_slow_or_noisy_job_is_not_repeated_for_long(
    cpu, monkeypatch, strict, spread, seconds_each, calls
):
    made = []

    def timer():
        timings = {"ours": Timing(1, spread, 6), "eager": Timing(0.9, 0, 6)}
        made.append(Result("ResidualOp 256 fp32", FORWARD, timings))
        return made[-1]

    clock = types.SimpleNamespace(monotonic=lambda: len(made) * seconds_each)
    monkeypatch.setattr(engine, "time", clock)
    workload = types.SimpleNamespace(contests=lambda context, torch: [timer])
    (result,) = run(cpu, workload, peers=False, strict=strict)
    assert len(made) == calls
    assert [v.outcome for v in verdicts(result)] == ["too noisy to tell" if spread else "missed"]


def test_an_op_at_its_limit_is_only_as_clear_as_it_is_ahead():
    assert Verdict("op", "forward", "eager", 3, 1.01, False, 1.2).margin == 1.01


def test_the_report_replaces_only_a_report(times, tmp_path):
    def write(path):
        assert main([*SMALL_ADD, "--no-peers", "--json", str(path)]) == 0

    times["ours"], target, link = 1e-6, tmp_path / "target", tmp_path / "link"
    write(target)
    link.symlink_to(target)
    write(link)
    assert link.is_symlink()
    target.write_text("notes")
    write(link)
    assert target.read_text() == "notes" and json.loads(link.read_text())["format"] == 1
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write(pipe)
        assert pipe.is_fifo() and json.load(reader)["format"] == 1


def test_the_command_fails_on_a_wrong_result_and_plots_the_rest(
    torch, times, tmp_path, monkeypatch, capsys
):
    from mila_py.bench import plot

    figures, draw, path = [], plot.draw, tmp_path / "plot.svg"
    wrong = dataclasses.replace(COSINE, op_class=AlwaysOne)
    monkeypatch.setattr("mila_py.bench.workloads_of", lambda name: [wrong, ADD])
    monkeypatch.setattr(plot, "draw", lambda *given: figures.append(draw(*given)) or figures[0])
    assert main(["bench", "residual", "--device", "cpu", "--plot", str(path)]) == 1
    assert "WRONG" in capsys.readouterr().out and "<svg" in path.read_text()
    shares, ratios = figures[0].axes
    assert [bar.get_width() for bar in shares.patches] == pytest.approx([0.1])
    assert [points.get_offsets()[0, 0] for points in ratios.collections] == pytest.approx([8, 4])


@pytest.mark.parametrize(("growth", "status"), [(12, 0), (14, 1)])
def test_time_may_grow_only_as_the_work_does(monkeypatch, tmp_path, growth, status):
    ours, path = iter([1e-3, growth * 1e-3]), tmp_path / "growth.json"

    def measure(clock, contenders, seconds, used):
        return dict.fromkeys(contenders, Timing(1e-4, 0, 6)) | {"ours": Timing(next(ours), 0, 6)}

    monkeypatch.setattr(engine, "measure", measure)
    monkeypatch.setattr(scaling, "_MOST_ELEMENTS", 1000)
    monkeypatch.setattr("mila_py.bench.memory.peak", lambda context, call, held: held)
    arguments = ["bench", "residual", "--device", "cpu", "--scaling", "--strict"]
    assert main([*arguments, "--json", str(path)]) == status
    (found,) = json.loads(path.read_text())["scaling"]
    assert found["shapes"] == [[64], [640]]
    assert [found[name] for name in ("time", "work", "memory")] == pytest.approx([growth, 10, 10])


def test_the_command_works_without_pytorch(times, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(pytorch, "remove_page_faults", lambda: True)
    assert main(SMALL_ADD) == 0
    assert capsys.readouterr().out.rstrip().endswith("not measured")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rmsnorm"], "the benchmarks are"),
        (["--match", "7x7"], "fits none"),
        (["--seconds", "0"], "must be positive"),
        (["--json", "no/such/folder.json"], "a folder that exists"),
        (["--device", "tpu"], "tpu"),
        (["--plot", "plot.txt"], "must end in"),
        (["--scaling", "--match", "256"], "takes neither"),
        (["--strict", "--page-faults", "kept"], "would check nothing"),
        (["adamw", "--dtype", "bf16"], "no workload in bf16"),
    ],
)
def test_the_command_refuses_bad_arguments(arguments, message, capsys):
    assert main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err
