"""Split a kernel's work over this rank's share of the cores.

The threads are not Numba's: when idle they sleep instead of spinning against other ranks, and
several callers may use them at once. Nor are they ``concurrent.futures``', whose locks are taken in
Python code, where Ctrl-C can leave them held.
"""

import _thread
import contextlib
import ctypes
import functools
import itertools
import os
import re
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from typing import Any

BYTES_PER_THREAD = 1 << 20
"""The least memory traffic that is worth waking a thread for."""
SPLIT_BYTES = 2 * BYTES_PER_THREAD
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


_current_core = getattr(ctypes.PyDLL(None), "sched_getcpu", lambda: -1)


class _Helpers:
    """Threads that each run the next function in a queue, for as long as the process lives."""

    def __init__(self) -> None:
        self.tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._count = 0

    def start(self, count: int) -> None:
        with contextlib.suppress(RuntimeError):  # An interpreter that is exiting starts none.
            while self._count < count:
                _thread.start_new_thread(self._serve, ())
                self._count += 1

    def _serve(self) -> None:
        while True:
            self.tasks.get()()


_helpers = functools.cache(_Helpers)
os.register_at_fork(after_in_child=_helpers.cache_clear)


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

    job: list[Any] = [kernel, args]
    errors: list[BaseException] = []
    elsewhere = allowed_cores() - {_current_core()}

    def work(take: Callable[[], tuple[int, int]]) -> None:
        while True:
            try:
                start, stop = take()
            except IndexError:
                return
            job[0](start, stop, *job[1])

    def help_out(busy: threading.Lock) -> None:
        # Linux tends to wake a thread on its waker's core, and to leave it there for milliseconds.
        with contextlib.suppress(AttributeError, OSError):
            os.sched_setaffinity(0, elsewhere)
        with busy:
            try:
                work(spans.pop)
            except BaseException as error:
                errors.append(error)

    helpers, locks = _helpers(), [threading.Lock() for _ in range(min(share, pieces) - 1)]
    try:
        helpers.start(len(locks))
        for busy in locks:
            helpers.tasks.put(functools.partial(help_out, busy))
        work(spans.popleft)
    finally:
        spans.clear()
        for busy in locks:
            with busy:  # A helper that comes later finds nothing to do.
                pass
        job.clear()  # Nor does it keep the arrays from being recycled.
    if errors:
        raise errors[0]
