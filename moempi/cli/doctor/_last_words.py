"""Explain a step in which a library may kill or stall the process, leaving Python no say."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator

from moempi.cli._job import speaks

# Its input closes when the doctor dies.
_WITNESS = """
import select, sys
print(flush=True)
step, remedy, seconds = sys.argv[1:]
if not select.select([0], [], [], float(seconds))[0]:
    print(f"moempi: still {step} after {seconds} s; {remedy}", file=sys.stderr, flush=True)
if not sys.stdin.read(1):
    print(f"moempi: error: the process ended while {step}; {remedy}", file=sys.stderr)
"""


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
        if witness.stdout is not None:
            witness.stdout.readline()
        yield
    finally:
        witness.communicate(b"\n")
