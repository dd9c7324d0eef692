"""The ranks, device and clock of one run, and how they time things together."""

import argparse
import contextlib
import gc
import platform
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import moempi
from moempi.cli._arrays import choose_arrays, transport_used
from moempi.cli._job import CommandError, open_group, report, together
from moempi.cli._resources import check_memory
from moempi.cli.bench._clock import GpuClock, HostClock, Task
from moempi.cli.bench._workload import Workload
from moempi.comm._group import state_of
from moempi.comm._library import library_name
from moempi.devices._dtypes import HostArray
from moempi.devices.cpu._threads import thread_count

SAMPLE_SECONDS = 0.02
"""Shorter calls are repeated until a sample takes about this long."""


class WrongResultError(Exception):
    """A result differs from its reference, so its time would mean nothing."""


class Timing(NamedTuple):
    """Seconds a call, over samples that each hold the slowest rank's time."""

    seconds: float
    """The median."""
    fastest: float
    slowest: float
    spread: float
    """The distance between the quartiles, over the median."""
    calls: int
    """Calls a sample."""


def summarise(samples: HostArray, calls: int) -> Timing:
    """Reduce ``[ranks, repeats]`` seconds."""
    low, first, median, third, high = np.quantile(samples.max(axis=0), [0, 0.25, 0.5, 0.75, 1])
    return Timing(float(median), float(low), float(high), float((third - first) / median), calls)


class Rig:
    """Making it and all of its methods are collective."""

    def __init__(self, group: moempi.Group, device: str) -> None:
        self.group, self.rank, self.size = group, group.rank, group.size
        self.arrays = choose_arrays(device, group)
        self.on_host = self.arrays.xp is np
        self.clock = HostClock() if self.on_host else GpuClock(self.arrays.xp)
        moempi.all_gather(self.arrays.put(np.zeros(1)), group)  # Settles the transport.
        self.transport = state_of(group).transports.requested
        self.one_node = len(state_of(group).topology.nodes) == 1

    def gather(self, value: Any) -> HostArray:
        """Every rank's number or array, along a new first axis."""
        values: HostArray = moempi.all_gather(np.asarray(value)[None], self.group)
        return values

    def describe(self, measured: Iterable[Workload]) -> dict[str, Any]:
        """The run's conditions. Too little shared memory for any workload shows as ``"mpi"``."""
        window = max(it.tokens * it.row_bytes * min(it.topk, self.size) for it in measured)
        return {
            "ranks": self.size,
            "threads": int(self.gather(thread_count()).max()),
            "device": self.arrays.name,
            "hardware": _processor() if self.on_host else self.arrays.description,
            "transport": transport_used(self.group, self.arrays, window),
            "mpi": library_name(),
        }

    def verify(self, name: str, check: Callable[[Any], None], result: Any) -> None:
        """Raise on all ranks if ``check(result)`` does on any."""
        with together(self.group):
            try:
                check(result)
            except WrongResultError as error:
                raise CommandError(f"{name} gave a wrong result: {error}") from error

    def check_memory(self, workload: Workload, copies: int) -> None:
        """Refuse a workload if the host cannot hold so many copies of its tokens and rows."""
        moempi.release_memory()
        rows = workload.tokens * (workload.topk + 1) * workload.row_bytes
        scores = workload.tokens * workload.experts * 32
        with together(self.group):
            needed = rows * (copies if self.on_host else 1) + scores
            check_memory(needed, f"a rank with {workload}", "lower --tokens or --width")

    def copy_of(self, traffic: int) -> Task:
        """A plain copy between touched buffers that reads and writes ``traffic`` bytes in all."""
        xp = self.arrays.xp
        source, out = (xp.full(max(1, traffic // 2), byte, np.uint8) for byte in (1, 2))
        return lambda: xp.copyto(out, source)

    def race(
        self,
        tasks: Mapping[str, Task],
        repeats: int,
        traffic: int | None = None,
        clock: HostClock | None = None,
    ) -> dict[str, Timing]:
        """Time tasks in turn, on all ranks at once, in an order that changes at each repeat.

        Args:
            tasks: The same names in the same order on every rank.
            repeats: Samples of each.
            traffic: The bytes that a call moves, if they are to be kept out of the GPU's cache.
            clock: Another than the device's.
        """
        clock = clock or self.clock
        singly = traffic is not None and traffic < clock.cache_bytes
        calls = {}
        for name, task in tasks.items():
            seconds = self._sample(clock, task, 1)
            wanted = 1 if singly else int(SAMPLE_SECONDS / max(seconds, 1e-6))
            calls[name] = max(1, int(self.gather(wanted).min()))
        samples: dict[str, list[float]] = {name: [] for name in tasks}
        order = np.random.default_rng(0)
        gc.collect()
        for _ in range(repeats):
            for name in order.permutation(list(tasks)).tolist():
                samples[name].append(self._sample(clock, tasks[name], calls[name]))
        return {name: summarise(self.gather(samples[name]), calls[name]) for name in tasks}

    def _sample(self, clock: HostClock, task: Task, calls: int) -> float:
        # A sample must not depend on what ran before it. That goes beyond the caches: in a virtual
        # machine, pages that have long been free can cost 20 times as much to touch, and OpenMP's
        # threads spin for milliseconds after their last job.
        for _ in range(calls):
            task()
        clock.prepare()
        self.gather(0)
        seconds = clock.seconds(task, calls)
        # A peer may need this rank's MPI to finish its task, and the next may block outside MPI.
        self.gather(0)
        return seconds

    def progress(self, total: int) -> Any:
        """A tqdm bar, shown on rank 0 if there is a terminal. This is not collective."""
        from tqdm import tqdm

        return tqdm(total=total, leave=False, disable=self.rank > 0 or not sys.stderr.isatty())


def _processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"(?m)^model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return f"{platform.machine()} CPU"


def run_script(
    parser: argparse.ArgumentParser, tool: Callable[[Rig, argparse.Namespace], None]
) -> int:
    """Run a measuring script on all ranks, with errors shown as ``moempi`` shows them."""
    args = parser.parse_args()
    try:
        with open_group(args.transport) as group:
            tool(Rig(group, args.device), args)
    except Exception as error:
        if not report(error):
            raise
        return 1
    return 0
