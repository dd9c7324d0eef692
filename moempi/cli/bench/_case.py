"""One row of the benchmark, and the arithmetic of its columns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import moempi
from moempi.cli._text import Row
from moempi.cli.bench._clock import Replay, Task
from moempi.cli.bench._inputs import Inputs
from moempi.comm._library import load_mpi


@dataclass
class Case:
    """A call that is ready to be checked and timed. Sizes are this rank's."""

    run: Task
    check: Callable[[Any], None]
    """Raises ``WrongResultError`` if ``run``'s result is wrong. It is not collective."""
    traffic: int
    """The bytes of the inputs, read once, and of the results."""
    message: int | None = None
    """A collective's size, as nccl-tests counts it."""
    one_part_stays: bool = True
    """Whether one part in W of that stays on its rank."""
    rivals: Mapping[str, Task] = field(default_factory=dict)
    """What else to time in turn with it, besides a copy."""
    facts: Mapping[str, float] = field(default_factory=dict)
    latency: bool = False
    """Whether it is timed back to back on a GPU too, with its data in the cache."""


Builder: TypeAlias = Callable[[Inputs, moempi.Group], Case]


def measure(name: str, build: Builder, problem: Inputs, repeats: int, *, alone: bool) -> Row:
    """Check a case, then take its time and its peak memory. ``alone``, each rank is a group."""
    rig = problem.rig
    # A group of its own, so that no other row's shared windows serve this one.
    with moempi.Group(load_mpi().COMM_SELF if alone else None, transport=rig.transport) as group:
        shared_before = rig.clock.shared_bytes()
        case = build(problem, group)
        rig.verify(name, case.check, case.run())
        peak = rig.clock.peak_bytes(case.run, shared_before)
        copy = rig.copy_of(case.traffic)
        if isinstance(case.run, Replay):
            copy = Replay(rig.arrays, copy)
        tasks = {name: case.run, "copy": copy, **case.rivals}
        times = rig.race(tasks, repeats, None if case.latency else case.traffic)
    timing = times.pop(name)
    traffic = int(rig.gather(case.traffic).max())
    peaks = rig.gather(-1 if peak is None else peak)
    row = {"name": name, **problem.workload._asdict(), **timing._asdict()}
    row |= {"bytes": traffic, "gb_per_s": traffic / timing.seconds / 1e9}
    for rival, theirs in times.items():
        row[f"{rival}_seconds"] = theirs.seconds
        row[f"over_{rival}"] = timing.seconds / theirs.seconds
    if case.message is not None:
        message = int(rig.gather(case.message).max())
        algbw = message / timing.seconds / 1e9
        leaving = (rig.size - 1) / rig.size if case.one_part_stays else 1
        row |= {"message_bytes": message, "algbw": algbw, "busbw": algbw * leaving}
    return {**row, "peak_bytes": int(peaks.max()) if peaks.min() >= 0 else None, **case.facts}
