"""Load the MPI library, and find out what it is and how the job was launched."""

import ctypes
import functools
import os
from types import ModuleType

_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def load_mpi() -> ModuleType:
    """``mpi4py.MPI``, which starts MPI when it is first imported."""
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
    mpi = load_mpi()
    variable = next((name for name in _SIZE_VARIABLES if name in os.environ), "")
    tasks = os.environ.get(variable, "")
    if mpi.COMM_WORLD.size > 1 or not tasks.isdecimal() or int(tasks) <= 1:
        return
    flag = "--mpi=pmix" if mpi.get_vendor()[0] == "Open MPI" else "--mpi=pmi2"
    raise RuntimeError(
        f"the launcher started {tasks} tasks ({variable}={tasks}), but MPI sees a world of one, so "
        f"each task would work alone. The launcher does not match {library_name()}: use "
        f"`srun {flag}` (`srun --mpi=list` shows the choices), or that library's own mpiexec. "
        "To run alone on purpose, pass MPI.COMM_SELF as the group."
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
