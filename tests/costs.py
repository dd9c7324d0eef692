"""Count what a call makes the host do on the emulated GPU."""

import gc
import sys
from typing import NamedTuple

KINDS = {"launches": "launch", "fills": "fill", "copies": "copy", "waits": "wait", "polls": "wait"}


class Cost(NamedTuple):
    steps: list
    """Each launch, fill, copy and wait, in order. A poll is a wait."""

    @property
    def waits(self):
        return self.steps.count("wait")

    @property
    def queued(self):
        return len(self.steps) - self.waits


def cost_of(runtime, call):
    """The cost of a call that has been made before."""
    steps, seen = [], dict.fromkeys(KINDS, 0)

    def note_new_steps(*_):
        for counter, kind in KINDS.items():
            now = getattr(runtime.counters, counter)
            steps.extend([kind] * (now - seen[counter]))
            seen[counter] = now

    call()
    runtime.drain()
    gc.collect()
    runtime.counters.reset()
    sys.setprofile(note_new_steps)
    try:
        call()
    finally:
        sys.setprofile(None)
    runtime.drain()
    return Cost(steps)
