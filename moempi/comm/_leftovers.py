"""Free the windows of groups that were never closed, just before MPI is finalised.

MPICH and Intel MPI over libfabric abort in ``MPI_Finalize`` if a window is left. Freeing one waits
for the node's other ranks, which is no more than finalising would do.
"""

import atexit
import functools
import sys

from mpi4py import MPI

from moempi.comm._ending import arm_exit_alarm

open_windows: dict[str, MPI.Win] = {}
"""By a name that all of a window's ranks share, so that all free them in the same order."""


def remember(name: str, window: MPI.Win) -> None:
    _install()
    open_windows[name] = window


def free(name: str) -> None:
    window = open_windows.pop(name, None)
    if window is not None:
        window.Unlock_all()
        window.Free()


def _free_all(*_: object) -> None:
    if not MPI.Is_finalized():
        for name in sorted(open_windows):
            free(name)


def _at_exit() -> None:
    arm_exit_alarm()
    _free_all()


@functools.cache
def _install() -> None:
    # An explicit Finalize deletes this attribute first. mpi4py's own comes too late for Python.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=_free_all), True)
    atexit.register(_at_exit)

    # After a failure, ``python -m mpi4py`` aborts instead of finalising, and must not be held up.
    runner = sys.modules.get("mpi4py.run")
    if runner is not None:
        set_abort_status = runner.set_abort_status

        def note_status(status: object) -> None:
            if status.code if isinstance(status, SystemExit) else status:
                open_windows.clear()
            set_abort_status(status)

        runner.__dict__["set_abort_status"] = note_status
