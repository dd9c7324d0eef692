"""Which rank owns which expert, and the tables that follow from that."""

import hashlib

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


class Placement:
    """A placement as one rank sees it."""

    def __init__(self, owner: HostArray, rank: int, size: int, node: list[int]) -> None:
        self.owner = owner
        self.rank, self.size = rank, size
        self.num_experts = len(owner)
        self.neighbours = [peer for peer in node if peer != rank]
        self.order = [*sorted(set(range(size)) - set(node)), *self.neighbours, rank]
        """The order of the ranks in every buffer: those that need messages come first."""

        by_rank = np.argsort(owner, kind="stable")
        owned = np.bincount(owner, minlength=size)
        self.local_index = np.empty(len(owner), INT64)
        """Each expert's index among those of its rank."""
        self.local_index[by_rank] = np.arange(len(owner)) - np.repeat(owned.cumsum() - owned, owned)
        self.local_experts: list[int] = np.flatnonzero(owner == rank).tolist()
        self.experts_by_rank = np.zeros((size, owned.max()), INT64)
        """A row of experts for each rank, filled up with expert 0."""
        self.experts_by_rank[owner, self.local_index] = np.arange(len(owner))
        self._key = (rank * owned[owner] + self.local_index).astype(INT32)
        self._uploaded: tuple[object, tuple[Buffer, Buffer]] | None = None

    def tables(self, device: Device) -> tuple[Buffer, Buffer]:
        """Each expert's owner, and its index in the owner's ``[source, local expert]`` tables."""
        stream = device.place, device.streams.current()  # No other may use them.
        if self._uploaded is None or self._uploaded[0] != stream:
            upload = device.arrays.upload
            self._uploaded = stream, (upload(self.owner), upload(self._key))
        return self._uploaded[1]
