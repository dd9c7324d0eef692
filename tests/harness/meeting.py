"""Meetings of all ranks between the steps of a test session, with no unbounded wait."""

import itertools
import os
import time
from typing import Any, NamedTuple

# Multiples of the `mpi_patience` setting. After a failure there is little to wait for, but a rank
# that has passed may just be far ahead of the others.
PATIENCE = {"failed": 1, "skipped": 6, "passed": 60}


class Note(NamedTuple):
    """What one rank brings to a meeting."""

    step: str
    outcome: str
    text: str = ""
    payload: Any = None


def name_ranks(ranks):
    ranks = sorted(ranks)
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def polls():
    """Loop for ever, leaving the core to other ranks between the turns."""
    for turn in itertools.count():
        yield
        if turn < 100:
            os.sched_yield()
        else:
            time.sleep(0.002)


class Meetings:
    """Exchanges notes on a communicator of its own, and ends the job if a rank stays away.

    The notes go pair by pair, so the ranks that came know who is missing, and why.
    """

    def __init__(self, world, patience):
        self.comm, duplicated = world.Idup()
        for _ in polls():
            if duplicated.Test():
                break
        self.world = world
        self.patience = patience
        self.failed_steps = []
        self.stderr = os.dup(2)  # pytest captures descriptor 2 while a test runs

    def meet(self, note):
        """Every rank's note, in rank order."""
        peers = [peer for peer in range(self.comm.size) if peer != self.comm.rank]
        sends = [self.comm.isend(note, peer) for peer in peers]
        receives = {}
        notes = {self.comm.rank: note}
        start = time.monotonic()
        for _ in polls():
            sends = [send for send in sends if not send.Test()]
            for peer in set(peers) - notes.keys():
                if peer in receives:
                    done, received = receives[peer].test()
                    if done:
                        notes[peer] = received
                elif message := self.comm.improbe(peer):
                    receives[peer] = message.irecv()
            if len(notes) == self.comm.size and not sends:
                break
            limit = self.patience * min(PATIENCE[each.outcome] for each in notes.values())
            if time.monotonic() - start > limit:
                absent = set(range(self.comm.size)) - notes.keys()
                self._abort(notes, f"{name_ranks(absent)} did not finish within {limit:g} s")
        if any(each.step != note.step for each in notes.values()):
            self._abort(notes, "the ranks are at different steps")
        if any(each.outcome == "failed" for each in notes.values()):
            self.failed_steps.append(note.step)
        return [notes[rank] for rank in range(self.comm.size)]

    def _abort(self, notes, reason):
        # Rank 0 may be the one that is stuck, so the lowest rank present writes the report.
        if self.comm.rank != min(notes):
            time.sleep(self.patience + 5)
        ranks_by_story = {}
        for rank, note in sorted(notes.items()):
            ranks_by_story.setdefault((note.step, note.outcome, note.text), []).append(rank)
        lines = ["", " ENDING THE JOB ".center(80, "=")]
        for (step, outcome, text), ranks in ranks_by_story.items():
            lines += [f"{name_ranks(ranks)} {outcome}: {step}", text]
        lines += [f"FAILED earlier: {step}" for step in dict.fromkeys(self.failed_steps)]
        lines += [f"FAILED: {reason}"]
        with open(self.stderr, "w", errors="replace", closefd=False) as stderr:
            print(*lines, sep="\n", file=stderr)
        time.sleep(0.5)  # launchers drop output that they have not forwarded yet
        self.world.Abort(1)
        os._exit(1)  # MPICH may return before the launcher has acted
