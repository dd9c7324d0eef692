"""The CuPy adapter against the installed CuPy, with no GPU.

CuPy's arrays, pointers and errors are the real ones. Each call that needs a driver is replaced by a
stand-in, which accepts only the arguments that the real function's signature does.
"""

import functools
import gc
import inspect
import re
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from moempi import moe_permute
from moempi.devices._dtypes import BFLOAT16
from moempi.devices._lookup import device_of
from moempi.devices.cuda import _cupy, _nvrtc
from moempi.devices.cuda._array import DeviceArray
from moempi.devices.cuda._device import CudaDevice
from moempi.devices.cuda._runtime import COMPILE_OPTIONS
from tests.backends import missing

SOURCE = "template <int N> __global__ void scale(float* x) { x[0] *= N; }"
ADDRESS = 1 << 40


@pytest.fixture
def cupy():
    try:
        import cupy

        cupy.cuda.nvrtc.getVersion()
    except (ImportError, RuntimeError) as error:
        missing(f"CuPy with NVRTC is not installed: {error}")
    return cupy


def signature_of(function):
    """Cython keeps it in the docstring's first line, with C types."""
    try:
        return inspect.signature(function)
    except ValueError:
        listed = re.match(r"[\w.]+\((.*)\)", function.__doc__)[1]
        return inspect.signature(eval(f"lambda {re.sub(r'[a-z_]+ (?=[a-z])', '', listed)}: 0"))


class Driver:
    """Two GPUs, of which 0 is current. ``calls`` has each call's name, GPU and named arguments."""

    def __init__(self, cupy, monkeypatch):
        self.current, self.calls, self.uuid = 0, [], bytes(range(1, 17))
        self.cupy, self.capturing, self.event_status = cupy, False, 0
        self.streams = [cupy.cuda.stream._BaseStream(100 + gpu, gpu) for gpu in range(2)]
        cuda, api = cupy.cuda, cupy.cuda.runtime
        monkeypatch.setattr(api, "getDevice", lambda: self.current)
        monkeypatch.setattr(cuda, "Device", self._device_class(cuda.Device))
        event = SimpleNamespace(ptr=5, record=self._method(cuda.Event.record))
        module = SimpleNamespace(get_function=self._method(cupy.RawModule.get_function, self._load))
        pool = SimpleNamespace(free_all_blocks=self._method(cuda.MemoryPool.free_all_blocks))
        pinned = SimpleNamespace(
            free_all_blocks=self._method(cuda.PinnedMemoryPool.free_all_blocks)
        )
        for owner, name, effect in [
            (api, "memcpyAsync", None),
            (api, "memsetAsync", None),
            (api, "streamSynchronize", None),
            (api, "streamIsCapturing", lambda stream: self.capturing),
            (api, "eventQuery", lambda event: self.event_status),
            (api, "getDeviceProperties", lambda device: {"uuid": self.uuid}),
            (api, "deviceGetPCIBusId", lambda device: f"0000:0{device}:00.0"),
            (cuda, "alloc", self.memory),
            (cuda, "alloc_pinned_memory", self._pinned),
            (cuda, "get_current_stream", lambda device_id: self.streams[device_id]),
            (cuda, "Event", lambda **flags: event),
            (cupy, "RawModule", lambda path: module),
            (cupy, "get_default_memory_pool", lambda: pool),
            (cupy, "get_default_pinned_memory_pool", lambda: pinned),
        ]:
            monkeypatch.setattr(owner, name, self._stand_in(getattr(owner, name), effect))

    def named(self, name):
        return [(gpu, arguments) for called, gpu, arguments in self.calls if called == name]

    def memory(self, size):
        cuda = self.cupy.cuda
        return cuda.MemoryPointer(cuda.UnownedMemory(size and ADDRESS, size, None, self.current), 0)

    def _stand_in(self, real, effect, *instance):
        def call(*given, **options):
            arguments = signature_of(real).bind(*instance, *given, **options).arguments
            arguments.pop("self", None)
            self.calls.append((real.__name__, self.current, arguments))
            return effect and effect(**arguments)

        return call

    def _method(self, real, effect=None):
        return self._stand_in(real, effect, None)

    def _pinned(self, size):
        values = np.zeros(size + 100, np.uint8)  # The pool rounds sizes up.
        holder = SimpleNamespace(ptr=values.ctypes.data, size=values.size, values=values)
        self.last_pinned = weakref.ref(values)
        return self.cupy.cuda.PinnedMemoryPointer(holder, 0)

    def _load(self, name):
        self.image = Path(self.named("RawModule")[-1][1]["path"]).read_bytes()
        return self._method(self.cupy.RawKernel.__call__)

    def _device_class(driver, real):
        class Device:
            compute_capability = "90"

            def __init__(self, device):
                self.id = device

            def use(self):
                driver.current = self.id

            def __enter__(self):
                self.previous, driver.current = driver.current, self.id

            def __exit__(self, *error):
                driver.current = self.previous

        assert all(hasattr(real, name) for name in dir(Device) if not name.startswith("__"))
        return Device


