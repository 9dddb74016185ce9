"""Queued work is visible only where something orders it."""

import math

import numpy as np
import pytest

from tools import gpusim

SOURCE = """
template <int STEP> __global__ void add(const int* x, int* y) {
    y[threadIdx.x] = x[threadIdx.x] + STEP;
}
"""


@pytest.fixture(scope="module")
def module(cp):
    return cp.RawModule(code=SOURCE, name_expressions=["add<1>", "add<2>"])


@pytest.fixture
def add(module):
    kernel = module.get_function("add<1>")
    return lambda x, y, stream=None: kernel((1,), (y.size,), (x, y), stream=stream)


@pytest.fixture
def buffers(cp, sim):
    arrays = [cp.zeros(8, np.int32) for _ in range(3)]
    sim.synchronize()
    return arrays


@pytest.fixture
def streams(cp):
    return [cp.cuda.Stream(non_blocking=True) for _ in range(2)]


def pinned(cp, size):
    return np.frombuffer(cp.cuda.alloc_pinned_memory(4 * size), np.int32, size)


def test_the_host_sees_a_copy_only_after_waiting(cp, add, buffers, streams):
    (x, y, _), (stream, _) = buffers, streams
    host = pinned(cp, 8)
    host[:] = -1
    add(x, y, stream)
    y.get(stream=stream, out=host, blocking=False)
    assert not stream.done
    assert (host == -1).all()
    stream.synchronize()
    assert (host == 1).all()


def test_pinned_memory_is_read_late_and_pageable_memory_at_once(cp, buffers, streams):
    (x, y, _), (stream, _) = buffers, streams
    late, early = pinned(cp, 8), np.empty(8, np.int32)
    for device, host in ((x, late), (y, early)):
        host[:] = 1
        cp.cuda.runtime.memcpyAsync(device.data.ptr, host.ctypes.data, 32, 1, stream.ptr)
        host[:] = 2
    assert (x.get(stream=stream)[0], y.get(stream=stream)[0]) == (2, 1)


@pytest.mark.parametrize("first_to_run", [0, 1])
@pytest.mark.parametrize("hazard", ["read after write", "write after read"])
def test_unordered_streams_race(sim, add, buffers, streams, hazard, first_to_run):
    x, y, z = buffers
    add(x, y, streams[0])
    add(*((y, z) if hazard == "read after write" else (z, x)), streams[1])
    with pytest.raises(gpusim.RaceError, match="nothing orders the two streams"):
        streams[first_to_run].synchronize()
        sim.synchronize()


def test_streams_may_share_inputs_and_parts_of_a_buffer(sim, add, buffers, streams):
    x, y, _ = buffers
    add(x, y[:3], streams[0])
    add(x, y[3:], streams[1])
    sim.synchronize()
    assert (y.get() == 1).all()


def test_an_event_orders_what_came_before_it(sim, add, buffers, streams):
    (x, y, z), (first, second) = buffers, streams
    add(x, y, first)
    second.wait_event(first.record())
    add(x, x, first)
    add(y, z, second)
    assert (z.get(stream=second) == 2).all()
    assert not first.done
    add(x, z, second)
    with pytest.raises(gpusim.RaceError):
        sim.synchronize()


def test_the_default_stream_orders_blocking_streams_only(cp, sim, add, buffers, streams):
    x, y, z = buffers
    blocking = cp.cuda.Stream()
    add(x, y)
    add(y, z, blocking)
    add(z, x)
    assert (x.get() == 3).all()
    add(x, y, streams[0])
    assert (y.get() == 1).all()
    with pytest.raises(gpusim.RaceError):
        sim.synchronize()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_polling_ends_and_time_is_unknown(cp, add, buffers, streams):
    x, y, _ = buffers
    external = cp.cuda.ExternalStream(streams[0].ptr)
    start = external.record()
    add(x, y, external)
    end = external.record()
    while not end.done:
        pass
    assert (y.get() == 1).all()
    assert math.isnan(cp.cuda.get_elapsed_time(start, end))


def test_freeing_waits_for_queued_work(cp, add, buffers, streams):
    with streams[0]:
        add(cp.zeros(8, np.int32), buffers[0])
    assert (buffers[0].get() == 1).all()


