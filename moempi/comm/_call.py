"""One collective call: how all ranks come to succeed or raise together.

A call is a few rounds, in each of which every rank sends every other a header:

    status | digest of the terms | serial number | shared bytes wanted | numbers for that peer ...

Everyone sees the same first three words from everyone, so all reach the same verdict. A rank that
hits an error sends FAILED in place of its next header, whichever that would have been. Only after
a bad verdict do the ranks exchange the text that explains it. Rows move after ``commit``, the last
round, so everything that can fail, allocation included, comes before it.
"""

from __future__ import annotations

import struct
from collections.abc import Container, Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING

import numpy as np

from moempi.comm._link import COMMON_BYTES, FAILED, HEADER_BYTES, OK
from moempi.comm._terms import Terms, opening_terms
from moempi.comm._transport import Block, Transport, Wait
from moempi.comm._verdict import judge, make_report, shared
from moempi.devices._device import Device
from moempi.devices._dtypes import HostArray
from moempi.devices._streams import Event

if TYPE_CHECKING:
    from moempi.comm._context import Context
    from moempi.comm._mailbox import Mailbox

_WORDS = 4
_FIXED = struct.Struct(f"{_WORDS}q")
_NO_HEADER = bytes(_FIXED.size)
_NO_NUMBERS = np.empty((0, 0), np.int64)


