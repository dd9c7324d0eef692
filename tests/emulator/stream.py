"""Streams that do nothing until they must, so that a missing wait always shows."""

import collections
import threading
import time

from tests.emulator.core import DeviceFault

DEPTH = 1024
"""As on a GPU, a queue is finite: beyond this the oldest work runs."""
PATIENCE = 120.0
"""Seconds after which a wait for work that cannot finish fails instead of hanging the tests."""


class Stream:
    """A queue of steps. A step is a callable, which returns False if it must be called again."""

    def __init__(self, handle):
        self.handle = handle
        self._steps = collections.deque()
        self._lock = threading.RLock()
        self._fault = None

    def __len__(self):
        return len(self._steps)

    def submit(self, step):
        """Queue work. After a fault it is dropped, as on a GPU, until the fault is reported."""
        self._steps.append((step, False))
        if len(self._steps) > DEPTH:
            self.advance(lambda: len(self._steps) <= DEPTH // 2)

    def mark(self, step):
        """Queue bookkeeping, which runs even after a fault. A finaliser may call this."""
        self._steps.append((step, True))

    def advance(self, until=lambda: False):
        """Run steps until the condition holds, none is left or one has to wait. Never blocks."""
        with self._lock:
            while self._steps and not until():
                step, always = self._steps[0]
                try:
                    if (always or self._fault is None) and step() is False:
                        return
                except DeviceFault as fault:
                    self._fault = fault
                self._steps.popleft()

    def tidy(self):
        """Run the bookkeeping that no work stands before."""
        self.advance(lambda: not self._steps[0][1])

    def report(self):
        """Raise a fault once. Unlike a GPU's it is not sticky, since tests share the streams."""
        if self._fault is not None:
            with self._lock:
                self.advance()
                fault, self._fault = self._fault, None
            if fault is not None:
                raise fault

    def drain(self):
        """Wait for the work queued so far."""
        end = Event(self)
        self.advance(end.reached)
        deadline = time.monotonic() + PATIENCE
        while not end.reached():
            if time.monotonic() > deadline:
                raise DeviceFault(f"deadlock: the stream has been stuck for {PATIENCE:g} s")
            time.sleep(1e-4)
            self.advance(end.reached)
        self.report()


class Event:
    """A point in a stream. The first poll runs nothing; later ones run up to it and no further."""

    def __init__(self, stream):
        self._stream = stream
        self._polled = self._reached = False
        stream.mark(self._reach)

    def _reach(self):
        self._reached = True

    def reached(self):
        return self._reached

    @property
    def done(self):
        if self._polled:
            self._stream.advance(self.reached)
        self._polled = True
        self._stream.report()
        return self._reached