def test_the_pool_reuses_memory(cp, sim, add):
    pool = cp.cuda.MemoryPool()
    with cp.cuda.using_allocator(pool.malloc), sim.measure() as measured:
        for _ in range(3):
            x = cp.zeros(8, np.int32)
            add(x, x)
            assert (x.get() == 1).all()
            del x
    assert measured.allocations == 1


def test_copies_carry_unwritten_bytes(cp, sim, add):
    x, y = cp.empty(8, np.int32), cp.empty(8, np.int32)
    x[:4].set(np.arange(4, dtype=np.int32))
    y.data.copy_from_device(x.data, 32)
    np.testing.assert_array_equal(y.get()[:4], np.arange(4))
    assert np.isnan(y.get()[4:].view(np.float32)).all()
    add(y, x)
    with pytest.raises(gpusim.UnwrittenReadError, match=r"thread \(4, 0, 0\)"):
        sim.synchronize()


def test_copies_are_bounded_and_memory_is_finite(cp, buffers):
    x, y, _ = buffers
    with pytest.raises(gpusim.OutOfBoundsError, match="memcpy"):
        cp.cuda.runtime.memcpyAsync(y.data.ptr + 1, x.data.ptr, 32, 3, 0)
    with pytest.raises(gpusim.OutOfBoundsError, match="memset"):
        cp.cuda.runtime.memsetAsync(y.data.ptr, 0, 33, 0)
    with pytest.raises(cp.cuda.runtime.CUDARuntimeError, match="cudaErrorMemoryAllocation"):
        cp.empty(cp.cuda.runtime.memGetInfo()[1] + 1, np.uint8)


def test_a_graph_runs_when_launched(cp, sim, add, buffers, streams):
    (x, y, _), (stream, side) = buffers, streams
    with sim.measure() as captured, stream:
        stream.begin_capture()
        y.data.memset_async(0, 4)
        side.wait_event(stream.record())
        add(y, x, side)
        stream.wait_event(side.record())
        y.data.copy_from_device_async(x.data, 32)
        graph = stream.end_capture()
    assert not captured.launches
    assert not x.get().any()
    with sim.measure() as replayed:
        graph.launch(stream)
        graph.launch(stream)
    assert list(y.get()) == [1] + [2] * 7
    assert replayed.graph_launches == 2
    assert [launch.in_graph for launch in replayed.launches] == [True, True]


@pytest.mark.parametrize("mistake", ["synchronize", "device", "legacy", "malloc", "unjoined"])
def test_mistakes_invalidate_a_capture(cp, add, buffers, streams, mistake):
    x, y, _ = buffers
    stream, error = cp.cuda.Stream(), cp.cuda.runtime.CUDARuntimeError
    stream.begin_capture(cp.cuda.runtime.streamCaptureModeGlobal)
    if mistake == "unjoined":
        streams[0].wait_event(stream.record())
        add(x, y, streams[0])
    else:
        with pytest.raises(error, match="cudaErrorStreamCapture"):
            {
                "synchronize": stream.synchronize,
                "device": cp.cuda.Device().synchronize,
                "legacy": lambda: add(x, y),
                "malloc": lambda: cp.empty(1),
            }[mistake]()
    with pytest.raises(error, match=r"cudaErrorStreamCapture(Invalidated|Unjoined)"):
        stream.end_capture()
    assert not stream.is_capturing()


def test_a_graph_keeps_nothing_alive(cp, add, buffers, streams):
    stream, temporary = streams[0], cp.empty(8, np.int32)
    stream.begin_capture()
    add(buffers[0], temporary, stream)
    graph = stream.end_capture()
    del temporary
    graph.launch(stream)
    with pytest.raises(gpusim.OutOfBoundsError):
        stream.synchronize()


def test_measurement(cp, sim, module, add, buffers, streams):
    x, y, z = buffers
    add(x, z)
    with sim.measure() as measured:
        module.get_function("add<2>")((1,), (5,), (x, y), stream=streams[0])
        assert "add<2>" not in sim.executed
    (launch,) = measured.launches
    assert (launch.kernel, launch.grid, launch.block) == ("add<2>", (1, 1, 1), (5, 1, 1))
    assert (launch.bytes_loaded, launch.bytes_stored) == (20, 20)
    assert launch.loaded_by_allocation == {x.data.ptr: 20}
    assert launch.stored_by_allocation == {y.data.ptr: 20}
    assert "add<2>" in sim.executed
