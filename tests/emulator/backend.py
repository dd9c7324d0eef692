"""Move test data to and from an emulated GPU."""

import threading

import numpy as np

from moempi.devices import _lookup
from tests.backends import missing, whole_allocation
from tests.emulator.array import EmulatedArray, check_dtype
from tests.emulator.build import compiler
from tests.emulator.memory import raw_bytes
from tests.emulator.runtime import EmulatedRuntime

_runtimes = {}
_devices = {}
_lock = threading.Lock()


def device_of(runtime):
    """The one device of a runtime."""
    from moempi.devices.cuda._device import CudaDevice

    with _lock:
        if runtime not in _devices:
            _devices[runtime] = CudaDevice(runtime)
        return _devices[runtime]


_lookup.register(EmulatedArray, lambda name, array: device_of(array.runtime))


class Emulated:
    name = "emulated"

    def __init__(self, index=0, *, private=False):
        """All share one runtime and one device for each index, but for the ``private`` ones."""
        if compiler() is None:
            missing("the GPU emulator needs g++")
        runtime = EmulatedRuntime(index)
        self.runtime = runtime if private else _runtimes.setdefault(index, runtime)

    @property
    def device(self):
        return device_of(self.runtime)

    def put(self, array):
        """The array on this GPU, with the same strides and the same misalignment.

        The values arrive through the current stream, so whatever runs ahead of it reads poison.
        """
        check_dtype(array.dtype)
        memory, offset = whole_allocation(array)
        address, owner = self.runtime.allocate(memory.size)
        out = raw_bytes(address, memory.size)
        block, moment = owner and owner.block, self.runtime.current_stream.tick()

        def step():
            if block:
                block.use("a put", moment, address, memory.size, writes=True)
            np.copyto(out, memory)

        self.runtime.current_stream.submit(step)
        return EmulatedArray(
            self.runtime, owner, address + offset, array.shape, array.dtype, array.strides
        )

    put_late = put

    def get(self, array):
        """A result as a NumPy array, once the current stream has finished. It counts no wait."""
        assert type(array) is EmulatedArray
        assert array.runtime is self.runtime
        self.runtime.current_stream.drain()
        return self.peek(array)

    def peek(self, array):
        """A copy of what the array holds now, with no wait for queued work."""
        if not array.size:
            return np.empty(array.shape, array.dtype)
        block = array.owner.block
        block.check("an array")
        memory, offset = raw_bytes(block.address, block.nbytes), array.address - block.address
        return np.ndarray(array.shape, array.dtype, memory, offset, array.strides).copy()
