"""Load the MPI library, and find out what it is and whether it has joined the job's processes."""

import ctypes
import functools
import os
import sys
from types import ModuleType

from moempi.comm._launcher import MPI_SIZE_VARIABLES, first_number, torch_world, under_torchrun

_ALONE = "To run alone on purpose, pass MPI.COMM_SELF as the group."


def load_mpi() -> ModuleType:
    """``mpi4py.MPI``, which starts MPI when it is first imported."""
    started = "mpi4py.MPI" in sys.modules
    # In `srun torchrun`, these workers would all claim to be their agent, and MPI would crash.
    if not started and under_torchrun() and (first_number("LOCAL_WORLD_SIZE") or 1) > 1:
        raise _not_joined()
    return import_mpi()


def import_mpi() -> ModuleType:
    """Likewise, whatever has started the process."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError, OSError) as error:
        raise RuntimeError(
            "moempi needs an MPI library, and none could be loaded. On a cluster, load your "
            "site's (`module load openmpi` or the like); elsewhere, run `pip install mpich`. "
            f"mpi4py said: {error}"
        ) from error
    if MPI.Is_finalized():
        raise RuntimeError("MPI has been finalised; use moempi before MPI.Finalize()")
    if not MPI.Is_initialized():
        raise RuntimeError("MPI has not been started; call MPI.Init_thread() before using moempi")
    return MPI


def library_name() -> str:
    """The MPI library's name and version."""
    name, version = load_mpi().get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def check_launcher() -> None:
    """Refuse a job whose launcher started several tasks that MPI did not join up."""
    check_torch_launcher()
    mpi = load_mpi()
    variable = next((name for name in MPI_SIZE_VARIABLES if name in os.environ), "")
    tasks = first_number(variable) or 1
    if mpi.COMM_WORLD.size > 1 or tasks == 1:
        return
    flag = "--mpi=pmix" if mpi.get_vendor()[0] == "Open MPI" else "--mpi=pmi2"
    raise RuntimeError(
        f"the launcher started {tasks} tasks ({variable}={tasks}), but MPI sees a world of one, so "
        f"each task would work alone. The launcher does not match {library_name()}: use "
        f"`srun {flag}` (`srun --mpi=list` shows the choices), or that library's own mpiexec. "
        f"{_ALONE}"
    )


def check_torch_launcher() -> None:
    """Likewise, for the processes of ``torchrun`` or of ``torch.distributed``."""
    if load_mpi().COMM_WORLD.size == 1 and torch_world()[1] > 1:
        raise _not_joined()


def _not_joined() -> RuntimeError:
    return RuntimeError(
        f"torchrun or the like started {torch_world()[1]} processes, but MPI does not know of the "
        "others, so each would work alone. Call moempi.torch.init_process_group() first, before "
        f"anything imports mpi4py.MPI, or start the job with mpiexec or srun. {_ALONE}"
    )


def checks_cuda_at_run_time() -> bool:
    """Whether ``is_cuda_aware`` speaks for this run. Open MPI 4 only says how it was built."""
    name, version = load_mpi().get_vendor()
    return bool(name != "Open MPI" or version >= (5,))


@functools.cache
def is_cuda_aware() -> bool:
    """Whether the library says that it takes device pointers. Trying one out could crash it."""
    mpi = load_mpi()
    if "CRAY MPICH" in mpi.Get_library_version().upper():
        # With this set, Cray MPICH refuses to start unless its GPU support is linked in.
        return os.environ.get("MPICH_GPU_SUPPORT_ENABLED") == "1"
    query = getattr(ctypes.CDLL(mpi.__file__), "MPIX_Query_cuda_support", None)
    return query is not None and query() == 1
