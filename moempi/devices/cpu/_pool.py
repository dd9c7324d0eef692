"""Recycle large host buffers: faulting fresh pages in costs as much as filling them.

No Python code runs when a buffer dies, since Ctrl-C would be swallowed there.
"""

import contextlib
import math
import mmap
import os
import threading
import weakref
from collections import deque
from typing import Any

import numpy as np

from moempi.devices._buffer import Shape
from moempi.devices._dtypes import DType, HostArray
from moempi.devices.cpu._memory_limit import memory_limit
from moempi.devices.cpu._threads import ranks_on_node

SMALLEST = 1 << 19
"""Smaller buffers come from ``malloc``, which recycles them itself."""
_SLACK = 4
"""A block serves requests down to this fraction of its size."""
_MOST_BLOCKS = 64


class Pool:
    """Keeps up to ``limit`` bytes of blocks, to use each again once its last view is gone."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._idle: list[mmap.mmap] = []
        self._leased: dict[int, tuple[object, mmap.mmap]] = {}
        """By the ``id`` of the weak reference to its array, that reference and the block."""
        self._returned: deque[Any] = deque()
        self._lock = threading.Lock()

    def empty(self, shape: Shape, dtype: DType) -> HostArray:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < SMALLEST:
            return np.empty(shape, dtype)
        with self._lock:
            self._shelve()
            block = self._reuse(nbytes) or self._map(nbytes)
            # NumPy makes every later view keep this array alive, since its base is no array.
            lease: HostArray = np.ndarray(shape, dtype, block)
            if len(block) <= self.limit:
                watch = weakref.ref(lease, self._returned.append)
                self._leased[id(watch)] = watch, block
        return lease

    def idle_bytes(self) -> int:
        with self._lock:
            self._shelve()
            return sum(map(len, self._idle))

    def release(self) -> None:
        with self._lock:
            self._shelve()
            self._idle.clear()

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def _reuse(self, nbytes: int) -> mmap.mmap | None:
        best, most = None, nbytes * _SLACK
        for block in self._idle:
            if nbytes <= len(block) <= most:
                best, most = block, len(block)
        if best is not None:
            self._idle.remove(best)
            return best
        # The new block replaces one that it outgrew, so changing sizes do not pile blocks up.
        outgrown = [block for block in self._idle if nbytes // 2 <= len(block) < nbytes]
        if outgrown:
            self._idle.remove(max(outgrown, key=len))
        return None

    def _map(self, nbytes: int) -> mmap.mmap:
        step = max(mmap.PAGESIZE, 1 << nbytes.bit_length() - 4)
        size = -(-nbytes // step) * step
        if size <= self.limit:
            self._make_room(size)
        for _ in range(2):
            try:
                block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            except (OSError, OverflowError):
                self._idle.clear()
            else:
                with contextlib.suppress(AttributeError, OSError):
                    block.madvise(mmap.MADV_HUGEPAGE)
                return block
        raise MemoryError(f"cannot allocate {nbytes:,} bytes of host memory")

    def _make_room(self, size: int) -> None:
        """Forget the oldest blocks. One that is in use is then freed with its array."""
        size += sum(map(len, self._idle)) + sum(len(it) for _, it in self._leased.values())
        while size > self.limit and self._idle:
            size -= len(self._idle.pop(0))
        while size > self.limit:
            size -= len(self._leased.pop(next(iter(self._leased)))[1])

    def _shelve(self) -> None:
        while self._returned:
            watch = self._returned.popleft()
            if id(watch) in self._leased:
                self._idle.append(self._leased.pop(id(watch))[1])
        del self._idle[:-_MOST_BLOCKS]


def _default_limit() -> int:
    """This rank's share of a quarter of the job's memory on the node, and at most 4 GiB."""
    return min(4 << 30, memory_limit() // 4 // ranks_on_node())


POOL = Pool(_default_limit())
os.register_at_fork(after_in_child=POOL.after_fork)
