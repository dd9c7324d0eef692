"""How time and memory are read on each kind of device."""

import contextlib
import ctypes
import gc
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import psutil

import moempi
from moempi.cli._arrays import Arrays

Task: TypeAlias = Callable[[], Any]


class Replay:
    """A task that replays another's CUDA graph, and returns the result that this fills again."""

    def __init__(self, arrays: Arrays, task: Task) -> None:
        self._task = task  # It keeps the inputs, of which the graph has only the addresses.
        task()  # Kernels are compiled and loaded outside the capture.
        self._result, self._launch = arrays.capture(task)

    def __call__(self) -> Any:
        self._launch()
        return self._result


class HostClock:
    """The wall clock, and Linux's account of the process's resident pages."""

    cache_bytes = 0
    """Calls on less data than this are never timed back to back."""

    def prepare(self) -> None:
        """Get ready for a sample."""

    def seconds(self, task: Task, calls: int) -> float:
        """The time of one of ``calls`` calls, each of whose results is dropped."""
        start = time.perf_counter()
        for _ in range(calls):
            task()
        return (time.perf_counter() - start) / calls

    def held_bytes(self) -> int | None:
        """The memory that the process holds now, recycled blocks and shared windows included."""
        return psutil.Process().memory_info().rss

    def shared_bytes(self) -> int:
        return process_bytes("RssShmem") or 0

    def peak_bytes(self, task: Task, shared_before: int) -> int | None:
        """The most memory that a call adds when nothing is left for it to recycle.

        Shared windows outlive their call, so all that has come since ``shared_before`` counts.
        """
        gc.collect()
        moempi.release_memory()
        with contextlib.suppress(AttributeError):  # Only glibc has it.
            ctypes.CDLL(None).malloc_trim(0)
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # Restarts the high-water mark.
        before, mark = process_bytes("VmRSS"), process_bytes("VmHWM")
        windows = self.shared_bytes() - shared_before
        result = task()
        peak = process_bytes("VmHWM")
        del result
        if before is None or mark is None or peak is None or mark > before + _DRIFT:
            return None
        return max(0, peak - before) + max(0, windows)


_DRIFT = 1 << 20
"""How far a restarted high-water mark may lie above the resident size."""


def process_bytes(field: str) -> int | None:
    """A size from Linux's status of this process, or None elsewhere."""
    with contextlib.suppress(OSError):
        status = Path("/proc/self/status").read_text(errors="replace")
        if found := re.search(rf"^{field}:\s*(\d+) kB", status, re.MULTILINE):
            return int(found[1]) * 1024
    return None


class GpuClock(HostClock):
    """CUDA events on the current stream, and a memory pool of the call's own."""

    def __init__(self, cupy: Any) -> None:
        self._cuda, self._pool = cupy.cuda, cupy.get_default_memory_pool()
        self.cache_bytes = 4 * cupy.cuda.Device().attributes["L2CacheSize"]
        self._filler = cupy.empty(self.cache_bytes, "uint8")

    def prepare(self) -> None:
        self._filler.fill(0)  # Pushes all else out of L2.
        self._cuda.get_current_stream().synchronize()

    def seconds(self, task: Task, calls: int) -> float:
        start, stop = self._cuda.Event(), self._cuda.Event()
        start.record()
        for _ in range(calls):
            task()
        stop.record()
        stop.synchronize()
        return float(self._cuda.get_elapsed_time(start, stop)) / 1000 / calls

    def held_bytes(self) -> int | None:
        return int(self._pool.total_bytes()) - self.cache_bytes

    def peak_bytes(self, task: Task, shared_before: int) -> int | None:
        pool = self._cuda.MemoryPool()
        with self._cuda.using_allocator(pool.malloc):
            task()
        self._cuda.get_current_stream().synchronize()
        peak = int(pool.total_bytes())
        pool.free_all_blocks()
        return peak
