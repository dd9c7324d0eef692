import numpy as np
import pytest

from moempi.devices.cuda import _launch, _rows, _sort
from tests.devices.rig import Rig


@pytest.fixture
def rig(backend):
    return Rig(backend)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["usual", "few_blocks"])
def grids(request, monkeypatch):
    """Run again with launch limits so low that small inputs take the paths of huge ones."""
    if request.param == "few_blocks":
        monkeypatch.setattr(_launch, "MAX_BLOCKS", 2)
        monkeypatch.setattr(_sort, "MAX_CHUNKS", 3)
        monkeypatch.setattr(_rows, "BUSY_TEAMS", 1)
