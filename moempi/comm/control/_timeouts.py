"""Bounded waits. Time spent stopped, as by ``scontrol suspend``, is not counted.

Waits poll and yield, which keeps Ctrl-C working and is far faster than MPI's own spinning when
there are more ranks than cores.
"""

import os
import time
from collections.abc import Callable
from enum import Enum, auto

LONGEST_STEP = 0.25
"""Seconds between two looks at the clock. Of a longer gap, the process was not running."""
_NAP_AFTER = 0.05
_BACKGROUND_NAP = 1e-4
_BUSY_POLL = 2e-4
"""A poll that takes longer has moved data, and there is probably more to move."""


class Pace(Enum):
    """What a wait does between polls."""

    BUSY = auto()
    """Yields: a transfer moves only while it is polled."""
    IDLE = auto()
    """Yields at first, and then sleeps for longer and longer."""
    BACKGROUND = auto()
    """Sleeps, unless data is moving: the caller's thread needs the core."""


def poll(
    done: Callable[[], object], timeout: float, pace: Pace, excused: Callable[[], object] = bool
) -> bool:
    """Whether ``done()`` came true within ``timeout`` seconds, not counting ``excused()`` ones."""
    waited, before = 0.0, time.monotonic()
    while True:
        start = time.monotonic()
        if done():
            return True
        now = time.monotonic()
        step, before = min(now - before, LONGEST_STEP), now
        waited += step
        if excused():
            timeout += step
        if waited > timeout:
            return False
        if pace is Pace.BACKGROUND and now - start < _BUSY_POLL:
            time.sleep(min(_BACKGROUND_NAP + waited / 20, 0.001))
        elif pace is Pace.IDLE and waited > _NAP_AFTER:
            time.sleep(min(waited / 200, 0.002))
        else:
            os.sched_yield()
