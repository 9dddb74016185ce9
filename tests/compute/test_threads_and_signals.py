"""Signals, CPU quotas and threads that share a context."""

import gc
import inspect
import io
import itertools
import os
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import mila_py as mila
from mila_py.compute.cpu import cores
from mila_py.compute.runtime import compiling, range_flags
from mila_py.interrupts import uninterrupted
from mila_py.ops import RmsNormConfig, RmsNormOp, TokenEmbeddingConfig, TokenEmbeddingOp


def test_ctrl_c_waits_for_the_outermost_block_and_is_not_lost():
    before, done = signal.getsignal(signal.SIGINT), []
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), uninterrupted():
            with compiling.compiling():
                signal.raise_signal(signal.SIGINT)
            done.append(True)
        assert done and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)


def test_compiling_frees_its_garbage_and_leaves_the_programs_frozen_objects():
    class Cycle:
        def __init__(self):
            self.itself = self

    gc.freeze()
    try:
        with compiling.compiling():
            garbage = weakref.ref(Cycle())
        assert garbage() is None and gc.isenabled() and gc.get_freeze_count()
    finally:
        gc.unfreeze()


class Screen(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty, self.written = lambda: is_terminal, threading.Event()

    def write(self, text):
        self.written.set()
        return super().write(text)


@pytest.mark.parametrize(
    ("is_terminal", "noticeable", "lines"), [(True, 0, 1), (True, 3600, 0), (False, 0, 0)]
)
def test_a_terminal_is_told_once_of_a_long_compile(monkeypatch, is_terminal, noticeable, lines):
    monkeypatch.setattr(sys, "stderr", screen := Screen(is_terminal))
    monkeypatch.setattr(compiling, "_notice", compiling._Notice())
    monkeypatch.setattr(compiling, "_QUICK_SECONDS", 0)
    monkeypatch.setattr(compiling, "_NOTICEABLE_SECONDS", noticeable)
    threads = threading.active_count()
    for _ in range(2):
        with compiling.compiling():
            screen.written.wait(60 if lines else 0.02)
            screen.written.set()
    assert screen.getvalue().count("compiling kernels") == lines
    assert threading.active_count() == threads


V1 = "cpu,cpuacct/cpu.cfs_"


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/", {"cpu.max": "5000 100000\n"}, 1),
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "9900000 100000\n"}, 64),
        ("0::/", {"cpu.max": ""}, 64),
        ("0::/pod/a:b", {"pod/cpu.max": "400 100", "pod/a:b/cpu.max": "800 100"}, 4),
        ("0::/pod/a:b", {"pod/cpu.max": "max 100", "pod/a:b/cpu.max": "800 100"}, 8),
        ("0::/mine", {"other/cpu.max": "100 100"}, 64),
        ("4:cpu,cpuacct:/docker/1\n0::/", {f"{V1}quota_us": "300", f"{V1}period_us": "100"}, 3),
        ("4:cpu,cpuacct:/", {f"{V1}quota_us": "-1", f"{V1}period_us": "100"}, 64),
        (None, {}, 64),
    ],
)
def test_a_cpu_quota_bounds_the_default_threads(monkeypatch, tmp_path, membership, files, threads):
    for name, text in {"membership": membership, **files}.items():
        if text is not None:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    assert mila.create_context("cpu").threads == threads
    assert mila.create_context("cpu", threads=70).threads == 70


def look_up(ctx):
    """Gives a function from an id to its row, not yet waited for."""
    op, y = TokenEmbeddingOp(ctx, TokenEmbeddingConfig(5, 8)), ctx.empty((1, 8))
    op.set_parameters(ctx.ones((5, 8)))
    op.build((1,))
    return lambda token: op.forward(ctx.tensor([token]), y) or y


def interrupted(call, moment):
    """Ctrl-C at one of the calls and returns in our code, where Python looks for signals."""
    events = itertools.count()

    def press(frame, event, _):
        ours = frame.f_globals.get("__name__", "").startswith("mila_py")
        generator = frame.f_code.co_flags & inspect.CO_GENERATOR  # It may be closing.
        if ours and not generator and event in ("call", "c_return") and next(events) == moment:
            signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.setprofile(press)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, handler)
    return False


def test_a_first_forward_can_be_tried_again_after_ctrl_c_at_any_moment(cpu):
    def first_forward():
        layer = mila.nn.Layer(RmsNormOp(cpu, RmsNormConfig(8)))
        layer.build(x.shape)
        return lambda: layer.forward(x)

    x = cpu.tensor([range(8)], "fp32")
    expected = first_forward()().numpy().tolist()
    for moment in itertools.count():
        if not interrupted(forward := first_forward(), moment):
            break
        assert forward().numpy().tolist() == expected
    assert moment > 100


def test_only_the_thread_with_the_bad_id_raises(ctx, monkeypatch):
    # The CPU's own check is put off, so that the other thread is sure to come first.
    monkeypatch.setattr(ctx, "_prompt_check", lambda flags: lambda: None)
    good, bad = look_up(ctx), look_up(ctx)
    with ThreadPoolExecutor(1) as other:
        other.submit(bad, 5).result()
        assert good(4).numpy().all()
        with pytest.raises(IndexError, match="a token id is outside"):
            other.submit(ctx.synchronize).result()
        bad(5)
        assert other.submit(lambda: good(4).numpy().all()).result()
        with pytest.raises(IndexError):
            ctx.synchronize()
        other.submit(bad, 5).result()
    with pytest.raises(IndexError):  # Its thread has ended without waiting.
        ctx.synchronize()
    ctx.synchronize()


def test_flags_are_reused_fill_several_blocks_and_outlive_their_ops(cpu, monkeypatch):
    monkeypatch.setattr(range_flags, "_PER_BLOCK", 2)
    flags = [cpu.range_flag(f"fault {n % 3}") for n in range(5)]
    assert len({flag.address for flag in flags}) == 5
    flags[2].fill(1)
    flags[4].fill(1)
    del flags
    assert len({cpu.range_flag("fault 0").address for _ in range(50)}) <= 2
    with pytest.raises(IndexError, match=r"^fault 2; fault 1$"):
        cpu.synchronize()
    held, in_a_hook = cpu.range_flag("fault 0"), []
    cpu.capture(lambda: in_a_hook.append(cpu.range_flag("fault 0")))
    assert in_a_hook == [held]
