"""Run programs as processes of their own, under a time limit."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tests.backends import missing

ROOT = Path(__file__).resolve().parent.parent

# What a launcher tells its ranks. A new job that inherited these would try to join the old one.
LAUNCHER_PREFIXES = ("PMI_", "PMIX_", "OMPI_COMM_WORLD_", "MPI_LOCAL", "HYDI_", "SLURM_")
LAUNCHER_PREFIXES += ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_")

# Open MPI 4 and 5 refuse root, and more ranks than cores, without these. MPICH ignores them.
OPEN_MPI_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}

COMPILING = re.compile(r"moempi: compiling kernels, which later runs reuse\n")
"""Whichever test first meets a cold cache gets this line."""


def mpiexec():
    """The launcher that goes with this Python."""
    found = shutil.which("mpiexec", path=environment()["PATH"])
    if found is None:
        missing("mpiexec is not installed")
    return found


def environment(changes=None):
    """This process's environment without its launcher's part. A change to None unsets."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(LAUNCHER_PREFIXES)}
    commands = str(Path(sys.executable).parent)
    if commands not in os.get_exec_path():  # the virtual environment is not activated
        kept["PATH"] = os.pathsep.join([commands, *os.get_exec_path()])
    merged = OPEN_MPI_SETTINGS | kept | (changes or {})
    return {name: str(value) for name, value in merged.items() if value is not None}


def run_job(program, ranks, *args, env=None, timeout=120):
    """Run a program on some ranks, from the repository's root and with ``tests`` importable.

    Args:
        program: Python source text, the Path of a Python file, or a list of command words.
        ranks: How many ranks mpiexec starts, or None for no launcher.
        args: The program's arguments.
        env: Variables to set, or to unset with None.
        timeout: Seconds after which the job is killed and the test fails.

    Returns:
        A CompletedProcess with text output, whatever the exit status. Its notices of compiling are
        counted in ``notices``, and left out of ``stderr``.
    """
    launcher = [] if ranks is None else [mpiexec(), "-n", ranks]
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    changes = {"PYTHONPATH": search_path} | (env or {})
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(program, str):
            source, program = program, Path(folder, "job.py")
            program.write_text(source)
        if isinstance(program, Path):
            program = [sys.executable, program]
        return run_command([*launcher, *program, *args], env=changes, timeout=timeout)


def run_command(words, *, cwd=ROOT, env=None, timeout=120):
    """Like ``run_job``, for a plain command in any folder."""
    words = [str(word) for word in words]
    # Files rather than pipes, which a process that outlives the command would hold open.
    with (
        tempfile.TemporaryFile("w+", errors="replace") as out,
        tempfile.TemporaryFile("w+", errors="replace") as err,
    ):
        process = subprocess.Popen(
            words, cwd=cwd, env=environment(env), stdin=subprocess.DEVNULL, stdout=out, stderr=err
        )
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            if process.poll() is None:
                _kill_tree(process)
        out.seek(0)
        err.seek(0)
        result = subprocess.CompletedProcess(words, status, out.read(), err.read())
    result.stderr, result.notices = COMPILING.subn("", result.stderr)
    if status is None:
        pytest.fail(f"still running after {timeout} s: {describe(result)}", pytrace=False)
    return result


def describe(result):
    """A command and all that it printed, for an assertion's message."""
    return f"{' '.join(result.args)}\n--- stdout\n{result.stdout}\n--- stderr\n{result.stderr}"


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _kill_tree(process):
    # Launchers give ranks their own process groups, so killing one group would miss them.
    parent = psutil.Process(process.pid)
    members = [*parent.children(recursive=True), parent]
    for member in members:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
    # A killed process ends when it is next scheduled. Only its own parent could wait for that.
    deadline = time.monotonic() + 30
    while any(is_running(member.pid) for member in members) and time.monotonic() < deadline:
        time.sleep(0.01)
