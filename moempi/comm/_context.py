"""Everything that a group owns, made when it is first needed."""

import threading
from collections.abc import Sequence
from typing import Any

from mpi4py import MPI

from moempi.comm._call import Call
from moempi.comm._choice import settle
from moempi.comm._direct import HostTransport
from moempi.comm._link import Link
from moempi.comm._mailbox import Mailbox, open_mailbox
from moempi.comm._node import Node
from moempi.comm._shm import SharedWindow
from moempi.comm._transport import Transport, runtime_of
from moempi.comm._verdict import is_shared
from moempi.devices._device import Device
from moempi.devices._dtypes import HostArray

_CLOSED = "it has been closed"
_only_caller = threading.Lock()
"""Shared by all groups where MPI allows no two threads inside it at once."""


class Context:
    def __init__(self, comm: MPI.Intracomm, requested: str, timeout: float) -> None:
        self.link = Link(comm, timeout)
        self.requested = requested
        self.shares_memory = requested in ("auto", "shm")
        self.dispatches = 0
        """How many have succeeded, which is the same on all ranks."""
        self.offers: dict[tuple[int, str], Any] = {}
        """Point-to-point offers that came before their call, by peer and role."""
        self.device_transport: str | None = None
        """The name of the whole group's transport for device arrays, once it is settled."""
        self.may_open_mailbox = self.shares_memory
        self.mailbox: Mailbox | None = None
        self._thread_level = MPI.Query_thread()
        self._lock = threading.Lock() if self._thread_level == MPI.THREAD_MULTIPLE else _only_caller
        self._host = HostTransport(self.link)
        self._gpu: str | None = None
        self._node: Node | None = None
        self._window: SharedWindow | None = None
        self._made: dict[str, Transport] = {}
        self._settled: dict[int | None, Transport] = {}
        """Device transports: the whole group's under None, and before that, one for each peer."""

    def call(self, operation: str) -> Call:
        return Call(self, operation)

    def enter(self, operation: str) -> None:
        if self.link.failure is not None:
            raise RuntimeError(f"{operation}: this group cannot be used, since {self.link.failure}")
        if MPI.Is_finalized():
            raise RuntimeError(f"{operation}: MPI has been finalised")
        if self._thread_level < MPI.THREAD_SERIALIZED and not MPI.Is_thread_main():
            raise RuntimeError(f"{operation}: this MPI may be called from its main thread only")
        if not self._lock.acquire(blocking=False):
            remedy = (
                "MPI was started without MPI_THREAD_MULTIPLE, so make one call at a time"
                if self._lock is _only_caller
                else "give each thread a Group of its own"
            )
            raise RuntimeError(f"{operation} overlaps a call that is still running; {remedy}")
        self.link.operation = operation

    def leave(self, error: BaseException | None) -> None:
        """End a call. After an error that the peers do not share, the group is out of step."""
        try:
            if error is None:
                self.link.held.clear()
            elif is_shared(error) or self.link.size == 1:
                self.link.held.clear()
                error.__dict__["_raised_by_group"] = id(self)
            else:
                self.abandon(f"{self.link.operation} was cut short by {type(error).__name__}")
        finally:
            self._lock.release()

    def raised_everywhere(self, error: BaseException) -> bool:
        """Whether every rank of this group is known to have raised ``error``."""
        return self.link.size == 1 or getattr(error, "_raised_by_group", None) == id(self)

    def node(self) -> Node:
        """Call on all ranks, straight after a round."""
        if self._node is None:
            self._node = Node(self.link)
        return self._node

    def reserve(self, wanted: Sequence[int]) -> dict[int, HostArray]:
        """Call on all ranks, straight after the round that told them ``wanted``."""
        if self._window is None:
            if len(self.node().ranks) == 1:
                return {}
            self._window = SharedWindow(self.link, self.node())
        return self._window.reserve(wanted)

    def open_mailbox(self) -> None:
        """Call on all ranks, straight after a round."""
        self.may_open_mailbox = False
        self.mailbox = open_mailbox(self.link, self.node())

    def sync_windows(self) -> None:
        if self._window is not None:
            self._window.sync()

    def check_device(self, device: Device) -> None:
        if not device.on_host and self._gpu not in (None, device.place):
            raise ValueError(
                f"the arrays are on {device.place}, but this group is bound to {self._gpu}, where "
                "its first call ran; make a Group for each GPU"
            )

    def transport(self, device: Device, peer: int | None = None) -> Transport:
        """The transport for a call that all ranks, or this one and ``peer``, have agreed on."""
        if device.on_host:
            return self._host
        transport = self._settled.get(None) or self._settled.get(peer)
        if transport is None:
            link = self.link
            members = range(link.size) if peer is None else sorted((link.rank, peer))
            name, transport = settle(link, runtime_of(device), self.requested, members, self._made)
            self._settled[peer], self._gpu = transport, device.place
            if peer is None:
                self.device_transport = name
        return transport

    def close(self) -> None:
        if self.link.failure is not None or MPI.Is_finalized():
            return
        try:
            with self.call("close") as call:
                call.agree(last=True)
                self.free()
        except RuntimeError:
            # A peer that left has its own error to show, and there is nothing more to do here.
            if self.link.failure is None:
                raise

    def free(self) -> None:
        """Free everything, on all ranks together and straight after a round."""
        self._close_transports(abort=False)
        if self._window is not None:
            self._window.close()
        if self.mailbox is not None:
            self.mailbox.close()
            self.mailbox = None
        if self._node is not None:
            self._node.comm.Free()
        self.link.comm.Free()
        self.link.failure = _CLOSED

    def abandon(self, reason: str) -> None:
        """Stop without the others' help. MPI reclaims the rest when it is finalised."""
        self.link.abandon(reason)
        self._close_transports(abort=True)

    def _close_transports(self, *, abort: bool) -> None:
        # Pairs are closed in the order of their ranks, which is the same order on both.
        order = sorted(self._settled, key=lambda peer: -1 if peer is None else peer)
        transports = dict.fromkeys([*(self._settled[key] for key in order), *self._made.values()])
        self._settled.clear()
        self._made.clear()
        for transport in transports:
            transport.close(abort=abort)
