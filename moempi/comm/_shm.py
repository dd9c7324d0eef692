"""Shared memory among a node's ranks: one MPI window, with a part for each of them.

A call writes to the window only after its opening round, which shows that every rank has finished
the call before, and reads it only after committing. So no further locking is needed.
"""

import contextlib
import ctypes
import errno
import itertools
import mmap
import secrets
import shutil
import sys
from collections.abc import Sequence

import numpy as np
from mpi4py import MPI

from moempi.comm import _leftovers
from moempi.comm._ending import abort_after
from moempi.comm._link import Link
from moempi.comm._node import Node
from moempi.devices._dtypes import UINT8, HostArray

_SMALLEST = 1 << 18
_RETRY_EVERY = 100
_MADV_POPULATE_WRITE = 23


def free_bytes() -> int:
    """How much more shared memory the node can give."""
    with contextlib.suppress(OSError):
        return shutil.disk_usage("/dev/shm").free
    return sys.maxsize


def _populate(part: HostArray) -> bool:
    """Claim the pages now. On a full tmpfs, touching them later would kill the process."""
    if sys.platform != "linux":
        return True
    address, size = ctypes.c_void_p(part.ctypes.data), ctypes.c_size_t(part.nbytes)
    failed = ctypes.CDLL(None, use_errno=True).madvise(address, size, _MADV_POPULATE_WRITE)
    return not failed or ctypes.get_errno() == errno.EINVAL  # Linux before 5.14 cannot do it.


class SharedWindow:
    def __init__(self, link: Link, node: Node) -> None:
        self._link = link
        self._node = node
        self._window: MPI.Win | None = None
        self._name = min(link.share(secrets.token_hex(8), node.ranks).values())
        self._parts: dict[int, HostArray] = {}
        self._sizes = dict.fromkeys(node.ranks, 0)
        self._refused = sys.maxsize
        """The smallest total that the node has been unable to give."""
        self._attempts = itertools.count(1)

    def reserve(self, wanted: Sequence[int]) -> dict[int, HostArray]:
        """Each node rank's part, with at least its ``wanted`` bytes; or none, on all of them."""
        if self.freed_at_exit():
            return {}
        for rank, size in self._sizes.items():
            if wanted[rank] > size:
                return self._parts if self._grow(wanted) else {}
        return self._parts

    def allocate(self, sizes: dict[int, int]) -> dict[int, HostArray]:
        """Replace the parts with ones of these sizes; or return none, on all node ranks."""
        # Leave half for the MPI library, whose own segments also fill on demand.
        if self._all(sum(sizes.values()) <= (free_bytes() + sum(self._sizes.values())) // 2):
            self.close()
            if self._open(sizes):
                self._sizes = sizes
                return self._parts
        return {}

    def freed_at_exit(self) -> bool:
        """Whether the caller is an exit handler that runs too late to use the window."""
        return self._window == MPI.WIN_NULL

    def sync(self) -> None:
        if self._window is not None:
            self._window.Sync()

    def close(self) -> None:
        """Free the window. The node's ranks must have just heard from each other."""
        window, self._window, self._parts = self._window, None, {}
        self._sizes = dict.fromkeys(self._sizes, 0)
        if window is not None:
            with abort_after(self._link.timeout, "MPI_Win_free"):
                _leftovers.free(self._name)

    def _grow(self, wanted: Sequence[int]) -> bool:
        # Growing is slow, so leave room for the next, slightly larger batch.
        sizes = {
            rank: size if size >= max(wanted[rank], 1) else _round_up(wanted[rank] * 5 // 4)
            for rank, size in self._sizes.items()
        }
        total = sum(sizes.values())
        if total >= self._refused and next(self._attempts) % _RETRY_EVERY:
            return False
        if self.allocate(sizes):
            self._refused = sys.maxsize
            return True
        self._refused = min(self._refused, total)
        return False

    def _open(self, sizes: dict[int, int]) -> bool:
        info = MPI.Info.Create({"alloc_shared_noncontig": "true"})
        window = None
        with (
            contextlib.suppress(MPI.Exception),
            abort_after(self._link.timeout, "MPI_Win_allocate"),
        ):
            size = sizes[self._link.rank] + mmap.PAGESIZE
            window = MPI.Win.Allocate_shared(size, 1, info, self._node.comm)
        info.Free()
        if not self._all(window is not None) or window is None:
            return False
        window.Lock_all(MPI.MODE_NOCHECK)
        self._window = window
        _leftovers.remember(self._name, window)
        for index, (rank, size) in enumerate(sizes.items()):
            memory = np.asarray(window.Shared_query(index)[0], UINT8)
            start = -memory.ctypes.data % mmap.PAGESIZE
            self._parts[rank] = memory[start : start + size]
        if self._all(_populate(self._parts[self._link.rank])):
            return True
        self.close()
        return False

    def _all(self, mine: bool) -> bool:
        return all(self._link.share(mine, self._node.ranks).values())


def _round_up(size: int) -> int:
    return max(1, -(-size // _SMALLEST)) * _SMALLEST
