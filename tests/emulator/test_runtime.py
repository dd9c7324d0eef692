"""Memory, streams, events and arrays are as unforgiving as a GPU's."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from mpi4py import MPI

from tests.emulator import stream
from tests.emulator.backend import Emulated
from tests.emulator.core import POISON, DeviceFault
from tests.emulator.memory import raw_bytes
from tests.emulator.runtime import current_runtime


def test_arrays_are_opaque(gpu):
    x = gpu.zeros(4)
    for read in np.asarray, memoryview, list, np.sum, MPI.buffer, lambda x: x[0]:
        with pytest.raises(TypeError):
            read(x)


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ">i4", "S3", "i4,i4", "M8[s]", object])
def test_arrays_hold_only_what_cupy_can(gpu, dtype):
    with pytest.raises(ValueError, match="Unsupported dtype"):
        gpu.zeros(4, dtype)


@pytest.mark.parametrize("key", [np.s_[:], np.s_[::-1, 1::2], np.s_[1:, 3:], np.s_[2:2]], ids=str)
def test_put_keeps_strides_and_misalignment(gpu, key):
    whole = np.arange(35).astype(ml_dtypes.bfloat16).reshape(5, 7)
    view = whole[key]
    _, address, shape, strides, dtype = gpu.runtime.describe(gpu.put(view))
    assert (shape, strides, dtype) == (view.shape, view.strides, view.dtype)
    assert address % 16 == view.ctypes.data % 16
    np.testing.assert_array_equal(gpu.get(gpu.put(view)), view)
    np.testing.assert_array_equal(gpu.get(gpu.put(whole)[key]), view)


def test_work_waits_for_a_synchronise(gpu):
    runtime, x = gpu.runtime, gpu.put_late(np.arange(4, dtype=np.uint8))
    host = runtime.pinned(4)
    runtime.fill(x.address, 9, 1)
    gpu.launch("char* x", "x[1] = 8;", x, block=(1,))
    runtime.copy(host.ctypes.data, x.address, 4)
    assert gpu.peek(x).tolist() == host.tolist() == [POISON] * 4
    runtime.synchronize()
    assert host.tolist() == [9, 8, 2, 3]


def test_pinned_memory_is_read_when_the_copy_runs(gpu):
    x, host = gpu.zeros(4, np.uint8), gpu.runtime.pinned(4)
    host[:] = 1
    gpu.runtime.copy(x.address, host.ctypes.data, 4)
    host[:] = 2
    assert gpu.get(x).tolist() == [2] * 4


def test_polling_an_event_runs_the_work_before_it_and_no_more(gpu):
    x = gpu.zeros(1, np.uint8)
    event = gpu.runtime.record()
    gpu.runtime.fill(x.address, 1, 1)
    later = gpu.runtime.record()
    assert [event.done, gpu.peek(x), event.done, gpu.peek(x)] == [False, POISON, True, 0]
    gpu.runtime.synchronize()
    assert later.done


def test_a_full_queue_makes_progress(gpu):
    x = gpu.zeros(1, np.uint8)
    for _ in range(2 * stream.DEPTH):
        gpu.runtime.fill(x.address, 1, 1)
    assert gpu.peek(x) == 1
    assert 0 < len(gpu.runtime.current_stream) <= stream.DEPTH


def test_work_that_never_ends_is_no_hang(gpu, monkeypatch):
    monkeypatch.setattr(stream, "PATIENCE", 0.01)
    gpu.runtime.current_stream.submit(lambda: False)
    with pytest.raises(DeviceFault, match="deadlock"):
        gpu.runtime.synchronize()


def test_memory_is_freed_and_poisoned_in_stream_order(gpu):
    x, out = gpu.zeros(4, np.uint8), gpu.put(np.ones(4, np.uint8))
    address = x.address
    assert address % 256 == np.zeros(4, np.uint8).ctypes.data % 16 == 0
    gpu.runtime.copy(out.address, address, 4)
    del x
    with pytest.raises(DeviceFault, match="freed memory"):
        gpu.runtime.copy(out.address, address, 4)
    assert gpu.get(out).tolist() == [0] * 4
    assert raw_bytes(address, 4).tolist() == [POISON] * 4


def test_a_write_to_freed_memory_is_found(gpu):
    address = gpu.runtime.allocate(4)[0]
    gpu.runtime.synchronize()
    raw_bytes(address, 4)[:] = 0  # as a late message would
    for _ in range(3):  # enough to push it out of quarantine
        gpu.runtime.allocate(4 << 20)
    gpu.launch("", "")
    with pytest.raises(DeviceFault, match="what had been an allocation of 4 bytes"):
        gpu.runtime.synchronize()


def test_pinned_memory_must_outlive_its_copies(gpu):
    x, view = gpu.zeros(1), gpu.runtime.pinned(8)[4:]
    gpu.runtime.copy(x.address, view.ctypes.data, 4)
    gpu.runtime.synchronize()
    gpu.runtime.copy(x.address, view.ctypes.data, 4)
    del view
    with pytest.raises(DeviceFault, match="pinned memory was freed while"):
        gpu.runtime.synchronize()


def test_wrong_copies_and_fills(gpu, other_gpu):
    runtime = gpu.runtime
    arrays = gpu.zeros(4), gpu.zeros(8), other_gpu.zeros(4)
    small, large, foreign = (array.address for array in arrays)
    pageable, pinned = np.zeros(4), runtime.pinned(4)
    for call, arguments, message in [
        (runtime.copy, (small, pageable.ctypes.data, 4), "source .* pageable"),
        (runtime.copy, (pageable.ctypes.data, small, 4), "destination .* pageable"),
        (runtime.copy, (small, large, 17), "destination is out of bounds"),
        (runtime.copy, (large, small + 1, 16), "source is out of bounds"),
        (runtime.copy, (large + 4, large, 8), "overlap"),
        (runtime.copy, (small, large, -1), "negative"),
        (runtime.copy, (small, foreign, 4), "GPU 1"),
        (runtime.fill, (small, 0, 17), "out of bounds"),
        (runtime.fill, (small, -1, 4), "no byte"),
        (runtime.fill, (pinned.ctypes.data, 0, 4), "pinned"),
        (runtime.describe, (arrays[2],), "not on GPU 0"),
        (runtime.resized, (arrays[0], (5,)), "first elements"),
    ]:
        with pytest.raises(DeviceFault, match=message):
            call(*arguments)


def test_streams_do_not_wait_for_each_other(gpu):
    runtime, first = gpu.runtime, gpu.zeros(1, np.uint8)
    with runtime.use_stream(handle := runtime.new_stream()):
        assert runtime.stream() == handle != 0
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(runtime.stream).result() == 0
        assert gpu.get(gpu.zeros(1)) == 0
        assert gpu.get(first) == POISON
    assert runtime.stream() == 0
    assert gpu.get(first) == 0


def test_memory_freed_by_one_stream_under_another(gpu):
    runtime, x = gpu.runtime, gpu.zeros(1)
    with runtime.use_stream(runtime.new_stream()):
        runtime.fill(x.address, 0, 4)
    del x
    with pytest.raises(DeviceFault, match="device memory was freed while"):
        runtime.drain()


def write_first(gpu, x):
    gpu.launch("int* x", "x[0] = 1;", x, block=(1,))


def read_first(gpu, x):
    gpu.launch("const int* x, int* y", "*y = x[0];", x, gpu.zeros(1), block=(1,))


def fill_first(gpu, x):
    gpu.runtime.fill(x.address, 0, 4)


def copy_first(gpu, x):
    y = gpu.zeros(1)
    gpu.runtime.copy(y.address, x.address, 4)


def write_second(gpu, x):
    gpu.launch("int* x", "x[1] = 1;", x, block=(1,))


@pytest.mark.parametrize("order", ["none", "event", "host", "poll", "third stream"])
@pytest.mark.parametrize(
    ("first", "second", "races"),
    [
        (write_first, read_first, True),
        (read_first, fill_first, True),
        (fill_first, write_first, True),
        (copy_first, write_first, True),
        (read_first, copy_first, False),
        (write_first, write_second, False),
    ],
)
def test_a_missing_wait_between_streams_shows_even_with_right_values(
    gpu, first, second, races, order
):
    runtime, x = gpu.runtime, gpu.zeros(2)
    runtime.synchronize()
    first(gpu, x)
    event = runtime.record()
    if order == "host":
        event.synchronize()
    while order == "poll" and not event.done:
        pass
    if order == "third stream":
        with runtime.use_stream(runtime.new_stream()):
            runtime.wait(event)
            event = runtime.record()
    with runtime.use_stream(runtime.new_stream()):
        if order in ("event", "third stream"):
            runtime.wait(event)
        second(gpu, x)
    fails = pytest.raises(DeviceFault, match="missing wait between streams")
    with fails if races and order == "none" else contextlib.nullcontext():
        runtime.drain()  # The first stream first, as luck might have it on a GPU.


def test_a_stream_that_waits_runs_the_other(gpu):
    runtime, x = gpu.runtime, gpu.put(np.arange(3))
    event = runtime.record()
    with runtime.use_stream(runtime.new_stream()):
        runtime.wait(event)
        assert gpu.get(x).tolist() == [0, 1, 2]


def test_reuse_needs_a_wait_even_if_the_other_stream_was_quicker(gpu):
    runtime, x = gpu.runtime, gpu.zeros(1)
    runtime.synchronize()
    with runtime.use_stream(runtime.new_stream()):
        fill_first(gpu, x)
        runtime.current_stream.advance()
    del x
    with pytest.raises(DeviceFault, match="nothing orders its reuse"):
        runtime.drain()


def test_kernels_use_pinned_memory_but_not_for_atomics(gpu):
    host = gpu.runtime.pinned(8).view(np.int32)
    host[:] = 3, 0
    gpu.launch("int* x", "x[1] = x[0] + 1;", host.ctypes.data, block=(1,))
    gpu.runtime.synchronize()
    assert host.tolist() == [3, 4]
    gpu.launch("int* x", "atomicMin(x, 0);", host.ctypes.data, block=(1,))
    with pytest.raises(DeviceFault, match="atomic on pinned"):
        gpu.runtime.synchronize()


@pytest.mark.parametrize("own_streams", [False, True])
def test_two_threads(gpu, own_streams):
    body = "int me = threadIdx.x, value = x[me]; __syncthreads(); x[63 - me] = value + 1;"

    def work(start):
        with gpu.runtime.use_stream(gpu.runtime.new_stream() if own_streams else 0):
            values = np.full(64, start, np.int32)
            for _ in range(300):
                x = gpu.put(values)
                gpu.launch("int* x", body, x, block=(64,))
                values = gpu.get(x)
            return set(values.tolist())

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, [0, 1000])) == [{300}, {1300}]


def test_counters(gpu):
    runtime, counters = gpu.runtime, gpu.runtime.counters
    kept, host = gpu.zeros(25), runtime.pinned(10)
    runtime.allocate(1000)
    gpu.launch("", "")
    runtime.synchronize()
    gpu.get(kept)
    assert (counters.launches, counters.waits, counters.pinned_bytes) == (1, 1, 10)
    assert (counters.live_bytes, counters.peak_bytes) == (100, 1100)
    del host
    counters.reset()
    assert (counters.launches, counters.waits, counters.pinned_bytes) == (0, 0, 0)
    assert (counters.live_bytes, counters.peak_bytes) == (100, 100)


def test_allocations_can_fail(gpu):
    runtime = gpu.runtime
    with runtime.failing_allocations(after=1, min_bytes=100):
        for nbytes in 100, 99:
            assert runtime.allocate(nbytes)[0]
        with pytest.raises(MemoryError):
            runtime.allocate(100)
    assert runtime.allocate(100)[0]
    with pytest.raises(MemoryError):
        runtime.allocate(2**70)


def test_gpus_are_told_apart(gpu, other_gpu):
    x, host = gpu.zeros(4), gpu.runtime.pinned(4)
    assert gpu.runtime.owns(x.address + 15)
    assert not other_gpu.runtime.owns(x.address)
    assert not gpu.runtime.owns(host.ctypes.data)
    assert not gpu.runtime.owns(np.zeros(1).ctypes.data)
    assert gpu.runtime.identity() != other_gpu.runtime.identity()
    with gpu.runtime.activate():
        with other_gpu.runtime.activate():
            assert current_runtime() is other_gpu.runtime
        assert current_runtime() is gpu.runtime
    assert Emulated().runtime is Emulated(0).runtime is not Emulated(1).runtime


@pytest.mark.mpi
def test_mpi_reads_and_writes_device_memory(gpu):
    world = MPI.COMM_WORLD
    x, out = gpu.put(np.full(3, world.rank, np.uint8)), gpu.zeros((world.size, 3), np.uint8)
    gpu.runtime.synchronize()
    world.Allgather(*(MPI.buffer.fromaddress(array.address, array.nbytes) for array in (x, out)))
    assert gpu.get(out).tolist() == [[rank] * 3 for rank in range(world.size)]
    assert len(set(world.allgather(gpu.runtime.identity()))) == world.size
