"""How much of the host's memory a job may use."""

import contextlib
import mmap
import os
from pathlib import Path

_ROOT = Path("/")


def memory_limit() -> int:
    """The node's bytes, or fewer if a scheduler or a container has set a limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    with contextlib.suppress(OSError):
        for line in (_ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                file = "memory.limit_in_bytes" if controllers else "memory.max"  # Version 1, or 2.
                mount, own = _ROOT / "sys/fs/cgroup" / controllers, Path(name.lstrip("/"))
                for folder in (own, *own.parents):  # The limit may be on any ancestor.
                    with contextlib.suppress(OSError, ValueError):
                        limits.append(int((mount / folder / file).read_text()))
    return min(limits)