@pytest.fixture
def driver(cupy, monkeypatch, tmp_path):
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(_cupy, "_devices", {})
    return Driver(cupy, monkeypatch)


@pytest.fixture
def runtime(driver):
    yield _cupy.CupyRuntime(1)
    assert driver.current == 0


class OtherStream(_cupy.CupyRuntime):
    def stream(self):
        return 7


@pytest.mark.parametrize(("kind", "stream"), [(_cupy.CupyRuntime, 101), (OtherStream, 7)])
def test_all_work_goes_to_its_own_gpu_and_stream(cupy, driver, kind, stream):
    runtime, arguments = kind(1), [np.uint64(ADDRESS)]
    runtime.copy(16, 32, 8)
    runtime.fill(16, 255, 8)
    runtime.record()
    runtime.kernel(SOURCE, "scale<2>")((3,), (32, 4), arguments)
    runtime.synchronize()
    direction = cupy.cuda.runtime.memcpyDefault
    wanted = {
        "memcpyAsync": {"dst": 16, "src": 32, "size": 8, "kind": direction, "stream": stream},
        "memsetAsync": {"ptr": 16, "value": 255, "size": 8, "stream": stream},
        "Event": {"disable_timing": True},
        "record": {"stream": _cupy._Stream(stream)},
        "get_function": {"name": "_Z5scaleILi2EEvPf"},
        "__call__": {
            "grid": (3,),
            "block": (32, 4),
            "args": tuple(arguments),
            "kwargs": {"stream": _cupy._Stream(stream)},
        },
        "streamSynchronize": {"stream": stream},
    }
    for name, given in wanted.items():
        assert driver.named(name) == [(1, given)]
    assert driver.image == _nvrtc.compile_kernel(SOURCE, "scale<2>", "sm_90").image
    assert driver.current == 0


def test_cupy_takes_our_arguments_and_stream(cupy):
    """An unloaded function gets as far as the driver, and anything it cannot pass fails sooner."""
    cuda = cupy.cuda
    launch = functools.partial(cuda.Function.__new__(cuda.Function), (1,), (1,))
    arguments = (np.uint64(2**63), np.int64(-1), np.float32(1), np.zeros(1, [("a", "i8", 128)]))
    with pytest.raises((cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError)):
        launch(arguments, stream=_cupy._Stream(0))
    with pytest.raises(AttributeError, match="ptr"):
        launch(arguments, stream=0)


def test_an_event_tells_a_fault_from_unfinished_work(cupy, driver, runtime):
    error, event = cupy.cuda.runtime.CUDARuntimeError, runtime.record()
    assert event.done
    assert driver.named("eventQuery") == [(0, {"event": 5})]
    driver.event_status = _cupy._NOT_READY
    assert "cudaErrorNotReady" in str(error(driver.event_status))
    assert not event.done
    driver.event_status = 700
    with pytest.raises(error, match="cudaErrorIllegalAddress"):
        _ = event.done


def test_a_graph_holds_the_memory_that_its_replays_use(driver, runtime):
    device, stream = CudaDevice(runtime), driver.streams[1]
    assert stream._graph_host_funcargs is None
    device.upload(np.arange(3))
    driver.calls.clear()
    driver.capturing, stream._graph_host_funcargs = True, []
    buffer = device.upload(np.arange(3))
    memory, staging = stream._graph_host_funcargs
    assert memory is buffer.owner
    assert staging.view(np.int64).tolist() == [0, 1, 2]
    assert driver.named("eventQuery") == driver.named("record") == []
    del staging
    stream._graph_host_funcargs = None
    assert driver.last_pinned() is None
    driver.capturing = False
    device.release_memory()


def test_another_librarys_graph_holds_its_memory_for_good(driver):
    runtime = OtherStream(1)
    assert not runtime.hold_for_graph(runtime.pinned(8))
    assert driver.last_pinned() is None
    driver.capturing, driver.streams[1]._graph_host_funcargs = True, []
    assert runtime.hold_for_graph(runtime.pinned(8))
    driver.streams[1]._graph_host_funcargs = None
    assert driver.last_pinned() is not None


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
def test_a_replay_leaves_later_arrays_alone(backend):
    cupy, ids = backend.cupy, np.arange(16, dtype=np.int32).reshape(8, 2) % 4
    x, weights = np.ones((8, 4), np.float32), np.ones((8, 2), np.float32)
    arguments = backend.put(x), None, backend.put(ids), backend.put(weights), 4
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        moe_permute(*arguments, override_buffer_size=20, check=False)
        stream.begin_capture()
        tokens = moe_permute(*arguments, override_buffer_size=20, check=False).tokens
        graph = stream.end_capture()
        later = [cupy.full(128, 77, np.int32) for _ in range(16)]
        graph.launch(stream)
        assert all((array.get() == 77).all() for array in later)
        assert tokens.get()[:, 0].tolist() == [1] * 16 + [0] * 4


