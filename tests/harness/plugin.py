"""Alone, a session runs every test. On several ranks it runs the ``mpi`` tests, as one."""

import io

import pytest
from hypothesis import Phase, settings
from mpi4py import MPI

from tests.harness.lockstep import Lockstep
from tests.harness.meeting import Meetings

WORLD = MPI.COMM_WORLD
LAYOUT = pytest.StashKey[str]()


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the tests marked `long` as well")
    parser.addini(
        "mpi_patience",
        "seconds that a failed rank waits for the others before it ends the job",
        default="10",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    if WORLD.rank > 0:
        config.option.xmlpath = None  # Rank 0's JUnit report stands for all.


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    config.stash[LAYOUT] = "1 rank"
    if WORLD.size == 1:
        return
    config.stash[LAYOUT] = f"{WORLD.size} ranks, by node {_ranks_by_node()}"
    meetings = Meetings(WORLD, float(config.getini("mpi_patience")))
    config.pluginmanager.register(Lockstep(config, meetings))
    # Shrinking is cut short by the clock, which differs from rank to rank.
    settings.register_profile("ranks", settings(), phases=[Phase.explicit, Phase.generate])
    settings.load_profile("ranks")
    if WORLD.rank > 0:
        config.pluginmanager.unregister(name="terminalreporter")
        silent = pytest.TerminalReporter(config, io.StringIO())
        config.pluginmanager.register(silent, "terminalreporter")


def _ranks_by_node():
    node = WORLD.Split_type(MPI.COMM_TYPE_SHARED)
    neighbours = node.allgather(WORLD.rank)
    node.Free()
    return [list(ranks) for ranks in sorted(set(WORLD.allgather(tuple(neighbours))))]


def pytest_report_header(config):
    vendor, version = MPI.get_vendor()
    return f"MPI: {vendor} {'.'.join(map(str, version))}, {config.stash[LAYOUT]}"


def pytest_sessionstart(session):
    # Without this pytest-mpi skips its tests. As a flag it would also add a page to the report.
    session.config.option.with_mpi = True


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        marks = {mark.name for mark in item.iter_markers()}
        if "long" in marks and not config.getoption("long"):
            return False
        return WORLD.size == 1 or ("mpi" in marks and "job" not in marks)

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)
