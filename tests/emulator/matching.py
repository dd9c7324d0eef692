"""Match one rank's NCCL sends and receives with its peers', and find the ones that cannot be.

When a stream reaches a group, the rank tells all others the sizes of its sends and receives. A
payload leaves only once its receive is known to have started. NCCL may buffer a small send, but
does not promise to, so code that counts on it fails here.
"""

import collections
import graphlib
from typing import NamedTuple

from tests.emulator.core import DeviceFault
from tests.emulator.memory import Block, raw_bytes


class Transfer(NamedTuple):
    sending: bool
    peer: int
    address: int
    nbytes: int
    block: Block | None

    @property
    def memory(self):
        return raw_bytes(self.address, self.nbytes)


class Matcher:
    def __init__(self, rank, links):
        self.rank = rank
        self.links = links
        self.peer_lost = False
        # By (source, destination): the sizes of the sends, and of the receives, not yet matched.
        self._sends = collections.defaultdict(collections.deque)
        self._receives = collections.defaultdict(collections.deque)
        self._unsent = collections.defaultdict(collections.deque)
        self._own_landings = collections.deque()
        self._started = []

    def start(self, transfers):
        """Begin a group. Transfers to the rank itself must come in pairs."""
        self._started = transfers
        for transfer in transfers:
            if transfer.sending:
                self._unsent[transfer.peer].append(transfer.memory)
            elif transfer.peer == self.rank:
                self._own_landings.append(transfer.memory)
            else:
                self.links[transfer.peer].landings.append(transfer.memory)
        note = [(transfer.sending, transfer.peer, transfer.nbytes) for transfer in transfers]
        for link in self.links.values():
            link.send_note(note)
            link.pump()
        self._learn(self.rank, note)

    def progress(self):
        """Move what can be moved, and say whether the group has finished."""
        for transfer in self._started:
            if transfer.block:
                transfer.block.check("an NCCL buffer")
        for peer, link in self.links.items():
            link.pump()
            while link.notes:
                self._learn(peer, link.notes.popleft())
            link.pump()
        self._refuse_deadlock()
        peers = {transfer.peer for transfer in self._started} - {self.rank}
        owing = [
            peer
            for peer in peers
            if self._unsent[peer] or self.links[peer].outbox or self.links[peer].landings
        ]
        self.peer_lost |= any(self.links[peer].closed for peer in owing)
        return not owing

    def close(self):
        for link in self.links.values():
            link.connection.close()

    def _learn(self, rank, note):
        for sending, peer, nbytes in note:
            pair = (rank, peer) if sending else (peer, rank)
            sends, receives = self._sends[pair], self._receives[pair]
            (sends if sending else receives).append(nbytes)
            if sends and receives:
                self._match(*pair, sends.popleft(), receives.popleft())

    def _match(self, source, destination, sent, expected):
        if sent != expected:
            raise DeviceFault(
                f"NCCL size mismatch: rank {source} sends {sent} bytes, "
                f"but rank {destination} receives {expected}"
            )
        if source == self.rank == destination:
            self._own_landings.popleft()[:] = self._unsent[source].popleft()
        elif source == self.rank:
            self.links[destination].send_payload(self._unsent[destination].popleft())

    def _refuse_deadlock(self):
        # An unmatched transfer holds its rank until the peer starts a later group. Notes may be
        # late, but no rank in a cycle can have got past the last group that it announced.
        waits = graphlib.TopologicalSorter()
        for (source, destination), sends in self._sends.items():
            if sends:
                waits.add(source, destination)
            elif self._receives[source, destination]:
                waits.add(destination, source)
        try:
            waits.prepare()
        except graphlib.CycleError as cycle:
            raise DeviceFault(
                f"NCCL deadlock: ranks {sorted(set(cycle.args[1]))} wait for each other; "
                "sends and receives that cross must be in one group"
            ) from None
