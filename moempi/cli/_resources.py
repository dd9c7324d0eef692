"""Keep a command within this rank's share of the node's memory and cores."""

import contextlib
import ctypes
import os
import re
from pathlib import Path

from moempi.cli._job import CommandError
from moempi.devices.cpu._threads import ranks_on_node, thread_count

_BLAS_SETTERS = (
    "scipy_openblas_set_num_threads64_",
    "scipy_openblas_set_num_threads",
    "openblas_set_num_threads64_",
    "openblas_set_num_threads",
    "MKL_Set_Num_Threads",
    "flexiblas_set_num_threads",
)


def size_text(nbytes: float) -> str:
    """Such as ``1.5 MiB``."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if nbytes < 1024 or unit == "TiB":
            break
        nbytes /= 1024
    return f"{nbytes:,.{0 if unit == 'B' else 1}f} {unit}"


def node_memory() -> int:
    """The bytes that this node's ranks can still take between them."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):
        found = re.findall(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text())
        limits += [int(kilobytes) * 1024 for kilobytes in found]
        # Schedulers and containers set their limit on some ancestor of the process's cgroup.
        for name in re.findall(r"(?m)^0::/(.*)$", Path("/proc/self/cgroup").read_text()):
            for folder in (Path(name), *Path(name).parents):
                with contextlib.suppress(OSError, ValueError):
                    limits.append(int(Path("/sys/fs/cgroup", folder, "memory.max").read_text()))
    return min(limits)


def check_memory(nbytes: int, what: str, remedy: str, ranks: int | None = None) -> None:
    """Refuse work for which ``ranks``, by default all on the node, would each need ``nbytes``.

    Linux grants far more than it has, and kills the process that then uses it.
    """
    free = node_memory() // (ranks or ranks_on_node())
    if nbytes > free:
        raise CommandError(
            f"{what} needs about {size_text(nbytes)} of memory, but there is {size_text(free)}; "
            f"{remedy}"
        )


def limit_blas_threads() -> None:
    """Give NumPy's BLAS as many threads as the CPU kernels have, where it would take every core.

    It read its environment variables when NumPy was imported, so it has to be told directly.
    """
    from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

    # A symbol is also looked for in the libraries that this one was linked with.
    numpy_library = ctypes.CDLL(_multiarray_umath.__file__)
    for name in _BLAS_SETTERS:
        if hasattr(numpy_library, name):
            getattr(numpy_library, name)(thread_count())
            return
