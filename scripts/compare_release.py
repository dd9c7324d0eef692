"""Time the host's side of each GPU operator against the last release's, in one process.

    python scripts/compare_release.py --preset deepseek

Both run on a CUDA runtime that does nothing, so this needs no GPU and gives no GPU figure.
"""

import argparse
import importlib
import sys
from typing import Any

from released import NAME, import_released

import moempi
from moempi.cli._job import CommandError, together
from moempi.cli.bench._clock import HostClock
from moempi.cli.bench._host import CALLS, answer_for, checked
from moempi.cli.bench._idle import ADDRESS, IdleArray, IdleRuntime, serve_idle_arrays
from moempi.cli.bench._problem import Problem
from moempi.cli.bench._report import TIME_COLUMNS, Columns, Row, decimal, duration, report
from moempi.cli.bench._rig import Rig, run_script
from moempi.cli.bench._workload import add_common_arguments, add_timing_arguments, workloads
from moempi.devices._dtypes import HostArray

COLUMNS: Columns = {
    "host side only, no GPU figure": ("name", str),
    **TIME_COLUMNS,
    "released": ("released_seconds", duration),
    "times as fast": ("speedup", decimal),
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


def measure(name: str, problem: Problem, repeats: int) -> Row:
    packages = {"now": moempi, "released": import_released()}
    for serve in serve_idle_arrays, serve_released:
        serve(answer_for(name, problem))
    tasks = {
        label: checked(name, problem, CALLS[name](package, problem, IdleArray.like))
        for label, package in packages.items()
    }
    now, released = problem.rig.race(tasks, repeats, clock=HostClock()).values()
    row = {"name": name, **problem.workload._asdict(), **now._asdict(), "host_only": True}
    return row | {"released_seconds": released.seconds, "speedup": released.seconds / now.seconds}


def compare(rig: Rig, args: argparse.Namespace) -> None:
    with together(rig.group):
        sweep = workloads(args)
        try:
            import_released()
        except LookupError as error:
            raise CommandError(str(error)) from error
    problems = (Problem(rig, workload) for workload in sweep)
    rows = [measure(name, it, args.repeats) for it in problems for name in args.rows or CALLS]
    run = rig.describe(sweep) | {"repeats": args.repeats}
    if rig.rank == 0:
        print(report(run, rows, COLUMNS, list(COLUMNS)[:1], args.json))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_common_arguments(parser)
    add_timing_arguments(parser, CALLS)
    parser.set_defaults(device="cpu")
    sys.exit(run_script(parser, compare))
