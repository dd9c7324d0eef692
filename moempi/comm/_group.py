"""The ranks that take part in collectives. Importing this module does not start MPI."""

from __future__ import annotations

import functools
import math
import numbers
import os
import threading
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from moempi.comm._library import check_launcher, load_mpi
from moempi.devices._arguments import as_flag

if TYPE_CHECKING:
    from mpi4py import MPI

    from moempi.comm._context import Context

TRANSPORTS = ("auto", "mpi", "shm", "cuda-mpi", "nccl")
DEFAULT_TIMEOUT = 300.0


class Group:
    """A set of ranks, with a private duplicate of their communicator.

    Making and closing a group are collective, and neither touches CUDA. The first call on device
    arrays settles the transport for them and binds the group to their GPU.

    Args:
        comm: An mpi4py intracommunicator; by default ``COMM_WORLD``.
        transport: ``"auto"``, ``"mpi"``, ``"shm"``, ``"cuda-mpi"`` or ``"nccl"``; by default
            ``MOEMPI_TRANSPORT`` or ``"auto"``.
        timeout: Seconds to wait for other ranks; by default ``MOEMPI_TIMEOUT`` or 300.
        abort_on_error: Whether an uncaught exception on this rank ends the whole job from now on.
    """

    def __init__(
        self,
        comm: MPI.Comm | None = None,
        *,
        transport: str | None = None,
        timeout: float | None = None,
        abort_on_error: bool = True,
    ) -> None:
        parent = _intracommunicator(comm)
        from moempi.comm._context import Context
        from moempi.comm._ending import abort_on_uncaught_error

        # A bad setting on one rank can be reported to the others only over the new link.
        name, seconds, problem = "auto", DEFAULT_TIMEOUT, None
        try:
            if as_flag("abort_on_error", abort_on_error):
                abort_on_uncaught_error()
            seconds = _timeout(timeout)
            name = _transport(transport)
        except (TypeError, ValueError) as error:
            problem = error
        self._context = Context(parent, name, seconds)
        try:
            with self._context.call("Group") as call:
                if problem is not None:
                    raise problem
                call.agree(terms={"transport": name}, last=True)
        except (TypeError, ValueError):
            self._context.free()
            raise

    @property
    def rank(self) -> int:
        """This process's number in the group."""
        return self._context.link.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._context.link.size

    def close(self) -> None:
        """Free the group's resources, on all ranks together. Closing it again does nothing."""
        self._context.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if error is None or self._context.raised_everywhere(error):
            self.close()
        else:  # The others may be anywhere, so waiting for them would only hide the error.
            self._context.abandon("it has been closed")

    def __repr__(self) -> str:
        return f"<Group: rank {self.rank} of {self.size}, transport {self._context.requested!r}>"


GroupLike: TypeAlias = "Group | MPI.Comm | None"

_predefined: dict[str, Group] = {}
_default: Group | None = None
_lookup_lock = threading.Lock()


def context_of(group: GroupLike) -> Context:
    """The context behind a ``group=`` argument. A communicator gets one group for its lifetime."""
    global _default
    if isinstance(group, Group):
        return group._context
    if group is not None:
        return _group_of(_intracommunicator(group, "group"))._context
    if _default is None:
        _default = _group_of(_intracommunicator(None))
    return _default._context


def _group_of(comm: MPI.Intracomm) -> Group:
    mpi = load_mpi()
    # MPI would run these two's attribute callbacks in the middle of finalising.
    for name in ("COMM_WORLD", "COMM_SELF"):
        if comm == getattr(mpi, name):
            if name not in _predefined:
                _predefined[name] = Group(comm)
            return _predefined[name]
    with _lookup_lock:
        key = _attribute_key()
    group = comm.Get_attr(key)
    if not isinstance(group, Group):
        group = Group(comm)
        comm.Set_attr(key, group)
    return group


@functools.cache
def _attribute_key() -> int:
    def close(comm: object, key: int, group: Group) -> None:
        group.close()  # Freeing a communicator is collective too.

    return int(load_mpi().Comm.Create_keyval(delete_fn=close))


def _intracommunicator(comm: object, name: str = "comm") -> Any:
    mpi = load_mpi()
    if comm is None:
        check_launcher()
        return mpi.COMM_WORLD
    if not isinstance(comm, mpi.Comm):
        also = "a moempi.Group, " if name == "group" else ""
        raise TypeError(
            f"{name} is of type {type(comm).__name__}; pass {also}an mpi4py communicator or None"
        )
    if comm == mpi.COMM_NULL:
        raise ValueError(f"{name} is COMM_NULL; only a communicator's members can use it")
    if comm.Is_inter():
        raise ValueError(f"{name} is an intercommunicator; pass the result of its Merge()")
    return comm


def _transport(transport: object) -> str:
    name = "transport"
    if transport is None:
        name, transport = "MOEMPI_TRANSPORT", os.environ.get("MOEMPI_TRANSPORT") or "auto"
    if not isinstance(transport, str) or transport not in TRANSPORTS:
        error = ValueError if isinstance(transport, str) else TypeError
        raise error(f"{name} is {transport!r}; pass one of {', '.join(map(repr, TRANSPORTS))}")
    return transport


def _timeout(timeout: object) -> float:
    name = "timeout"
    if timeout is None:
        name, timeout = "MOEMPI_TIMEOUT", os.environ.get("MOEMPI_TIMEOUT") or DEFAULT_TIMEOUT
        try:
            seconds = float(timeout)
        except ValueError:
            seconds = math.nan
    elif isinstance(timeout, numbers.Real) and not isinstance(timeout, bool):
        seconds = float(timeout)
    else:
        raise TypeError(f"timeout is of type {type(timeout).__name__}; pass a number of seconds")
    if not 0 < seconds < math.inf:
        raise ValueError(f"{name} is {timeout!r}; pass a finite number of seconds above 0")
    return seconds
