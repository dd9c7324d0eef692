"""Run the steps' commands, and keep the summary. This process never touches the GPU or MPI."""

import os
import re
import shlex
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

ROOT, RESULTS = Path(__file__).parents[2], Path(os.environ["GPU_CHECK_RESULTS"])
SCRIPT, STOPS = os.getppid(), (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
steps: dict[str, "Step"] = {}


class Step:
    def __init__(self, name: str) -> None:
        self.name, self.state, self.notes = name, "not started", list[str]()

    def tell(self, note: str = "", state: str = "") -> None:
        """Add to this step's line of the summary, which is whole on disk at any moment."""
        self.state = state or self.state
        self.notes += [line[:200] for line in note.splitlines()[:1]]
        lines = (f"{it.name:<11} {it.state:<13} {'; '.join(it.notes)}" for it in steps.values())
        draft = RESULTS.with_name("draft")
        draft.write_text("".join(f"{line.rstrip()}\n" for line in lines), encoding="utf-8")
        draft.replace(RESULTS / "summary.txt")

    def run(self, command: str) -> str:
        """Log a command, which may start with VARIABLE=value, and return what it printed."""
        with (RESULTS / f"{self.name}.log").open("a+", encoding="utf-8", errors="replace") as log:
            print(f"$ {command}", file=log, flush=True)
            start = log.tell()
            job = psutil.Popen(["env", *shlex.split(command)], cwd=ROOT, stdout=log, stderr=log)
            ranks: set[psutil.Process] = set()  # They can outlive their launcher and its group.
            try:
                while job.poll() is None and os.getppid() == SCRIPT:
                    ranks.update(job.children(recursive=True))
                    time.sleep(0.2)
            finally:
                if job.poll() is None:
                    job.send_signal(signal.SIGINT)  # pytest reports, once its workers have gone.
                for processes in ranks, {job}:
                    psutil.wait_procs([job], timeout=5)
                    for process in processes:
                        with suppress(psutil.NoSuchProcess):
                            process.kill()
            log.seek(start)
            output = log.read()
        if os.getppid() != SCRIPT:
            pytest.exit("gpu_check.sh was killed")
        if job.returncode:
            said = re.findall(r".*[Ee]rror: .*", output) or output.strip("=\n ").split("\n")
            pytest.fail(said[-1] or f"exit status {job.returncode}")
        return output


@pytest.fixture
def step(request: pytest.FixtureRequest) -> Step:
    steps[request.node.nodeid].tell(state="stopped")  # Unless it gets to its end.
    return steps[request.node.nodeid]


def stop(*_: object) -> None:
    for number in STOPS:  # A second signal must not cut the cleaning up short.
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def pytest_collection_finish(session: pytest.Session) -> None:
    steps.update({it.nodeid: Step(it.name.removeprefix("test_")) for it in session.items})
    for number in STOPS:
        signal.signal(number, stop)


def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    if call.excinfo:
        steps[item.nodeid].tell(str(call.excinfo.value), f"FAILED {call.duration:3.0f} s")
    elif call.when == "call":
        steps[item.nodeid].tell(state=f"passed {call.duration:3.0f} s")
