"""The worker threads, in a process of their own that has four whatever the machine."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mila_py import CpuExecutionContext
from mila_py.compute.cpu import native
from mila_py.compute.cpu.language import address_of, cpu_kernel
from mila_py.compute.cpu.language.simd import IS_X86

FLUSH_TO_ZERO = 1 << 15


@cpu_kernel
def meet(chunk, chunks, arrived, seen, modes):
    """Wait for all the chunks, which can only come if each has a thread. It gives up in the end."""
    counter, turns = address_of(arrived, 0), 0
    native.add_to_word(counter, 0, 1)
    while native.read_word(counter, 0) < chunks and turns < 1 << 33:
        turns += 1
    seen[chunk], modes[chunk] = native.read_word(counter, 0), native.float_mode()


@cpu_kernel
def count(chunk, chunks, counts):
    counts[chunk] += 1


@cpu_kernel
def toggle_mode(chunk, chunks, bits):
    native.set_float_mode(native.float_mode() ^ bits)


def all_meet(threads):
    """Gives each chunk's floating-point mode."""
    ctx = CpuExecutionContext(threads)
    arrived, seen, modes = (ctx.zeros(size, "int32") for size in (2, threads, threads))
    ctx.kernel(meet).launch(threads, arrived, seen, modes)
    assert seen.numpy().tolist() == [threads] * threads
    return modes.numpy()


def run_often(chunks):
    ctx = CpuExecutionContext(3)
    counts = ctx.zeros(chunks, "int32")
    graph = ctx.capture(lambda: [ctx.kernel(count).launch(chunks, counts) for _ in range(50)])
    counts.fill(0)
    for replays in range(1, 201):
        graph.replay()
        assert (counts.numpy() == 50 * replays).all()


def workers():
    return len(os.listdir("/proc/self/task"))


def in_a_child(function):
    if (child := os.fork()) == 0:
        try:
            function()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def main():
    all_meet(1)
    before = workers()
    all_meet(2)
    assert workers() == before + 1, "a worker starts only when it is needed"
    all_meet(4)
    time.sleep(0.3)
    spent = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - spent < 0.1, "idle workers sleep"
    all_meet(4)
    assert workers() == before + 3 and threading.active_count() == 1

    if IS_X86:
        toggle = CpuExecutionContext(1).kernel(toggle_mode).launch
        for expected in FLUSH_TO_ZERO, 0:
            toggle(1, FLUSH_TO_ZERO)
            np.testing.assert_array_equal(all_meet(4) & FLUSH_TO_ZERO, expected)

    with ThreadPoolExecutor(4) as callers:
        running = [callers.submit(run_often, chunks) for chunks in (2, 3, 7, 16)]
        in_a_child(lambda: all_meet(4))
        for each in running:
            each.result()
    all_meet(4)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_workers_start_sleep_wake_serve_several_callers_and_start_again_after_a_fork():
    result = subprocess.run(
        [sys.executable, __file__],
        env={**os.environ, "NUMBA_NUM_THREADS": "4", "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    main()
