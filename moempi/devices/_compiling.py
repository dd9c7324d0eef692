"""Let one process on a node compile a kernel while the others wait, and say that it takes time."""

import contextlib
import fcntl
import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

LONGEST_COMPILE = 300.0
"""Seconds after which nobody waits for a compilation any more, as its process may be stopped."""

Watcher = Callable[[], contextlib.AbstractContextManager[object]]
watchers: list[Watcher] = []
"""Each is entered for as long as this process compiles, or waits for another that does."""


@contextlib.contextmanager
def compiling(entry: str | None) -> Iterator[None]:
    """Wait for this process's turn at a cache entry, which another may have written by then.

    With no cache there is no ``entry``, and nothing to wait for.
    """
    with contextlib.ExitStack() as stack:
        for watcher in watchers:
            stack.enter_context(watcher())
        if entry is not None:
            with contextlib.suppress(OSError):  # Without a lock, it only costs a compilation.
                _lock(entry, stack)
        yield


def _lock(entry: str, stack: contextlib.ExitStack) -> None:
    """The lock is not beside the entry, since shared file systems' locks cannot be relied on."""
    digest = hashlib.blake2b(entry.encode(errors="replace"), digest_size=8).hexdigest()
    path = Path(tempfile.gettempdir(), f"moempi-{os.getuid()}-{digest}.lock")
    file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    stack.callback(os.close, file)
    deadline = time.monotonic() + LONGEST_COMPILE
    while time.monotonic() < deadline:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.02)
        else:
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # A forked child may hold the file.
            stack.callback(_remove, path)  # Whoever comes later finds the entry.
            return


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
