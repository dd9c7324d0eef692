"""Keep a command within this rank's share of the node's memory and cores."""

import psutil
from threadpoolctl import threadpool_limits

from moempi.cli._job import CommandError
from moempi.cli._text import size_text
from moempi.devices.cpu._memory_limit import memory_limit
from moempi.devices.cpu._threads import ranks_on_node, thread_count


def node_memory() -> int:
    """The bytes that this node's ranks can still take between them."""
    return min(int(psutil.virtual_memory().available), memory_limit())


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
    """Give the BLAS as many threads as the CPU kernels have, where it would take every core."""
    threadpool_limits(thread_count(), "blas")
