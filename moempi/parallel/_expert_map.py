"""Which rank owns which expert, and by which paths tokens get there."""

import hashlib
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from moempi.devices._arguments import Counts, as_counts
from moempi.devices._buffer import Buffer
from moempi.devices._device import Device
from moempi.devices._dtypes import INT32, INT64, HostArray


def as_owners(placement: Counts | None, num_experts: int, size: int) -> HostArray:
    """Each expert's rank, as int32."""
    if placement is None:
        each, extra = divmod(num_experts, size)
        return np.repeat(np.arange(size, dtype=INT32), each + (np.arange(size) < extra))
    owner = as_counts("placement", placement, num_experts, "a rank for each expert").reshape(-1)
    if owner.max() >= size:
        expert = int(owner.argmax())
        raise ValueError(f"placement[{expert}] is {owner[expert]}; pass ranks from 0 to {size - 1}")
    return owner.astype(INT32)


def describe_owners(owner: HostArray) -> str:
    """Short text that differs between different placements."""
    if len(owner) <= 16:
        return str(owner.tolist())
    checksum = hashlib.blake2b(owner.tobytes(), digest_size=8).hexdigest()
    return f"{str(owner[:8].tolist())[:-1]}, ...] (checksum {checksum})"


class Tables(NamedTuple):
    """``[E]`` int32 on a device, for each expert."""

    owner: Buffer
    local: Buffer
    """Its index among this rank's experts, or -1."""
    node: Buffer


class Paths(NamedTuple):
    """How the ranks stand in this rank's buffers.

    The ranks to which a dispatch sends tokens of its own by message come first, so that one launch
    packs them all and one expands all that arrive. Those are ``far``, unless tokens are relayed,
    and ``near``, unless the node shares memory.
    """

    relayed: bool
    near: list[int]
    """The other ranks on this node."""
    far: list[int]
    """The ranks on other nodes, as in ``recv_order``."""
    send_order: list[int]
    recv_order: list[int]


class ExpertMap:
    """A placement as one rank sees it."""

    def __init__(self, owner: HostArray, rank: int, nodes: list[list[int]]) -> None:
        self.owner, self.rank, self.nodes = owner, rank, nodes
        self.size = size = sum(map(len, nodes))
        self.num_experts = len(owner)

        by_rank = np.argsort(owner, kind="stable")
        owned = np.bincount(owner, minlength=size)
        self.local_index = np.empty(len(owner), INT64)
        """Each expert's index among those of its rank."""
        self.local_index[by_rank] = np.arange(len(owner)) - np.repeat(owned.cumsum() - owned, owned)
        self.local_experts: list[int] = np.flatnonzero(owner == rank).tolist()
        self.experts_by_rank = np.zeros((size, owned.max()), INT64)
        """A row of experts for each rank, filled up with expert 0."""
        self.experts_by_rank[owner, self.local_index] = np.arange(len(owner))

        self.node_of, place = np.empty(size, INT32), [0] * size
        for node, ranks in enumerate(nodes):
            self.node_of[ranks] = node
            for index, member in enumerate(ranks):
                place[member] = index
        self.node = int(self.node_of[rank])
        hosts = [[member for member in ranks if owned[member]] for ranks in nodes]
        self.relay_saves = len(nodes) > 1 and max(map(len, hosts)) > 1
        """Whether a token could go to several ranks of another node."""

        def gateway(source: int, node: int) -> int:
            ranks = hosts[node] if len(hosts[node]) == 1 else nodes[node]
            return ranks[place[source] % len(ranks)]

        self.gateways = [gateway(rank, node) for node in range(len(nodes))]
        """On each other node, the rank that passes this rank's tokens on."""
        near = [peer for peer in nodes[self.node] if peer != rank]
        far = [peer for node, ranks in enumerate(nodes) if node != self.node for peer in ranks]
        self.sources: dict[int, list[int]] = {peer: [] for peer in (*near, rank)}
        """For each rank on this node, the ranks on others whose tokens it passes on."""
        for peer in far:
            self.sources[gateway(peer, self.node)].append(peer)
        by_gateway = [peer for peers in self.sources.values() for peer in peers]
        self.direct = Paths(False, near, far, [*far, *near, rank], [*far, *near, rank])
        self.relayed = Paths(
            True, near, by_gateway, [*near, rank, *far], [*near, rank, *by_gateway]
        )
        self._uploaded: tuple[Hashable, Tables] | None = None

    def tables(self, device: Device) -> Tables:
        stream = device.place, device.streams.current()  # No other may use them.
        if self._uploaded is None or self._uploaded[0] != stream:
            local = np.where(self.owner == self.rank, self.local_index, -1).astype(INT32)
            tables = self.owner, local, self.node_of[self.owner]
            self._uploaded = stream, Tables._make(map(device.arrays.upload, tables))
        return self._uploaded[1]
