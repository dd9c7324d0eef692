import numpy as np
import pytest

from moempi.devices.cuda._launch import tuned
from tests.devices.rig import Rig


@pytest.fixture
def rig(backend):
    return Rig(backend)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["usual", "few_blocks"])
def grids(request):
    """Run again with launch limits so low that small inputs take the paths of huge ones."""
    few = {"max_blocks": 2, "max_chunks": 3, "busy_teams": 1}
    with tuned(**few if request.param == "few_blocks" else {}):
        yield