def test_compiling_through_cupy_would_flush_subnormals(cupy):
    """If this ever fails, ``RawModule(code=...)`` can replace the direct use of NVRTC."""
    assert "options += ('-ftz=true',)" in inspect.getsource(cupy.cuda.compiler)
    assert "--ftz=false" in COMPILE_OPTIONS
    assert b".ftz" in _nvrtc.compile_kernel(SOURCE, "scale<3>", "compute_90", "-ftz=true").image


@pytest.mark.parametrize("shape", [(), (0, 5), (3, 5)])
def test_wraps_and_describes_real_arrays(cupy, runtime, shape):
    like = np.empty(shape, BFLOAT16)
    address, owner = runtime.allocate(like.nbytes)
    array = runtime.wrap(DeviceArray(address, shape, BFLOAT16, owner))
    assert type(array) is cupy.ndarray
    assert array.data.mem is owner.mem
    assert array.data.device_id == 1
    found, found_shape, strides, dtype = runtime.describe(array)
    assert (found, found_shape, dtype) == (address, shape, BFLOAT16)
    assert strides == like.strides or not like.size


def test_describes_a_view_from_its_first_element(runtime):
    address, owner = runtime.allocate(60)
    array = runtime.wrap(DeviceArray(address, (6, 5), BFLOAT16, owner)[2:])
    assert runtime.describe(array[::-1, 1:]) == (address + 52, (4, 4), (-10, 2), BFLOAT16)


def test_has_one_device_for_each_gpu(cupy, driver):
    arrays = []
    for gpu in (0, 1, 0):
        driver.current = gpu
        arrays.append(cupy.ndarray((2,), np.float32, driver.memory(8)))
    first, second, third = (device_of(x=array) for array in arrays)
    assert first is third
    assert (first.place, second.place) == ("GPU 0", "GPU 1")


def test_pinned_memory_lives_as_long_as_its_array(driver, runtime):
    memory = runtime.pinned(24)[3:]
    memory[:] = 5
    gc.collect()
    assert driver.last_pinned()[:25].tolist() == [0] * 3 + [5] * 21 + [0]
    del memory
    assert driver.last_pinned() is None
    assert runtime.pinned(0).shape == (0,)


@pytest.mark.parametrize(
    ("method", "allocator"), [("allocate", "alloc"), ("pinned", "alloc_pinned_memory")]
)
def test_only_running_out_is_a_memory_error(cupy, runtime, monkeypatch, method, allocator):
    def refuse(size):
        raise error

    monkeypatch.setattr(cupy.cuda, allocator, refuse)
    error = cupy.cuda.runtime.CUDARuntimeError(_cupy._OUT_OF_MEMORY)
    assert "cudaErrorMemoryAllocation" in str(error)
    with pytest.raises(MemoryError, match="1,000 bytes for GPU 1"):
        getattr(runtime, method)(1000)
    error = cupy.cuda.runtime.CUDARuntimeError(1)
    with pytest.raises(type(error)):
        getattr(runtime, method)(1000)
    assert issubclass(cupy.cuda.memory.OutOfMemoryError, MemoryError)


def test_releases_both_pools_of_its_own_gpu(driver, runtime):
    runtime.release_memory()
    assert driver.named("free_all_blocks") == [(1, {}), (1, {})]


def test_tells_gpus_apart_even_by_a_cut_uuid(driver, runtime):
    assert runtime.identity() == driver.uuid.hex()
    driver.uuid = b""
    assert runtime.identity() != _cupy.CupyRuntime(0).identity()


def test_counts_gpus_and_makes_one_current(cupy, driver, monkeypatch):
    def no_driver():
        raise cupy.cuda.runtime.CUDARuntimeError(35)

    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", lambda: 2)
    assert _cupy.visible_gpus() == 2
    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", no_driver)
    assert _cupy.visible_gpus() == 0
    _cupy.make_current(1)
    assert driver.current == 1


@pytest.mark.job
def test_sees_no_gpu_without_cupy():
    program = (
        "import sys; sys.modules['cupy'] = None\n"
        "from moempi.devices.cuda._cupy import visible_gpus; print(visible_gpus())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], timeout=120).strip() == b"0"
