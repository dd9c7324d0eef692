"""The life of a group on one rank.

           a call begins
      IDLE ──────────► CALLING
           ◄──────────
            and ends
        │                 │
        └────────┬────────┘
                 ├──► BROKEN      it is out of step with the others: a timeout, Ctrl-C, a peer left
                 ├──► CLOSED      by all ranks together, or because the process is exiting
                 └──► INHERITED   this process is a forked child, which must not touch it

The last three are final. Ctrl-C can strike between any two steps, so a call may never reach
its end; the next call finds that out. Suspension changes nothing: timeouts count running time.
"""

import os
import weakref
from enum import Enum, auto


class Phase(Enum):
    IDLE = auto()
    CALLING = auto()
    BROKEN = auto()
    CLOSED = auto()
    INHERITED = auto()


class Lifecycle:
    def __init__(self) -> None:
        self.phase = Phase.IDLE
        self.usable = True
        self.operation = "Group"
        """The call that is running, or that ran last."""
        self._reason = ""
        _lifecycles.add(self)

    def check(self, operation: str) -> None:
        if not self.usable:
            raise RuntimeError(f"{operation}: this group cannot be used, since {self._reason}")

    def stop(self, phase: Phase, reason: str) -> None:
        """Enter a final phase, unless it is in one."""
        if self.usable:
            self._reason, self.usable, self.phase = reason, False, phase


_lifecycles: weakref.WeakSet[Lifecycle] = weakref.WeakSet()


def _after_fork() -> None:
    for life in _lifecycles:
        life.stop(Phase.INHERITED, "this process was forked from the one that made it")


os.register_at_fork(after_in_child=_after_fork)
