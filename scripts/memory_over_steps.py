"""Show whether memory stays flat over many round trips of changing size.

    mpiexec -n 2 python scripts/memory_over_steps.py --preset granite --steps 1000

At each step, every rank draws its own number of tokens, from 0 to --tokens.
"""

import argparse
import sys

import numpy as np

import moempi
from moempi.cli._job import CommandError, together
from moempi.cli._options import positive
from moempi.cli._text import Columns, Row, decimal
from moempi.cli.bench._inputs import Inputs
from moempi.cli.bench._layer import round_trip
from moempi.cli.bench._report import mebibytes, report
from moempi.cli.bench._rig import Rig, run_script
from moempi.cli.bench._workload import add_common_arguments, workloads

PERIODS = 10
COLUMNS: Columns = {
    "up to step": ("step", str),
    "least MiB": ("least_bytes", mebibytes),
    "most MiB": ("most_bytes", mebibytes),
    "x first most": ("growth", decimal),
}


def watch(problem: Inputs, group: moempi.Group, steps: int) -> list[Row]:
    """The fullest rank's memory after each step, summed up for each tenth of the steps."""
    rig, workload = problem.rig, problem.workload
    ep = moempi.ExpertParallel(workload.experts, group)
    sizes = np.random.default_rng([4, rig.rank]).integers(workload.tokens + 1, size=steps)
    held = np.zeros(steps, np.int64)
    with rig.progress(steps) as bar:
        for step, size in enumerate(sizes):
            batch = ep.dispatch(problem.x[:size], problem.ids[:size], problem.weights[:size])
            ep.combine(batch.x, batch.handle)
            del batch
            held[step] = rig.clock.held_bytes() or 0
            bar.update()
    periods = np.array_split(rig.gather(held).max(axis=0), min(PERIODS, steps))
    return [
        {
            **workload._asdict(),
            "step": int(step),
            "least_bytes": int(period.min()),
            "most_bytes": int(period.max()),
            "growth": float(period.max() / periods[0].max()),
        }
        for step, period in zip(np.cumsum([len(it) for it in periods]), periods, strict=True)
    ]


def measure(rig: Rig, args: argparse.Namespace) -> None:
    with together(rig.group):
        if rig.clock.held_bytes() is None:
            raise CommandError("the host's memory can be read only on Linux")
        sweep, rows = workloads(args), []
    for workload in sweep:
        rig.check_memory(workload, copies=4)
        problem = Inputs(rig, workload)
        # This also loads the kernels, which would otherwise look like growth.
        with moempi.Group(transport=rig.transport) as group:
            case = round_trip(problem, group)
            rig.verify("round_trip", case.check, case.run())
        moempi.release_memory()
        with moempi.Group(transport=rig.transport) as group:
            rows += watch(problem, group, args.steps)
    run = rig.describe(sweep)
    if rig.rank == 0:
        print(report(run, rows, COLUMNS, (), args.json))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_common_arguments(parser)
    parser.add_argument("--steps", type=positive, default=1000, metavar="N", help="default: 1000")
    sys.exit(run_script(parser, measure))
