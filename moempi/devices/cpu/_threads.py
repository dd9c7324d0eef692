"""Split a kernel's work over this rank's share of the cores.

The pool is the standard library's, not Numba's: its idle threads sleep instead of spinning against
other ranks, and it may be used from several threads at once.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import re
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

BYTES_PER_THREAD = 1 << 20
"""The least memory traffic that is worth waking a thread for."""
_PIECES_PER_THREAD = 8

_LOCAL_SIZE_VARIABLES = (
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "PALS_LOCAL_SIZE",
    "LOCAL_WORLD_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
)

_sharers = 1


def allowed_cores() -> set[int]:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def share_cores(ranks: int) -> None:
    """Note that at least this many ranks run on this rank's cores."""
    global _sharers
    _sharers = max(_sharers, ranks)


def ranks_on_node() -> int:
    """How many ranks the launcher says that it put on this node."""
    for name in _LOCAL_SIZE_VARIABLES:
        # SLURM lists all nodes, as in "4(x2),3"; the fullest is the safe guess.
        counts = re.findall(r"(?:^|,)(\d+)", os.environ.get(name, ""))
        if counts:
            return max(1, *map(int, counts))
    return 1


def cache_share() -> int:
    """This rank's part of a last-level cache, in bytes, or 0 if Linux does not say."""
    with contextlib.suppress(OSError, ValueError):
        size = Path("/sys/devices/system/cpu/cpu0/cache/index3/size").read_text()
        return int(size.strip().removesuffix("K")) * 1024 // ranks_on_node()
    return 0


def thread_count() -> int:
    """``OMP_NUM_THREADS`` or else this rank's share, and never more than its allowed cores."""
    allowed = len(allowed_cores())
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return min(int(asked), allowed)
    return max(1, min(allowed // _sharers, _node_share()))


@functools.cache
def _node_share() -> int:
    """This rank's part of the cores that the node's ranks have between them."""
    granted = os.environ.get("SLURM_CPUS_ON_NODE", "")
    cores = int(granted) if granted.isdecimal() else os.cpu_count() or 1
    return min(cores, _container_quota() or cores) // ranks_on_node()


def _container_quota() -> int | None:
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, int(quota) // int(period))
    return None


@functools.lru_cache(maxsize=1)
def _pool(workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, thread_name_prefix="moempi")


os.register_at_fork(after_in_child=_pool.cache_clear)


_current_core = getattr(ctypes.PyDLL(None), "sched_getcpu", lambda: -1)


def _help(cores: set[int], work: Callable[..., None], *args: Any) -> None:
    # Linux tends to wake a thread on its waker's core, and to leave it there for milliseconds.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setaffinity(0, cores)
    work(*args)


def split(kernel: Callable[..., Any], count: int, nbytes: int, *args: Any) -> None:
    """Run ``kernel(start, stop, *args)`` over ``range(count)``, which moves about ``nbytes``."""
    share = thread_count() if nbytes >= 2 * BYTES_PER_THREAD and count > 1 else 1
    if share == 1:
        kernel(0, count, *args)
        return
    # Threads take pieces as they come free, so one that wakes late holds nobody up.
    worth = nbytes // BYTES_PER_THREAD
    each = min(max(worth // (4 * share), 1), _PIECES_PER_THREAD)  # Taking one needs the GIL.
    pieces = min(count, worth, share * each)
    spans = deque(itertools.pairwise(count * piece // pieces for piece in range(pieces + 1)))

    def work(take: Callable[[], tuple[int, int]]) -> None:
        while True:
            try:
                start, stop = take()
            except IndexError:
                return
            kernel(start, stop, *args)

    futures: list[Future[None]] = []
    elsewhere = allowed_cores() - {_current_core()}
    try:
        with contextlib.suppress(RuntimeError):  # An interpreter that is exiting starts no work.
            for _ in range(min(share, pieces) - 1):
                futures.append(_pool(share - 1).submit(_help, elsewhere, work, spans.pop))
        work(spans.popleft)
    finally:
        spans.clear()
        futures = [future for future in futures if not future.cancel()]
        for future in futures:
            future.exception()
    for future in futures:
        future.result()
