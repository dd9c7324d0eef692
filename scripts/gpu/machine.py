"""What this machine has, and how to start ranks on it."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from gpu.processes import run_all

NCCL_SHARES_CARDS = 23000
"""The first NCCL that has ``NCCL_MULTI_RANK_GPU_ENABLE``, as ``ncclGetVersion`` writes it."""


class UnusableError(Exception):
    """No step can run here."""


class Machine(NamedTuple):
    card: str
    cards: int
    capability: int
    mpi: str
    cuda_aware: bool
    nccl: int
    """Its version, or 0 if CuPy cannot load it."""
    cores: int
    python: str
    mpiexec: str
    """Empty if there is none, like ``sanitizer``."""
    sanitizer: str

    def ranks(self, count: int) -> list[str]:
        """The words that start Python on some ranks."""
        return [self.mpiexec, "-n", str(count), self.python]

    def nccl_pair(self) -> list[str]:
        """As ``ranks(2)``, set up so that NCCL takes them even if they share a card."""
        start = ["env", "NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1"]
        start.append(f"NCCL_DEBUG={os.environ.get('NCCL_DEBUG', 'WARN')}")
        if self.cards > 1:
            return [*start, *self.ranks(2)]
        if self.nccl >= NCCL_SHARES_CARDS:
            return [*start, "NCCL_MULTI_RANK_GPU_ENABLE=1", *self.ranks(2)]
        # An older NCCL looks for a shared card only among ranks with the same host id.
        apart = ["sh", "-c", 'NCCL_HOSTID=rank-$$ exec "$@"', "sh"]
        return [*start, self.mpiexec, "-n", "2", *apart, self.python]


def lacks(*modules: str) -> str:
    """Which of these modules cannot be found, as a reason; empty if all can. None is imported."""
    absent = [name for name in modules if importlib.util.find_spec(name) is None]
    return f"needs {', '.join(absent)}" if absent else ""


def look_around(deadline: float) -> Machine:
    if reason := lacks("numpy", "ml_dtypes", "numba", "mpi4py", "tqdm"):
        raise UnusableError(f"moempi {reason}; install or bring (--wheels) what is missing")
    (probe,) = run_all([[sys.executable, str(Path(__file__).with_name("probe.py"))]], deadline)
    if probe.status is None:
        raise TimeoutError("CuPy and MPI did not start in time")
    if probe.status or not probe.json():
        raise UnusableError(probe.last_words() or f"the probe's exit status is {probe.status}")
    toolkit = Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"), "bin")
    tools = os.pathsep.join([*os.get_exec_path(), str(toolkit)])
    return Machine(
        **probe.json(),
        cores=len(os.sched_getaffinity(0)),
        python=sys.executable,
        mpiexec=shutil.which("mpiexec") or "",
        sanitizer=shutil.which("compute-sanitizer", path=tools) or "",
    )
