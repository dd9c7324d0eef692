"""Check moempi on a real GPU, most valuable step first. It uses no network.

The exit status is 0 if all that ran passed, 1 if a step failed or none could run, and 3 if none
failed but one ran out of time.
"""

import argparse
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from gpu.machine import Machine, UnusableError, look_around
from gpu.results import FAILED_STATUS, OUT_OF_TIME_STATUS, Results
from gpu.schedule import run_steps
from gpu.steps import all_steps

ANY_MACHINE = Machine("", 0, 0, "", False, 0, 1, "", "", "")
ABOUT = {step.name: step.about for step in all_steps(ANY_MACHINE)}
PROBE_SECONDS = 60


def step_names(text: str) -> list[str]:
    names = list(dict.fromkeys(name.strip() for name in text.split(",")))
    for name in names:
        if name not in ABOUT:
            raise argparse.ArgumentTypeError(f"got {name!r}; pass any of {', '.join(ABOUT)}")
    return names


def seconds(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"got {text!r}; pass a whole number from 1 up")
    return int(text)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="gpu_check.sh",
        description=__doc__,
        epilog="--wheels FOLDER first installs the wheels there into a temporary folder.",
    )
    add = parser.add_argument
    add("--steps", type=step_names, metavar="NAME[,NAME...]", help="only these, in this order")
    add("--list", action="store_true", help="list the steps and stop")
    add("--out", type=Path, metavar="FOLDER", help="where to save each step's JSON and log")
    add("--seconds", type=seconds, default=450, metavar="N", help="for it all (default: 450)")
    add("--spent", type=int, default=0, help=argparse.SUPPRESS)  # By gpu_check.sh, on wheels.
    args = parser.parse_args(argv)
    if args.out and not args.list:
        try:
            args.out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"cannot make the folder {args.out}: {error.strerror}")
    return args


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    if args.list:
        print("\n".join(f"{name:<14} {about}" for name, about in ABOUT.items()))
        return 0
    deadline = time.monotonic() + args.seconds - args.spent
    try:
        machine = look_around(min(deadline, time.monotonic() + PROBE_SECONDS))
    except (UnusableError, TimeoutError) as error:
        print(f"gpu_check.sh: nothing was checked: {error}", file=sys.stderr)
        return OUT_OF_TIME_STATUS if isinstance(error, TimeoutError) else FAILED_STATUS
    steps = {step.name: step for step in all_steps(machine)}
    results = Results(machine, args.out)
    chosen = [steps[name] for name in args.steps or steps]
    try:
        run_steps(chosen, results, deadline, args.seconds, machine.cores)
    finally:
        print(f"\n==> Summary for {machine.card}\n{results.table()}", flush=True)
    return results.status()


if __name__ == "__main__":
    # A step has its own process group, which these do not reach. An exception ends it on the way.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    sys.exit(main())
