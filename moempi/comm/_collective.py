"""One collective call: its rounds, and then its transfers."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from moempi.comm._trace import start_trace
from moempi.comm.control._agreement import RESIZE_WINDOWS, Agreement, Rounds
from moempi.comm.control._signature import Signature, operation_signature
from moempi.comm.transport._interface import Block, Wait
from moempi.comm.transport._shm import SharedMemory
from moempi.comm.transport._transports import Transports
from moempi.devices._device import Device
from moempi.devices._dtypes import HostArray
from moempi.devices._streams import Event


class Exchange(Protocol):
    """A transfer that needs fewer buffers if the ranks of a node can use shared memory."""

    @property
    def window_bytes(self) -> int:
        """The shared memory that this rank would need."""

    def allocate(self, shared: bool) -> None:
        """Make the buffers for one way or the other."""


class Collective(Agreement):
    device: Device
    """Where the rows are, from the opening round on."""
    shm: SharedMemory | None = None
    """Set if this call's exchange goes through it."""
    closing: contextlib.ExitStack | None = None
    """What is to be done when the call ends."""
    phase: Callable[[str], object] = len
    """Names what the call does next, for a profiler. Without one it is a builtin no-op."""

    def __init__(self, rounds: Rounds, transports: Transports, operation: str) -> None:
        self._rounds, self.channel, self.operation = rounds, rounds.channel, operation
        self.transports = transports
        if (trace := start_trace(operation)) is not None:
            self.phase, self.closing = trace.phase, contextlib.ExitStack()
            self.closing.callback(trace.close)

    def agree(
        self,
        device: Device | None = None,
        numbers: HostArray | None = None,
        signature: Signature | Mapping[str, object] | None = None,
        *,
        serial: int = 0,
        last: bool = False,
    ) -> HostArray:
        """The opening round.

        Args:
            device: Where the rows are, if the call moves any.
            numbers: ``[size, n]`` int64, a row for each rank. The signature must settle n.
            signature: What all ranks must have in common.
            serial: The dispatch whose handle is used. Unlike a signature, it changes at every step.
            last: Whether this round also commits.

        Returns:
            The ``[size, n]`` numbers that each rank had for this one.
        """
        self.phase("agree")
        self.sign(device, signature)
        theirs = self.open_round(numbers, serial, last)
        if device is not None:
            self.device = device
            if not device.on_host and self.transports.device_name is None:
                self.open = False
                self.transports.for_device(device)
                self.open = not last
        return theirs

    def sign(
        self, device: Device | None, signature: Signature | Mapping[str, object] | None
    ) -> None:
        """Say what the opening round is to compare."""
        if device is not None and not device.on_host:
            self.transports.check_device(device)
        if not isinstance(signature, Signature):
            signature = Signature(signature or {})
        kind = operation_signature(self.operation, None if device is None else device.on_host)
        self.signature = kind, *self.signature, signature

    def prepare(
        self,
        device: Device,
        exchange: Exchange,
        signature: Signature | None = None,
        serial: int = 0,
    ) -> None:
        """Allocate an exchange and commit: in the opening round, if there is a ``signature``."""
        shm = self.transports.shm if device.on_host else None
        exchange.allocate(shm is not None)
        if shm is not None and not shm.fits(exchange.window_bytes):
            self.flags |= RESIZE_WINDOWS
        if signature is None:
            self.phase("commit")
            self.commit()
        else:
            self.agree(device, None, signature, serial=serial, last=True)
        if self.flags & RESIZE_WINDOWS:
            self.phase("resize windows")
            refused = shm is not None and not shm.resize()
            self.reopen()
            if refused:
                shm = None
                exchange.allocate(False)
            self.commit()
        self.shm = shm

    def commit_without_windows(self) -> None:
        """``commit`` a call on host arrays that needs none, which lets idle ones shrink."""
        shm = self.transports.shm
        if shm is not None and not shm.may_stay():
            self.flags |= RESIZE_WINDOWS
        self.commit()
        if shm is not None and self.flags & RESIZE_WINDOWS:
            self.phase("resize windows")
            shm.resize()

    def transfer(self, sends: Sequence[Block], receives: Sequence[Block]) -> Wait:
        """Start moving blocks to and from other ranks. Call the result before using either."""
        if self.open:
            raise RuntimeError("blocks can move only in a call that has committed")
        return self.transports.start(self.device, sends, receives)

    def borrow(self, device: Device, owner: object, ready: Event) -> None:
        """Use buffers that another stream has made, from ``ready`` until this call's work ends."""
        device.streams.wait(ready)
        self.closing = self.closing or contextlib.ExitStack()
        self.closing.callback(device.streams.hold, owner)
