"""Explain a step in which a library may kill or stall the process, leaving Python no say."""

import contextlib
import faulthandler
import signal
import subprocess
import sys
from collections.abc import Iterator

from moempi.cli._job import speaks

# Its input closes when the doctor dies. Before that comes a zero if the step ended, or else a
# traceback if a signal asked the doctor to stop.
_WITNESS = """
import select, sys
print(flush=True)
step, remedy, seconds = sys.argv[1:]
if not select.select([0], [], [], float(seconds))[0]:
    print(f"moempi: still {step} after {seconds} s; {remedy}", file=sys.stderr, flush=True)
said = sys.stdin.buffer.read()
if said and said[-1]:
    print(f"moempi: error: a signal stopped the doctor while it was {step}", file=sys.stderr)
elif not said:
    print(f"moempi: error: the process ended while {step}; {remedy}", file=sys.stderr)
"""
_STOPS = (signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def last_words(step: str, remedy: str, seconds: float) -> Iterator[None]:
    """If the block overruns or the process dies in it, a process on the side says so."""
    if not speaks():
        yield
        return
    command = [sys.executable, "-I", "-S", "-c", _WITNESS, step, remedy, f"{seconds:g}"]
    # In a session of its own, since a launcher kills a failed rank's whole process group.
    pipe = subprocess.PIPE
    witness = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
    try:
        if witness.stdout is not None and witness.stdin is not None:
            witness.stdout.readline()
            for number in _STOPS:  # Python's own handlers would wait for a stalled library.
                faulthandler.register(number, witness.stdin, chain=True)
        yield
    finally:
        for number in _STOPS:
            faulthandler.unregister(number)
        witness.communicate(b"\0")
