"""Count what a call makes the host do on the emulated GPU."""

import gc
import sys
from pathlib import Path
from typing import NamedTuple

import moempi

PACKAGE = str(Path(moempi.__file__).parent)
KINDS = {"launches": "launch", "fills": "fill", "copies": "copy", "waits": "wait", "polls": "wait"}


class Cost(NamedTuple):
    steps: list
    """Each launch, fill, copy and wait, in order. A poll is a wait."""
    calls: int
    """Of Python functions inside moempi, comprehensions included."""

    @property
    def waits(self):
        return self.steps.count("wait")

    @property
    def queued(self):
        return len(self.steps) - self.waits


def cost_of(runtime, call):
    """The cost of a call that has been made before."""
    steps, calls, seen = [], [], dict.fromkeys(KINDS, 0)

    def profile(frame, event, argument):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            calls.append(frame.f_code.co_qualname)
        for counter, kind in KINDS.items():
            now = getattr(runtime.counters, counter)
            steps.extend([kind] * (now - seen[counter]))
            seen[counter] = now

    call()
    runtime.drain()
    gc.collect()
    runtime.counters.reset()
    sys.setprofile(profile)
    try:
        call()
    finally:
        sys.setprofile(None)
    runtime.drain()
    print(steps, calls)
    return Cost(steps, len(calls))
