"""Run commands against a deadline, and leave none of their processes behind."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

ROOT = Path(__file__).resolve().parents[2]
GRACE = 3.0
"""Seconds between an interrupt and a kill, in which pytest prints its failures so far."""


class Ended(NamedTuple):
    """How a command went."""

    command: str
    status: int | None
    """None if the deadline came first."""
    stdout: str = ""
    stderr: str = ""
    late: str = ""
    """What it printed once interrupted. That is not judged, as the interrupt may be its cause."""

    def json(self) -> Any:
        """The last JSON object that starts a line of the output, or None. NCCL logs there too."""
        for start in reversed([it.start() for it in re.finditer(r"(?m)^\{", self.stdout)]):
            with contextlib.suppress(ValueError):
                return json.JSONDecoder().raw_decode(self.stdout, start)[0]
        return None

    def last_words(self) -> str:
        return (self.stderr.strip() or self.stdout.strip()).rpartition("\n")[2][:300]


def run_all(commands: Sequence[Sequence[str]], deadline: float, width: int = 1) -> list[Ended]:
    """Run commands in order, ``width`` at a time, until ``time.monotonic()`` is ``deadline``."""
    ended = [Ended(shlex.join(words), None) for words in commands]
    waiting, running = list(enumerate(commands)), dict[int, _Job]()
    with contextlib.ExitStack() as files:
        try:
            while (waiting or running) and time.monotonic() < deadline:
                while waiting and len(running) < width:
                    index, words = waiting.pop(0)
                    try:
                        running[index] = _Job(words, _scratch(files), _scratch(files))
                    except OSError as error:
                        ended[index] = ended[index]._replace(status=127, stderr=str(error))
                time.sleep(0.02)
                for index, job in list(running.items()):
                    if (status := job.process.poll()) is not None:
                        _end([running.pop(index)])
                        ended[index] = Ended(ended[index].command, status, *job.new_output())
            for index, job in running.items():
                ended[index] = Ended(ended[index].command, None, *job.new_output())
        finally:
            _end(list(running.values()))
        for index, job in running.items():
            ended[index] = ended[index]._replace(late="".join(job.new_output()))
    return ended


def _scratch(files: contextlib.ExitStack) -> BinaryIO:
    # A file rather than a pipe, which a process that outlives the command would hold open.
    return files.enter_context(tempfile.TemporaryFile())


class _Job:
    """A command in a process group of its own."""

    def __init__(self, words: Sequence[str], out: BinaryIO, err: BinaryIO) -> None:
        self._read = {out.fileno(): 0, err.fileno(): 0}
        self.process = subprocess.Popen(
            words,
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            process_group=0,
            # A shell makes its background jobs ignore interrupts, and children inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def new_output(self) -> list[str]:
        """Stdout and stderr since the last call. Seeking would move the command's offset too."""
        texts = []
        for file, start in self._read.items():
            data = os.pread(file, max(0, os.fstat(file).st_size - start), start)
            self._read[file] += len(data)
            texts.append(data.decode(errors="replace"))
        return texts


def _end(jobs: Sequence[_Job]) -> None:
    """Interrupt the jobs, and then kill what is left of them."""
    # Launchers put their ranks in other process groups, so those are found by descent.
    family = _descendants({job.process.pid for job in jobs if job.process.poll() is None})
    try:
        for job in jobs:
            job.signal(signal.SIGINT)
        patience = time.monotonic() + GRACE
        while any(job.process.poll() is None for job in jobs) and time.monotonic() < patience:
            time.sleep(0.02)
    finally:
        family |= _descendants({pid for pid, born in family.items() if _stat(pid).born == born})
        for job in jobs:
            job.signal(signal.SIGKILL)
        for pid, born in family.items():
            if _stat(pid).born == born:  # Otherwise the id has gone to another process.
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
    for job in jobs:
        # A process that is stuck in the GPU's driver may outlast even that.
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.process.wait(1)


class _Stat(NamedTuple):
    parent: int = 0
    born: int = -1


def _stat(pid: int) -> _Stat:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return _Stat(int(fields[1]), int(fields[19]))
    except (OSError, IndexError):
        return _Stat()


def _descendants(roots: set[int]) -> dict[int, int]:
    """These processes and all below them, each with its start time."""
    found: dict[int, int] = {}
    if roots:
        stats = {int(it.name): _stat(int(it.name)) for it in Path("/proc").glob("[0-9]*")}
        while roots:
            found |= {pid: stats[pid].born for pid in roots if stats.get(pid, _Stat()).born >= 0}
            roots = {pid for pid, it in stats.items() if it.parent in roots and pid not in found}
    return found
