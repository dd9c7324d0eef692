"""How the two ends of a point-to-point transfer come to succeed or raise together.

A call has a sending half, a receiving half, or both. For each, a rank sends its peer an offer,
which is its report of that half, and the two diagnose the same pair of reports. A peer that is in a
collective instead says so, and then all ranks raise rather than wait.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from moempi.comm._collective import Collective
from moempi.comm.collectives._pieces import check_out, piece, piece_size
from moempi.comm.control._channel import Offer
from moempi.comm.control._diagnosis import (
    Report,
    diagnose,
    is_shared,
    make_report,
    name_ranks,
    shared,
)
from moempi.comm.control._timeouts import Pace
from moempi.comm.transport._interface import Transport, Wait
from moempi.devices._arguments import as_int, inspect_movable
from moempi.devices._buffer import Array, Buffer
from moempi.devices._device import Device
from moempi.devices._lookup import device_of

_OPPOSITE = {"send": "receive", "receive": "send"}
_NAMES = {"send": "x", "receive": "out"}
_OFFER_TEXT = 400


@dataclass(eq=False)
class _Half:
    role: str
    peer: int
    array: Array
    report: Report
    whole: Buffer = field(init=False)
    piece: Buffer = field(init=False)
    wait: Wait | None = None


class Handshake:
    device: Device

    def __init__(
        self, call: Collective, halves: Mapping[str, tuple[Array, str, int]], parts: int, part: int
    ) -> None:
        self._call, self._channel, self._transports = call, call.channel, call.transports
        self._halves: list[_Half] = []
        self._problem: Exception | None = None
        self._errors: list[Exception] = []
        self._in_collective: set[int] = set()
        try:
            self._prepare(halves, parts, part)
        except Exception as error:
            self._problem = error
            for half in self._halves:
                half.report = make_report({}, error)
                half.report["error"][1] = ascii(half.report["error"][1])[1:-1][:_OFFER_TEXT]

    def _prepare(self, halves: Mapping[str, tuple[Array, str, int]], parts: int, part: int) -> None:
        rank, problem = self._channel.rank, None
        for role, (array, name, peer) in halves.items():
            try:  # A valid peer must hear of the other one's being invalid.
                peer = as_int(name, peer, 0, self._channel.size - 1)
                self._halves.append(_Half(role, peer, array, make_report({})))
            except (TypeError, ValueError) as error:
                problem = error
        if problem is not None:
            raise problem
        if sum(half.peer == rank for half in self._halves) == 1:
            raise ValueError("the peer is this rank itself, which cannot answer while it waits")
        parts = as_int("num_parts", parts, 1)
        part = as_int("part", part, 0, parts - 1)
        device = self.device = device_of(**{_NAMES[it.role]: it.array for it in self._halves})
        self._transports.check_device(device)
        for half in self._halves:
            shape, dtype = inspect_movable(device, _NAMES[half.role], half.array)
            length = piece_size(_NAMES[half.role], shape, parts, "which is num_parts")
            if half.role == "receive":
                check_out(device, half.array)
            location = "the host" if device.on_host else "a GPU"
            signature = {"array_location": location, "dtype": dtype, "number_of_parts": parts}
            half.report = make_report(signature | {"part": part, "piece_size": length})
            half.whole = device.arrays.take(half.array)
            half.piece = piece(half.whole, length, part)
        if len(self._halves) == 2 and device.arrays.overlap(*(half.piece for half in self._halves)):
            self._halves[0].piece = device.arrays.duplicate(self._halves[0].piece)

    def run(self) -> Exception | None:
        """Make the transfers that both ends agree on, and return the error to raise, if any."""
        channel = self._channel
        waiting = [half for half in self._halves if half.peer != channel.rank]
        if len(waiting) < len(self._halves) and self._problem is None:
            self._loop_back()
        common = len(self._halves) == 1, channel.begun
        for peer in {half.peer for half in waiting}:
            mine = [(it.role, it.report, *common) for it in waiting if it.peer == peer]
            channel.tell(peer, "offers", mine)
        together: list[_Half] = []
        while waiting:
            half, offer = self._next_offer(waiting)
            waiting.remove(half)
            error = None if offer is None else self._diagnose(half, offer)
            if error is not None:
                self._errors.append(error)
                # A peer that makes two calls for these halves raises now, and skips its second.
                if offer is not None and offer.alone:
                    waiting = [other for other in waiting if other.peer != half.peer]
                elif len(self._halves) == 1:
                    channel.take_offer(half.peer, half.role)
            elif offer is not None:
                together.append(half)
                if self.device.on_host:  # Devices start both at once, as NCCL needs.
                    half.wait = self._start([half])
                # That peer's next call may be what the other half waits for. If it has been made,
                # its stream has an order of its own, and only both halves at once suit any.
                if offer.alone and self._answered(waiting) is None:
                    self._move(together)
                    together = []
        self._move(together)
        if self._in_collective:
            error = ValueError(
                f"the operation is {self._call.operation}, but {name_ranks(self._in_collective)} "
                "called a collective; ranks must make their calls in the same order"
            )
            return self._call.fail(error)
        if self._problem is not None and not self._errors:
            return diagnose({channel.rank: make_report({}, self._problem)})
        return next(iter(self._errors), None)

    def _loop_back(self) -> None:
        send, receive = self._halves
        if send.report != receive.report:
            self._problem = ValueError("x and out differ in dtype or size; pass like arrays")
            return
        self.device.arrays.copy(send.piece, receive.piece)
        self.device.arrays.put_back(receive.whole, receive.array)

    def _next_offer(self, waiting: list[_Half]) -> tuple[_Half, Offer | None]:
        """A half whose peer has answered, and the answer: None if it is in a collective."""
        channel, found = self._channel, []

        def answered() -> bool:
            channel.check_peers()
            found.extend(self._answer(waiting))
            if not found:
                channel.check_notices(lambda rank, notice: True)
            return bool(found)

        channel.wait(answered, lambda: [half.peer for half in waiting], Pace.IDLE)
        half, offer = found[0]
        channel.check_round()  # The offer is stale if its sender has timed out since.
        channel.check_notices(lambda rank, notice: rank == half.peer and notice.timed_out)
        return half, offer

    def _answered(self, waiting: list[_Half]) -> _Half | None:
        """The half that the oldest offer is for."""
        halves = {(half.peer, _OPPOSITE[half.role]): half for half in waiting}
        return next((halves[it[:2]] for it in self._channel.offers if it[:2] in halves), None)

    def _answer(self, waiting: list[_Half]) -> list[tuple[_Half, Offer | None]]:
        channel = self._channel
        if first := self._answered(waiting):
            return [(first, channel.take_offer(first.peer, _OPPOSITE[first.role]))]
        for half in waiting:
            if channel.ahead.get(half.peer, 0) > channel.begun:
                self._in_collective.add(half.peer)
                return [(half, None)]
            # A lone call in the same role waits for this rank, as this rank does for it.
            if offer := channel.take_offer(half.peer, half.role, if_alone=True):
                return [(half, offer)]
        return []

    def _diagnose(self, half: _Half, offer: Offer) -> Exception | None:
        if offer.role == half.role:
            low, high = sorted((self._channel.rank, half.peer))
            both = f"rank {low} and rank {high} both wait to {half.role}"
            return shared(ValueError(f"{both}; swap one's calls, or use partial_sendrecv"))
        return diagnose({self._channel.rank: half.report, half.peer: offer.report})

    def _move(self, halves: list[_Half]) -> None:
        # Setting a transport up blocks, and so does a transfer on its own. Taking halves in one
        # order over all ranks rules a deadlock out, and even ranks first keeps a ring parallel.
        def sender(half: _Half) -> tuple[int, int]:
            rank = self._channel.rank if half.role == "send" else half.peer
            return rank % 2, rank

        batches: dict[Transport[Any], list[_Half]] = {}
        for half in sorted(halves, key=sender):
            try:
                transport = self._transports.for_device(self.device, half.peer)
            except Exception as error:
                if not is_shared(error):
                    raise
                self._errors.append(error)
            else:
                batches.setdefault(transport, []).append(half)
        for batch in batches.values():
            for wait in [half.wait for half in batch if half.wait] or [self._start(batch)]:
                wait()
            for half in batch:
                if half.role == "receive":
                    self.device.arrays.put_back(half.whole, half.array)

    def _start(self, halves: list[_Half]) -> Wait:
        sends, receives = (
            [(half.peer, half.piece) for half in halves if half.role == role] for role in _NAMES
        )
        return self._transports.start(self.device, sends, receives, halves[0].peer)
