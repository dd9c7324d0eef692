import numpy as np
import pytest

from tests.emulator.array import EmulatedArray
from tests.emulator.backend import Emulated


class Bench(Emulated):
    """An emulated GPU that no other test has used, with a short way to launch a kernel."""

    def __init__(self, index=0):
        super().__init__(index, private=True)

    def launch(self, parameters, body, *arguments, grid=(1,), block=(32,), before=""):
        source = f"{before}\n__global__ void kernel({parameters}) {{ {body} }}"
        values = [np.uint64(a.address) if type(a) is EmulatedArray else a for a in arguments]
        self.runtime.kernel(source, "kernel")(grid, block, values)

    def zeros(self, shape, dtype=np.int32):
        return self.put(np.zeros(shape, dtype))


@pytest.fixture
def gpu():
    return Bench()


@pytest.fixture
def other_gpu():
    return Bench(1)
