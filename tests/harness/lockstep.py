"""Keeps the ranks of a session on the same test, with the same verdict."""

import functools
import traceback

import pytest
from hypothesis import reject
from hypothesis.errors import UnsatisfiedAssumption

from tests.harness.meeting import Note, name_ranks


def ranks_with(outcome, notes):
    return [rank for rank, note in enumerate(notes) if note.outcome == outcome]


class Lockstep:
    """Gives every rank the same reports, so rank 0's stand for all and ``-x`` stops all."""

    def __init__(self, config, meetings):
        self.config = config
        self.meetings = meetings
        self.collection_errors = {}

    def pytest_collectreport(self, report):
        if report.failed:
            self.collection_errors[report.nodeid] = report.longreprtext

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session):
        found = ([item.nodeid for item in session.items], self.collection_errors)
        notes = self.meetings.meet(Note("collection", "passed", payload=found))
        tests, errors = zip(*(note.payload for note in notes), strict=True)
        for rank, theirs in enumerate(errors):
            for nodeid in theirs.keys() - self.collection_errors.keys():
                self._collection_error(nodeid, f"rank {rank}: {theirs[nodeid]}")
        odd = [rank for rank, theirs in enumerate(tests) if theirs != tests[0]]
        if odd and not any(errors):
            difference = sorted(set(tests[0]) ^ set(tests[odd[0]])) or ["(their order)"]
            headline = f"{name_ranks(odd)} collected other tests than rank 0:"
            self._collection_error("", "\n  ".join([headline, *difference[:10]]))
        if odd:
            session.items.clear()

    def _collection_error(self, nodeid, text):
        report = pytest.CollectReport(nodeid, "failed", text, [])
        self.config.hook.pytest_collectreport(report=report)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item):
        report = yield
        hook, config = self.config.hook, self.config
        data = report.failed and hook.pytest_report_to_serializable(config=config, report=report)
        text = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
        notes = self.meetings.meet(
            Note(f"{item.nodeid} ({report.when})", report.outcome, text, data)
        )
        failed, skipped = ranks_with("failed", notes), ranks_with("skipped", notes)
        if failed:
            report = hook.pytest_report_from_serializable(
                config=config, data=notes[failed[0]].payload
            )
            _name_the_failed(report, failed, notes)
        elif 0 < len(skipped) < len(notes):
            vars(report).pop("wasxfail", None)
            report.outcome = "failed"
            report.longrepr = f"only {name_ranks(skipped)} skipped: {notes[skipped[0]].text}"
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_pyfunc_call(self, pyfuncitem):
        """Meet after each example of a property test too, as Hypothesis replays a failed one."""
        handle = getattr(pyfuncitem.obj, "hypothesis", None)
        if handle is None:
            return (yield)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(handle, "inner_test", self._together(pyfuncitem, handle.inner_test))
            return (yield)

    def _together(self, item, run_example):
        @functools.wraps(run_example)
        def run_on_all_ranks(*args, **kwargs):
            outcome, text = "passed", ""
            try:
                run_example(*args, **kwargs)
            except UnsatisfiedAssumption:
                outcome = "skipped"
            except (Exception, pytest.fail.Exception):
                outcome, text = "failed", traceback.format_exc()
            notes = self.meetings.meet(Note(f"{item.nodeid} (example)", outcome, text))
            if failed := ranks_with("failed", notes):
                __tracebackhide__ = True
                raise AssertionError(f"an example on {name_ranks(failed)}\n{notes[failed[0]].text}")
            if ranks_with("skipped", notes):
                reject()

        return run_on_all_ranks

    def pytest_sessionfinish(self, exitstatus):
        """Notice a rank that leaves early, which would otherwise wait in MPI_Finalize."""
        if exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            self.meetings.meet(Note("end of the session", "passed"))
        else:
            self.meetings.meet(Note("end of the session", "failed", f"status {exitstatus!r}"))


def _name_the_failed(report, failed, notes):
    """Mark the lowest failed rank's report with its rank, and add what differs on the others."""
    first = failed[0]
    if crash := getattr(report.longrepr, "reprcrash", None):
        crash.message = f"rank {first}: {crash.message}"
    lines = [f"The traceback above is rank {first}'s."]
    for rank in failed[1:]:
        if notes[rank].text != notes[first].text:
            errors = [line for line in notes[rank].text.splitlines() if line.startswith("E ")]
            lines += [f"rank {rank}:", *errors[:5]]
    report.sections.insert(0, (f"failed on {name_ranks(failed)}", "\n".join(lines)))
