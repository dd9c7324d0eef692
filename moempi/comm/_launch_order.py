"""One order, on all ranks, for the NCCL work of a GPU.

An NCCL kernel holds the GPU until its peers' kernels run. So two communicators, such as a group's
and DDP's, can deadlock unless all ranks run their kernels in one order. Here that is the program's:

- The host launches in that order. A started call is launched by another thread, so it follows the
  started calls of the other groups. The caller waits for it if the caller's own next step may be
  a launch that we cannot see: one of ``torch.distributed``'s, or the replay of a graph.
- The GPU keeps the host's order, whatever the streams. NCCL sees to that from 2.26 on, if
  ``NCCL_LAUNCH_ORDER_IMPLICIT`` is 1. It reads that once, by the process's first launch, and
  orders only the communicators of one copy of the library.
"""

import ctypes
import functools
import os
import sys
import weakref

from moempi.comm._work import Job
from moempi.comm.control._lifecycle import Lifecycle
from moempi.devices._device import Device

_VARIABLE = "NCCL_LAUNCH_ORDER_IMPLICIT"
_ORDERS_SINCE = 2_26_00

_latest: weakref.WeakValueDictionary[str, Job] = weakref.WeakValueDictionary()
"""For each GPU, the last started call of any group that may use NCCL."""
in_graphs: weakref.WeakSet[object] = weakref.WeakSet()
"""The open transports that a graph has captured, and so may launch at any replay."""


def torch_may_use_nccl() -> bool:
    """Even if its default group is gloo's, another may be NCCL's."""
    dist = sys.modules.get("torch.distributed")
    return bool(dist and dist.is_available() and dist.is_initialized() and dist.is_nccl_available())


_set_too_late = _VARIABLE not in os.environ and torch_may_use_nccl()
if not _set_too_late:
    os.environ.setdefault(_VARIABLE, "1")


def check(nccl_version: int) -> None:
    """Raise if the GPU may run torch's NCCL work and ours in any order, unless that is chosen."""
    if not torch_may_use_nccl():
        return
    if _set_too_late:
        problem = "it was up before moempi could ask NCCL for one; import moempi first"
    elif os.environ.get(_VARIABLE) == "0":
        return
    elif nccl_version < _ORDERS_SINCE:
        problem = "this NCCL cannot keep one; install 2.26 or later, which comes with PyTorch 2.7"
    elif _nccl_in("libtorch_cuda.so") != _nccl_in("libnccl.so.2"):
        problem = "this PyTorch has an NCCL built in; install one that loads libnccl.so.2"
    else:
        return
    raise RuntimeError(
        "NCCL can deadlock unless moempi's transfers and torch.distributed's have one order, "
        f"and {problem}, or use the transport 'mpi'"
    )


@functools.cache
def _nccl_in(library: str) -> int | None:
    """Which copy of NCCL a loaded library uses: an address in it, or None if that is hidden."""
    try:
        function = ctypes.CDLL(library, os.RTLD_NOLOAD).ncclGetVersion
    except (OSError, AttributeError):
        return None
    return ctypes.cast(function, ctypes.c_void_p).value


def caller_may_launch() -> bool:
    """Whether the caller's next step may race with the launch of a call that it has started."""
    return bool(in_graphs) or torch_may_use_nccl()


def queue(job: Job, device: Device) -> None:
    """Put a started call last, before its thread has it."""
    job.behind, _latest[device.place] = _latest.get(device.place), job


def take_turn(life: Lifecycle, device: Device) -> None:
    """Put a group's blocking call behind the other groups' started calls."""
    if (job := _latest.get(device.place)) is not None:
        job.go_before(life, device.streams)
