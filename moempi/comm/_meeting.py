"""How the two ends of a point-to-point transfer come to succeed or raise together.

A call has a sending half, a receiving half, or both. For each, a rank sends its peer an offer,
which is its report of that half, and the two judge the same pair of reports. Offers travel as
headers, so a peer that is in a collective instead notices, and all ranks raise rather than wait.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from moempi.comm._context import Context
from moempi.comm._link import HEADER_TAG, HEADER_WORDS, OFFER, Pending, poll
from moempi.comm._pieces import check_out, piece, piece_size
from moempi.comm._transport import Transport, Wait
from moempi.comm._verdict import Report, is_shared, judge, make_report, name_ranks, shared
from moempi.devices._arguments import as_int, inspect_movable
from moempi.devices._buffer import Array, Buffer
from moempi.devices._device import Device
from moempi.devices._dtypes import INT64, HostArray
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


class Meeting:
    device: Device

    def __init__(
        self, context: Context, halves: Mapping[str, tuple[Array, str, int]], parts: int, part: int
    ) -> None:
        self._context, self._link = context, context.link
        self._halves: list[_Half] = []
        self._problem: Exception | None = None
        self._verdicts: list[Exception] = []
        self._in_collective: set[int] = set()
        try:
            self._prepare(halves, parts, part)
        except Exception as error:
            self._problem = error
            for half in self._halves:
                half.report = make_report({}, error)
                half.report["error"][1] = ascii(half.report["error"][1])[1:-1][:_OFFER_TEXT]

    def _prepare(self, halves: Mapping[str, tuple[Array, str, int]], parts: int, part: int) -> None:
        rank, problem = self._link.rank, None
        for role, (array, name, peer) in halves.items():
            try:  # A valid peer must hear of the other one's being invalid.
                peer = as_int(name, peer, 0, self._link.size - 1)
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
        self._context.check_device(device)
        for half in self._halves:
            shape, dtype = inspect_movable(device, _NAMES[half.role], half.array)
            length = piece_size(_NAMES[half.role], shape, parts, "which is num_parts")
            if half.role == "receive":
                check_out(device, half.array)
            location = "the host" if device.on_host else "a GPU"
            terms = {"array_location": location, "dtype": dtype, "number_of_parts": parts}
            half.report = make_report(terms | {"part": part, "piece_size": length})
            half.whole = device.arrays.take(half.array)
            half.piece = piece(half.whole, length, part)
        if len(self._halves) == 2 and device.arrays.overlap(*(half.piece for half in self._halves)):
            self._halves[0].piece = device.arrays.duplicate(self._halves[0].piece)

    def hold(self) -> Exception | None:
        """Make the transfers that both ends agree on, and return the error to raise, if any."""
        link = self._link
        waiting = [half for half in self._halves if half.peer != link.rank]
        if len(waiting) < len(self._halves) and self._problem is None:
            self._loop_back()
        sent = self._send_offers(waiting)
        listening: dict[int, tuple[Pending, HostArray]] = {}
        together: list[_Half] = []
        while waiting:
            half, offer = self._next_offer(waiting, listening)
            waiting.remove(half)
            verdict = None if offer is None else self._judge(half, offer)
            if verdict is not None:
                self._verdicts.append(verdict)
                # A peer that makes two calls for these halves raises now, and skips its second.
                if offer["alone"]:
                    waiting = [other for other in waiting if other.peer != half.peer]
                elif len(self._halves) == 1:
                    self._context.offers.pop((half.peer, half.role), None)
            elif offer is not None and offer["alone"]:
                self._move([half])  # That peer's next call may be what the other half waits for.
            elif offer is not None:
                together.append(half)
                if self.device.on_host:  # Devices start both at once, as NCCL needs.
                    half.wait = self._post(self._context.transport(self.device), half)
        self._move(together)
        link.wait(sent)
        if self._in_collective:
            error = ValueError(
                f"the operation is {link.operation}, but {name_ranks(self._in_collective)} called "
                "a collective; ranks must make their calls in the same order"
            )
            return self._context.call(link.operation).fail(error, self._in_collective)
        if self._problem is not None and not self._verdicts:
            return judge({link.rank: make_report({}, self._problem)})
        return next(iter(self._verdicts), None)

    def _loop_back(self) -> None:
        send, receive = self._halves
        if send.report != receive.report:
            self._problem = ValueError("x and out differ in dtype or size; pass like arrays")
            return
        self.device.arrays.copy(send.piece, receive.piece)
        self.device.arrays.put_back(receive.whole, receive.array)

    def _send_offers(self, halves: list[_Half]) -> Pending:
        pending = self._link.begin()
        for peer in {half.peer for half in halves}:
            offers = {
                half.role: {"report": half.report, "alone": len(self._halves) == 1}
                for half in halves
                if half.peer == peer
            }
            header = np.array(OFFER, INT64).tobytes() + json.dumps(offers).encode()
            self._link.send(pending, header, peer, HEADER_TAG)
        return pending

    def _next_offer(
        self, waiting: list[_Half], listening: dict[int, tuple[Pending, HostArray]]
    ) -> tuple[_Half, Any]:
        """A half whose peer has answered, and the answer: None if it is in a collective."""
        link, offers = self._link, self._context.offers
        while True:
            for half in waiting:
                if half.peer in self._in_collective:
                    return half, None
                if (half.peer, _OPPOSITE[half.role]) in offers:
                    return half, offers.pop((half.peer, _OPPOSITE[half.role]))
            for half in waiting:
                # A lone call in the same role waits for this rank, as this rank does for it.
                if offers.get((half.peer, half.role), {}).get("alone"):
                    return half, offers.pop((half.peer, half.role)) | {"clash": True}
                if half.peer not in listening:
                    listening[half.peer] = (link.begin(), np.zeros(HEADER_WORDS, INT64))
                    pending, header = listening[half.peer]
                    link.receive(pending, header.data.cast("B"), half.peer, HEADER_TAG)
            self._listen(listening)

    def _listen(self, listening: dict[int, tuple[Pending, HostArray]]) -> None:
        link = self._link

        def answered() -> list[int]:
            return [peer for peer, (pending, _) in listening.items() if not pending.missing()]

        if not poll(answered, link.timeout, idle=True):
            raise link.time_out(listening)
        for peer in answered():
            _, header = listening.pop(peer)
            link.check_notices({peer: int(header[0])})
            link.check_still_waiting(peer)
            if header[0] == OFFER:
                for role, offer in json.loads(header[1:].tobytes().rstrip(b"\0")).items():
                    self._context.offers[peer, role] = offer
            else:
                link.inbox[peer] = header
                self._in_collective.add(peer)

    def _judge(self, half: _Half, offer: Any) -> Exception | None:
        if offer.get("clash"):
            low, high = sorted((self._link.rank, half.peer))
            both = f"rank {low} and rank {high} both wait to {half.role}"
            return shared(ValueError(f"{both}; swap one's calls, or use partial_sendrecv"))
        return judge({self._link.rank: half.report, half.peer: offer["report"]})

    def _move(self, halves: list[_Half]) -> None:
        # Setting a transport up blocks, and so does a transfer on its own. Taking halves in one
        # order over all ranks rules a deadlock out, and even ranks first keeps a ring parallel.
        def sender(half: _Half) -> tuple[int, int]:
            rank = self._link.rank if half.role == "send" else half.peer
            return rank % 2, rank

        batches: dict[Transport, list[_Half]] = {}
        for half in sorted(halves, key=sender):
            try:
                transport = self._context.transport(self.device, half.peer)
            except Exception as error:
                if not is_shared(error):
                    raise
                self._verdicts.append(error)
            else:
                batches.setdefault(transport, []).append(half)
        for transport, batch in batches.items():
            for wait in [half.wait or self._post(transport, half) for half in batch]:
                wait()
            transport.finish()
            for half in batch:
                if half.role == "receive":
                    self.device.arrays.put_back(half.whole, half.array)

    def _post(self, transport: Transport, half: _Half) -> Wait:
        blocks = [(half.peer, half.piece)]
        sends, receives = (blocks, []) if half.role == "send" else ([], blocks)
        return transport.post(self.device, sends, receives)
