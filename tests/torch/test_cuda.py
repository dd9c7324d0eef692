"""The adapter for CUDA tensors against the installed torch and CuPy, mostly with no GPU."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import moempi
from moempi.devices._dtypes import BFLOAT16, FLOAT8
from moempi.devices._torch import find_torch_device
from moempi.devices.cuda import _torch
from moempi.devices.cuda._device import CudaDevice
from tests.devices.test_cuda_cupy import SOURCE, cupy, driver  # noqa: F401

STREAM = 70


@pytest.fixture
def runtime(driver, monkeypatch):  # noqa: F811
    """For GPU 1, whose memory the host's stands in for."""

    # A build without CUDA lacks the function, but still declares it.
    stubs = Path(torch.__file__).parent / "_C/__init__.pyi"
    assert "def _cuda_getCurrentRawStream(device: _int) -> _int" in stubs.read_text()
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", STREAM.__add__, raising=False)
    made = _torch.TorchRuntime(1)
    assert made._gpu == torch.device("cuda:1")
    made._gpu = torch.device("cpu")
    return made


def test_work_goes_to_torchs_stream(runtime, driver):  # noqa: F811
    runtime.kernel(SOURCE, "scale<2>")((1,), (1,), [np.uint64(16)])
    runtime.copy(16, 32, 8)
    ((gpu, launch),), ((_, copy),) = driver.named("__call__"), driver.named("memcpyAsync")
    assert (gpu, launch["kwargs"]["stream"].ptr, copy["stream"]) == (1, STREAM + 1, STREAM + 1)
    assert driver.named("get_current_stream") == []


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT8], ids=str)
@pytest.mark.parametrize("shape", [(), (0, 5), (3, 5)])
def test_wraps_torchs_memory_in_a_tensor_that_is_no_view(runtime, driver, shape, dtype):  # noqa: F811
    like = np.empty(shape, dtype)
    address, tensor = runtime.new_array(shape, dtype, like.nbytes)
    flat = runtime.resized(tensor, (like.size,))
    assert runtime.describe(tensor)[1:] == (address, shape, None, dtype)
    assert runtime.describe(flat)[1:] == (address, (like.size,), None, dtype)
    assert not tensor._is_view()
    assert not flat._is_view()
    assert driver.named("alloc") == []


def test_describes_a_view_from_its_first_element(runtime):
    address, tensor = runtime.new_array((6, 5), BFLOAT16, 60)
    assert runtime.describe(tensor[2::2, 1:])[1:] == (address + 22, (2, 4), (20, 2), BFLOAT16)


def test_takes_the_values_of_a_lazy_view(runtime):
    buffer = CudaDevice(runtime).arrays.take(torch.tensor([1j]).conj())
    assert buffer.owner.numpy().tolist() == [-1j]
    assert buffer.address == buffer.owner.data_ptr()


@pytest.mark.parametrize(
    ("raised", "seen"),
    [
        (torch.OutOfMemoryError, MemoryError),
        (torch.OutOfMemoryError,) * 2,
        (RuntimeError, RuntimeError),
    ],
)
def test_only_running_out_is_a_memory_error(runtime, monkeypatch, raised, seen):
    def refuse(*arguments, **options):
        raise raised

    monkeypatch.setattr(torch, "empty", refuse)
    with pytest.raises(seen):
        runtime.allocate(1000)


def test_releases_torchs_cache_and_the_pinned_pool(runtime, driver, monkeypatch):  # noqa: F811
    calls = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: calls.append("empty_cache"))
    runtime.release_memory()
    assert calls == ["empty_cache"]
    assert driver.named("get_default_pinned_memory_pool")


def on_gpu(index):
    class Claimed(torch.Tensor):
        is_cpu, is_cuda = False, True

        def get_device(self):
            return index

    return torch.ones(1).as_subclass(Claimed)


def test_has_one_device_for_each_gpu(cupy, monkeypatch):  # noqa: F811
    monkeypatch.setattr("moempi.devices._torch.gpu_devices", {})
    first, second, third = (find_torch_device("x", on_gpu(index)) for index in (0, 1, 0))
    assert first is third
    assert (first.place, second.place, first.arrays.float8) == ("GPU 0", "GPU 1", FLOAT8)


def test_says_how_to_install_cupy(monkeypatch):
    monkeypatch.setattr("moempi.devices._torch.gpu_devices", {})
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    with pytest.raises(RuntimeError, match=r"need CuPy.*install cupy-cuda12x"):
        moempi.quantize_fp8(on_gpu(0))


@pytest.mark.gpu
def test_a_call_waits_its_turn_on_a_side_stream():
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    with torch.cuda.stream(torch.cuda.Stream()):
        logits = torch.zeros(64, 8, device="cuda")
        moempi.topk_gate(logits, 1)  # Compiling would outlast the sleep.
        torch.cuda._sleep(200_000_000)
        logits[:, 5] = 1
        assert moempi.topk_gate(logits, 1).topk_idx.unique().tolist() == [5]
