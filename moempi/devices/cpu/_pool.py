"""Recycle large host buffers: faulting fresh pages in costs as much as filling them."""

import contextlib
import math
import mmap
import os
import threading
import weakref
from collections import deque

import numpy as np

from moempi.devices._buffer import Shape
from moempi.devices._dtypes import DType, HostArray
from moempi.devices.cpu._threads import ranks_on_node

SMALLEST = 1 << 17
"""Smaller buffers come from ``malloc``, which recycles them itself."""
_SLACK = 4
"""A block serves requests down to this fraction of its size."""
_MOST_BLOCKS = 64


class Pool:
    """Blocks whose last view is gone, up to ``limit`` bytes of them."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._idle: list[mmap.mmap] = []
        self._leased: dict[int, tuple[object, mmap.mmap]] = {}
        self._returned: deque[mmap.mmap] = deque()
        self._lock = threading.Lock()

    def empty(self, shape: Shape, dtype: DType) -> HostArray:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < SMALLEST:
            return np.empty(shape, dtype)
        block = self._reuse(nbytes) or self._map(nbytes)
        # NumPy makes every later view keep this array alive, since its base is no array.
        lease: HostArray = np.ndarray(shape, dtype, block)
        watch = weakref.ref(lease, self._take_back)
        self._leased[id(watch)] = watch, block
        return lease

    def idle_bytes(self) -> int:
        with self._lock:
            self._shelve()
            return sum(map(len, self._idle))

    def release(self) -> None:
        with self._lock:
            self._returned.clear()
            self._idle.clear()

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def _reuse(self, nbytes: int) -> mmap.mmap | None:
        with self._lock:
            self._shelve()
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
        for _ in range(2):
            try:
                block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            except (OSError, OverflowError):
                self.release()
            else:
                with contextlib.suppress(AttributeError, OSError):
                    block.madvise(mmap.MADV_HUGEPAGE)
                return block
        raise MemoryError(f"cannot allocate {nbytes:,} bytes of host memory")

    def _take_back(self, watch: object) -> None:
        # The garbage collector may call this while this very thread holds the lock.
        self._returned.append(self._leased.pop(id(watch))[1])
        if self._lock.acquire(blocking=False):
            try:
                self._shelve()
            finally:
                self._lock.release()

    def _shelve(self) -> None:
        while self._returned:
            block = self._returned.popleft()
            if len(block) <= self.limit:
                self._idle.append(block)
            while len(self._idle) > _MOST_BLOCKS or sum(map(len, self._idle)) > self.limit:
                del self._idle[0]


def _default_limit() -> int:
    """This rank's share of a quarter of the node's memory, and at most 4 GiB."""
    memory = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    return min(4 << 30, memory // 4 // ranks_on_node())


POOL = Pool(_default_limit())
os.register_at_fork(after_in_child=POOL.after_fork)
