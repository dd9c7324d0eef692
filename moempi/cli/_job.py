"""What the commands need so that the ranks of a job speak once and fail together."""

import contextlib
import socket
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from moempi.cli._text import printable
from moempi.comm._group import Group, state_of
from moempi.comm._launcher import MPI_RANK_VARIABLES, first_number, torch_world, under_torchrun
from moempi.comm._library import load_mpi
from moempi.comm.control._diagnosis import is_shared, name_ranks, shared

if TYPE_CHECKING:
    from moempi.comm._collective import Collective

_LOCAL_RANK = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
)
_LONGEST_MESSAGE = 1500
_LINGER = 2.0


class CommandError(Exception):
    """A problem for the user to fix, shown as one line. With a group, raise it ``together``."""


class NoLibraryError(CommandError):
    """MPI cannot be loaded. That may be so on some nodes only, and they cannot ask each other."""


def _launchers_rank() -> int | None:
    rank = first_number(*MPI_RANK_VARIABLES, "SLURM_PROCID")
    return torch_world()[0] if under_torchrun() or rank is None else rank


def launched() -> bool:
    """Whether a launcher started this process. A batch script's own variables do not count."""
    return first_number(*MPI_RANK_VARIABLES, "SLURM_STEP_NUM_TASKS") is not None


def _world() -> tuple[int, int]:
    """This process's rank and the number of ranks, without starting MPI."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized():
        return 0, 1
    return mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size


def speaks(error: BaseException | None = None) -> bool:
    """Whether this is the process that prints what all know. It does not start MPI."""
    rank, size = _world()
    if size > 1:
        return rank == 0
    first_on_node = isinstance(error, NoLibraryError) and first_number(*_LOCAL_RANK) == 0
    return first_on_node or not _launchers_rank()


def linger() -> None:
    """Before failing with no MPI to wait on: launchers kill the speaker when another task fails."""
    if _world()[1] == 1 and _launchers_rank():
        time.sleep(_LINGER)


def report(error: BaseException) -> bool:
    """Print an expected error once, and end the job if the others do not know. False for a bug."""
    if isinstance(error, CommandError) or is_shared(error):
        if speaks(error):
            print(f"moempi: error: {_message(error)}", file=sys.stderr, flush=True)
        linger()
        return True
    if not isinstance(error, TimeoutError | MemoryError | KeyboardInterrupt):
        return False
    rank, size = _world()
    if size > 1:
        from moempi.comm.control._abort import abort_job

        abort_job(f"error: rank {rank}: {_message(error)}")
    print(f"moempi: error: {_message(error)}", file=sys.stderr)
    return True


def _message(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    if isinstance(error, MemoryError):
        return f"out of memory ({str(error) or 'no detail'}); make the problem smaller"
    return printable("; ".join(str(error).splitlines()))


def start_mpi() -> None:
    """Raise ``NoLibraryError`` unless MPI starts."""
    try:
        load_mpi()
    except RuntimeError as error:
        where = f"on {socket.gethostname()}: " if launched() else ""
        raise NoLibraryError(where + " ".join(str(error).split())) from error


def open_group(transport: str | None = None, timeout: float | None = None) -> Group:
    """The whole job's group. A missing library or a wrong launcher is a ``CommandError``."""
    start_mpi()
    try:
        return Group(transport=transport, timeout=timeout)
    except (RuntimeError, ValueError) as error:
        if _world()[1] > 1 and not is_shared(error):
            raise
        raise CommandError(str(error)) from error


def share(group: Group, value: Any) -> list[Any]:
    """Every rank's value, by way of JSON. Collective, and so also a barrier."""

    def run(call: "Collective") -> list[Any]:
        call.agree(last=True)
        return list(call.channel.allgather(value))

    return state_of(group).run("share", run)


def agree(group: Group, operation: str, values: dict[str, object]) -> None:
    """Raise on all ranks unless all have the same values."""
    state_of(group).run(operation, lambda call: call.agree(signature=values, last=True))


def fail(group: Group, message: str) -> NoReturn:
    """Raise on all ranks, and in a call, so that the group knows that it can still be closed."""

    def run(call: "Collective") -> NoReturn:
        call.agree(last=True)
        raise shared(CommandError(message))

    state_of(group).run("fail", run)


@contextlib.contextmanager
def together(group: Group) -> Iterator[None]:
    """Run a block with no collective in it. If it fails on any rank, it raises on all."""
    problem = None
    try:
        yield
    except (CommandError, MemoryError) as error:
        problem = _message(error)[:_LONGEST_MESSAGE]
    problems = share(group, problem)
    first = next(filter(None, problems), None)
    if first is not None:
        ranks = [rank for rank, it in enumerate(problems) if it == first]
        where = "" if len(ranks) == group.size else f"{name_ranks(ranks)}: "
        fail(group, where + first)
