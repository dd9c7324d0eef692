"""Time this code against the last release's, in turn and in one process.

    python scripts/compare_release.py --preset deepseek
    mpiexec -n 2 python scripts/compare_release.py --preset deepseek --rows round_trip

The ``host`` rows run on a CUDA runtime that does nothing, so they are no GPU figure.
"""

import argparse
import importlib
import sys
from types import ModuleType
from typing import Any

from released import NAME, import_released

import moempi
from moempi.cli._job import CommandError, together
from moempi.cli._text import Columns, Row, decimal, duration
from moempi.cli.bench import _layer
from moempi.cli.bench._clock import HostClock, Task
from moempi.cli.bench._host import CALLS, answer_for, checked
from moempi.cli.bench._idle import ADDRESS, IdleArray, IdleRuntime, serve_idle_arrays
from moempi.cli.bench._inputs import Inputs
from moempi.cli.bench._report import TIME_COLUMNS, report
from moempi.cli.bench._rig import Rig, run_script
from moempi.cli.bench._workload import add_common_arguments, add_timing_arguments, workloads
from moempi.devices._dtypes import HostArray

COLUMNS: Columns = {
    "row": ("name", str),
    **TIME_COLUMNS,
    "released": ("released_seconds", duration),
    "times as fast": ("speedup", decimal),
    "notes": ("host_only", lambda _: "host side only, no GPU figure"),
}


class ReleasedRuntime(IdleRuntime):
    """With the two methods that were different in the release."""

    def describe(self, array: Any) -> Any:
        return ADDRESS, array.shape, array.strides, array.dtype

    def wrap(self, buffer: Any) -> IdleArray:
        return IdleArray(buffer.shape, buffer.dtype)


def serve_released(answer: HostArray) -> None:
    runtime = ReleasedRuntime()
    runtime.answer = answer
    device = importlib.import_module(f"{NAME}.devices.cuda._device").CudaDevice(runtime)
    importlib.import_module(f"{NAME}.devices._lookup").register(IdleArray, lambda *_: device)


def round_trip(package: ModuleType, problem: Inputs) -> Task:
    case = _layer.round_trip(problem, package.Group(transport=problem.rig.transport), package)
    problem.rig.verify("round_trip", case.check, case.run())
    return case.run


def measure(name: str, problem: Inputs, repeats: int) -> Row:
    packages = {"now": moempi, "released": import_released()}
    row: Row = {"name": name, **problem.workload._asdict()}
    if name in CALLS:
        for serve in serve_idle_arrays, serve_released:
            serve(answer_for(name, problem))
        tasks = {
            label: checked(name, problem, CALLS[name](package, problem, IdleArray.like))
            for label, package in packages.items()
        }
        row["host_only"] = True
    else:
        tasks = {label: round_trip(package, problem) for label, package in packages.items()}
    now, old = problem.rig.race(
        tasks, repeats, clock=HostClock() if name in CALLS else None
    ).values()
    return (
        row
        | now._asdict()
        | {"released_seconds": old.seconds, "speedup": old.seconds / now.seconds}
    )


def compare(rig: Rig, args: argparse.Namespace) -> None:
    with together(rig.group):
        sweep = workloads(args)
        try:
            import_released()
        except LookupError as error:
            raise CommandError(str(error)) from error
    problems = (Inputs(rig, workload) for workload in sweep)
    rows = [measure(name, it, args.repeats) for it in problems for name in args.rows or CALLS]
    run = rig.describe(sweep) | {"repeats": args.repeats}
    if rig.rank == 0:
        print(report(run, rows, COLUMNS, ("row", "notes"), args.json))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_common_arguments(parser)
    add_timing_arguments(parser, [*CALLS, "round_trip"])
    parser.set_defaults(device="cpu")
    sys.exit(run_script(parser, compare))
