"""Run the command line inside the test's own processes, on the host or on emulated GPUs."""

import json
from typing import NamedTuple

import numpy as np
import pytest
from mpi4py import MPI

from moempi.cli import _arrays
from moempi.cli._main import main
from moempi.cli.run._layer import Experts
from moempi.comm import _library
from moempi.comm.control._channel import Channel
from moempi.comm.transport import _nccl
from moempi.devices.cuda import _cupy
from tests.jobs import COMPILING

WORLD = MPI.COMM_WORLD


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def data(self):
        return json.loads(self.out)


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs a command, shows that only rank 0 printed, and gives every rank what it printed."""
    for name in ("MOEMPI_TRANSPORT", "MOEMPI_TIMEOUT"):
        monkeypatch.delenv(name, raising=False)
    # A command that fails must still close its group, or messages are left in flight.
    monkeypatch.setattr(Channel, "abandon", lambda it, why: it.life.usable and pytest.fail(why))

    def run(*words):
        status = main([str(word) for word in words])
        out, err = capsys.readouterr()
        first, *others = WORLD.allgather(Result(status, out, COMPILING.sub("", err)))
        assert others == [Result(first.status, "", "")] * len(others)
        return first

    return run


@pytest.fixture
def refusal(command):
    """Runs a command that must fail with one line, and returns that line."""

    def run(*words, status=1):
        result = command(*words)
        assert (result.status, result.out) == (status, ""), result
        assert result.err.startswith("moempi: error: ")
        assert result.err.count("\n") == 1
        return result.err

    return run


@pytest.fixture
def emulated_gpus(monkeypatch):
    return emulate_gpus(monkeypatch)


def emulate_gpus(monkeypatch):
    """Gives each rank an emulated GPU of its own, NCCL and a CUDA-aware MPI."""
    from tests.emulator import nccl
    from tests.emulator.backend import Emulated

    gpu = Emulated(private=True)

    class EmulatedArrays(_arrays.Arrays):
        name, description = "gpu", "Emulated GPU"
        put, get, synchronize = gpu.put, gpu.get, gpu.runtime.synchronize

    class HostExperts(Experts):
        """The emulator has no array arithmetic."""

        def __init__(self, model, arrays, local_experts):
            super().__init__(model, _arrays.Arrays(), local_experts)

        def __call__(self, batch):
            if isinstance(batch.x, np.ndarray):
                return super().__call__(batch)
            batch.x = np.array(gpu.get(batch.x))
            return gpu.put(super().__call__(batch))

    monkeypatch.setattr(_cupy, "visible_gpus", lambda: WORLD.size)
    monkeypatch.setattr(_cupy, "make_current", lambda index: None)
    monkeypatch.setattr(_arrays, "GpuArrays", lambda index: EmulatedArrays())
    monkeypatch.setattr("moempi.cli.run._layer.Experts", HostExperts)
    monkeypatch.setattr(_nccl, "load_nccl", lambda: nccl)
    monkeypatch.setattr(_library, "is_cuda_aware", lambda: True)
    monkeypatch.setattr(_library, "checks_cuda_at_run_time", lambda: True)
    return gpu
