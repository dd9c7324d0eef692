"""The harness itself: what a session selects, and how it ends when the ranks disagree."""

import re
import sys
import textwrap

import pytest

from tests.jobs import ROOT, describe, is_running, run_job

pytestmark = pytest.mark.job

PRELUDE = """
import pytest
from hypothesis import assume, given, strategies
from mpi4py import MPI

world = MPI.COMM_WORLD
rank = world.rank
"""


@pytest.fixture
def session(tmp_path):
    """Run pytest on one module, with the project's configuration. Gives the status and output."""

    def run(source, ranks, *args):
        module = tmp_path / "test_sample.py"
        module.write_text(PRELUDE + textwrap.dedent(source))
        command = [sys.executable, "-m", "pytest", "-c", ROOT / "pyproject.toml", "--color=no"]
        options = ["--rootdir", tmp_path, "-p", "tests.conftest", "-p", "no:cacheprovider"]
        result = run_job([*command, *options, module], ranks, *args, env={"CI": None})
        print(describe(result))
        return result.returncode, result.stdout + result.stderr

    return run


EVERY_KIND = """
    def test_plain(): pass

    @pytest.mark.job
    def test_job(): pass

    @pytest.mark.mpi
    def test_ranks():
        assert world.allreduce(1) == world.size

    @pytest.mark.mpi
    @pytest.mark.long
    def test_long(): pass
"""


@pytest.mark.parametrize(
    ("ranks", "options", "expected"),
    [
        (None, [], ["plain", "job", "ranks"]),
        (4, [], ["ranks"]),
        (2, ["--long"], ["ranks", "long"]),
    ],
)
def test_selection_and_one_report(session, ranks, options, expected):
    status, output = session(EVERY_KIND, ranks, "-v", *options)
    assert re.findall(r"::test_(\w+) PASSED", output) == expected
    assert output.count("test session starts") == 1
    assert status == 0


def test_only_rank_zero_writes_a_junit_report(session, tmp_path):
    source = """
        @pytest.mark.mpi
        def test_it(request):
            assert (request.config.getoption("xmlpath") is None) == (rank > 0)
    """
    assert session(source, 2, f"--junitxml={tmp_path}/report.xml")[0] == 0
    assert (tmp_path / "report.xml").read_text().count("<testcase ") == 1


def test_verdicts_are_shared_and_the_session_goes_on(session):
    status, output = session(
        """
        pytestmark = pytest.mark.mpi

        @pytest.fixture
        def broken_on_one_rank():
            assert rank != 1, "no fixture here"

        def test_assertion():
            assert rank * 100 != 200

        def test_fixture(broken_on_one_rank):
            world.barrier()

        def test_lone_skip():
            if rank == 1:
                pytest.skip("not my day")

        def test_common_skip():
            pytest.skip("nobody's day")

        @given(strategies.integers(0, 1000))
        def test_property(number):
            assert world.allgather(number) == [number] * 3
            assume(rank != 0 or number % 5)
            assert rank != 1 or number < 10, "too large"

        def test_afterwards():
            assert world.allreduce(rank) == 3
        """,
        3,
        "-o",
        "mpi_patience=60",
    )
    assert status == 1
    assert "3 failed, 1 passed, 1 skipped, 1 error" in output
    assert "assert (2 * 100) != 200" in output
    assert "failed on rank 2" in output
    assert "no fixture here" in output
    assert "only rank 1 skipped: Skipped: not my day" in output
    assert "an example on rank 1" in output
    assert "AssertionError: too large" in output


@pytest.mark.parametrize(
    ("statement", "shown"),
    [
        ("assert rank * 100 != 100", "assert (1 * 100) != 100"),
        ("pytest.skip('not my day')", "not my day"),
        pytest.param("pytest.exit('leaving')", "rank 1 failed: end of", marks=pytest.mark.long),
    ],
)
def test_ranks_left_in_a_collective_are_ended(session, statement, shown):
    status, output = session(
        f"""
        @pytest.mark.mpi
        def test_stuck():
            if rank == 1:
                {statement}
            world.barrier()
        """,
        2,
        "-o",
        "mpi_patience=0.5",
    )
    assert status != 0
    assert output.count("ENDING THE JOB") == 1
    assert shown in output
    assert "rank 0 did not finish" in output


@pytest.mark.parametrize(
    ("statement", "shown"),
    [
        ("raise ImportError('not on this node')", "ImportError: not on this node"),
        ("pytest.skip(allow_module_level=True)", "rank 1 collected other tests than rank 0"),
    ],
)
def test_collection_that_differs_on_one_rank_fails(session, statement, shown):
    status, output = session(
        f"""
        if rank == 1:
            {statement}

        @pytest.mark.mpi
        def test_never_reached():
            world.barrier()
        """,
        2,
    )
    assert status == pytest.ExitCode.INTERRUPTED
    assert shown in output


def test_a_job_gets_its_arguments_and_environment():
    program = """
import os, sys
import tests.backends
from mpi4py import MPI
if MPI.COMM_WORLD.rank == 0:
    print(MPI.COMM_WORLD.size, sys.argv[1:], os.environ["GREETING"], os.getcwd())
"""
    result = run_job(program, 2, "a", 7, env={"GREETING": "hello"})
    assert result.stdout == f"2 ['a', '7'] hello {ROOT}\n", describe(result)


def test_a_job_that_overruns_is_killed_with_all_its_ranks(tmp_path):
    program = ["sh", "-c", f"touch {tmp_path}/$$; exec sleep 600"]
    with pytest.raises(pytest.fail.Exception, match="still running after 3 s"):
        run_job(program, 2, timeout=3)
    pids = [int(path.name) for path in tmp_path.iterdir()]
    assert len(pids) == 2
    assert not any(map(is_running, pids))