class Call:
    """Use as a context manager round all of a collective's work, its checks included."""

    __slots__ = (
        "_borrowed",
        "_fixed",
        "_open",
        "_operation",
        "_terms",
        "_transport",
        "context",
        "device",
        "link",
        "windows",
    )
    device: Device
    PARCEL_BYTES = HEADER_BYTES - _FIXED.size

    def __init__(self, context: Context, operation: str) -> None:
        self.context = context
        self.link = context.link
        self.windows: dict[int, HostArray] = {}
        """The shared memory of each rank on this node, if the call asked for it and got it."""
        self._operation = operation
        self._terms: tuple[Terms, ...] = ()
        self._fixed = _NO_HEADER
        self._open = True
        self._transport: Transport | None = None
        self._borrowed: tuple[Device, object] | None = None

    def __enter__(self) -> Call:
        self.context.enter(self._operation)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        try:
            if error is None:
                self._finish()
            elif self._open and isinstance(error, Exception) and self.link.failure is None:
                raise self.fail(error) from error
        except BaseException as other:
            error = other
            raise
        finally:
            self.context.leave(error)
            if self._borrowed is not None:
                self._borrowed[0].streams.hold(self._borrowed[1])

    def borrow(self, device: Device, owner: object, ready: Event) -> None:
        """Use buffers that another stream has made, from ``ready`` until this call's work ends."""
        device.streams.wait(ready)
        self._borrowed = device, owner

    def _finish(self) -> None:
        if self._transport is not None:
            self._transport.finish()

    def agree(
        self,
        device: Device | None = None,
        numbers: HostArray | None = None,
        terms: Terms | Mapping[str, object] | None = None,
        *,
        serial: int = 0,
        window: int | None = None,
        last: bool = False,
    ) -> HostArray:
        """The opening round.

        Args:
            device: Where the rows are, if the call moves any.
            numbers: ``[size, n]`` int64, a row for each rank. The terms must settle n.
            terms: What all ranks must have in common.
            serial: The dispatch whose handle is used. Unlike a term, it changes at every step.
            window: Bytes of shared memory that this rank could use, if the operation uses any.
            last: Whether this round also commits.

        Returns:
            The ``[size, n]`` numbers that each rank had for this one.
        """
        if device is not None:
            self.context.check_device(device)
        self._state(
            device, terms if isinstance(terms, Terms) else Terms(terms or {}), serial, window
        )
        theirs = self.swap(numbers)
        self._open = False
        if last:
            self.link.check_still_waiting()
        if device is not None:
            self.device = device
            self._transport = self.context.transport(device)
            if device.on_host and self.context.shares_memory and window is not None:
                self.windows = self.context.reserve(self.link.inbox[:, 3].tolist())
        self._open = not last
        return theirs

    def _state(self, device: Device | None, terms: Terms, serial: int, window: int | None) -> None:
        opening = opening_terms(self._operation, None if device is None else device.on_host)
        self._terms = opening, terms
        self._fixed = _FIXED.pack(OK, opening.digest ^ terms.digest, serial, window or 0)

    def mailbox(self, device: Device, terms: Terms, serial: int = 0) -> Mailbox | None:
        """The group's mailbox, if it can have one. Whether to ask must follow from the terms."""
        context = self.context
        if context.may_open_mailbox:
            self.agree(device, None, terms, serial=serial)
            self._open = False
            context.open_mailbox()
            self._open = True
        if context.mailbox is None or context.mailbox.freed_at_exit():
            return None
        self._state(device, terms, serial, None)
        return context.mailbox

    def meet(self, mailbox: Mailbox, *, last: bool = False) -> None:
        """A round on the terms given to ``mailbox``, which needs no message if all is well."""
        self._open = False
        if not mailbox.meet(self._fixed[:COMMON_BYTES]):
            self._round([self._fixed] * self.link.size)
        self._open = not last

    def swap(self, numbers: HostArray | None = None) -> HostArray:
        """A further round, with an all-to-all of ``[size, n]`` int64 numbers."""
        link, fixed = self.link, self._fixed
        if numbers is None:
            self._round([fixed] * link.size)
            theirs = _NO_NUMBERS
        elif numbers.shape[1] * 8 <= self.PARCEL_BYTES:
            data, step = numbers.tobytes(), numbers.shape[1] * 8
            self._round(
                [fixed + data[rank * step : (rank + 1) * step] for rank in range(link.size)]
            )
            theirs = link.inbox[:, _WORDS : _WORDS + numbers.shape[1]].copy()
        else:
            self._round([fixed] * link.size)
            theirs = link.swap_rows(numbers)
        self._open = True
        return theirs

    def _round(self, headers: Sequence[bytes]) -> None:
        self._open = False
        if not self.link.swap_headers(headers, self._fixed[:COMMON_BYTES]):
            raise self._verdict(None)

    def commit(self, parcels: Sequence[bytes] | None = None) -> None:
        """The last round. What a rank wrote to shared memory before it, all can read after it.

        It can carry a parcel of up to ``PARCEL_BYTES`` for each rank, which saves a message.
        """
        fixed = self._fixed
        headers = [fixed] * self.link.size if parcels is None else [fixed + it for it in parcels]
        if self.windows:
            self.context.sync_windows()
        self._round(headers)
        if self.windows:
            self.context.sync_windows()

    def parcel(self, peer: int, nbytes: int) -> memoryview:
        """What came from a rank with the last round."""
        return self.link.headers[peer][_FIXED.size : _FIXED.size + nbytes]

    def reopen(self) -> None:
        """Go back to work that may fail, once all transfers have been waited for."""
        self._finish()  # A later wait for the device must not depend on other ranks.
        self._open = True

    def post(self, sends: Sequence[Block], receives: Sequence[Block]) -> Wait:
        """Start moving blocks to and from other ranks. Call the result before using either."""
        if self._transport is None or self._open:
            raise RuntimeError("blocks can move only in a committed call that names a device")
        return self._transport.post(self.device, sends, receives)

    def fail(self, error: Exception, heard: Container[int] = ()) -> Exception:
        """Answer the others' next round with an error. ``heard`` have had a header already."""
        self.link.swap_headers([_FIXED.pack(FAILED, 0, 0, 0)] * self.link.size, b"", heard)
        return self._verdict(error)

    def _verdict(self, error: Exception | None) -> Exception:
        self.link.check_notices(dict(enumerate(self.link.inbox[:, 0].tolist())))
        terms: dict[str, object] = {"operation": self._operation}
        for part in self._terms:
            terms.update(part.values)
        terms["handle"] = f"from dispatch {_FIXED.unpack(self._fixed)[2]}"
        verdict = judge(self.link.share(make_report(terms, error)))
        return verdict or shared(ValueError("the ranks disagree on the arguments of this call"))
