"""Share the time among the steps, and run them."""

import time
from collections.abc import Sequence

from gpu.processes import GRACE, run_all
from gpu.results import Results
from gpu.steps import Step
from gpu.verdicts import Finding, Verdict


def allowance(left: float, total: float, steps_left: int) -> float:
    """The seconds that the next step may take.

    A third of what is left favours the early steps, and a hang still leaves time for the others.
    The floor lets some of the late steps end, where ever smaller shares would let none.
    """
    return min(left, max(left / min(3, steps_left), total / 10))


def run_steps(
    steps: Sequence[Step], results: Results, deadline: float, total: float, cores: int
) -> None:
    for index, step in enumerate(steps):
        start = time.monotonic()
        left = deadline - GRACE - start
        if step.obstacle:
            results.add(step.name, Finding(Verdict.NOT_RUN, step.obstacle), 0, [])
        elif left <= 0:
            results.add(step.name, Finding(Verdict.OUT_OF_TIME, "no time was left to start"), 0, [])
        else:
            limit = allowance(left, total, sum(not it.obstacle for it in steps[index:]))
            print(f"\n==> {step.name}: {step.about} (up to {limit:.0f} s)", flush=True)
            ended = run_all(step.commands, start + limit, cores if step.side_by_side else 1)
            try:
                found = step.judge(ended)
            except (LookupError, TypeError, ArithmeticError) as error:
                found = Finding(Verdict.FAILED, f"its JSON is not as expected: {error!r}")
            results.add(step.name, found, time.monotonic() - start, ended)
