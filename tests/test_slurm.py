"""The batch scripts under a real SLURM, cut to one node and the CPU."""

import json
import os
import re
import shutil
import sys

import pytest

from tests.backends import missing
from tests.jobs import ROOT, describe, run_command

pytestmark = pytest.mark.job

SMALL_RUN = ["--device", "cpu", "--tokens", 64, "--width", 32, "--steps", 1]


@pytest.fixture(scope="module", autouse=True)
def slurm():
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    for tool in ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare"):
        if not shutil.which(tool, path=path):
            missing(f"a local SLURM needs {tool}")
    if os.geteuid() or run_command(["unshare", "--net", "--pid", "--fork", "true"]).returncode:
        missing("a local SLURM needs root and namespaces")


@pytest.fixture
def sbatch(tmp_path):
    """Run a batch script on two ranks. Gives the job's exit status and output."""

    def submit(script, *args, **env):
        log = tmp_path / "job.out"
        log.touch()
        command = [ROOT / "scripts/local_slurm.sh", "sbatch", "--wait", f"--output={log}"]
        size = ["--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=1"]
        # A site's own settings mean nothing to this cluster.
        unset = {name: None for name in os.environ if name.startswith("SBATCH_")}
        try:
            result = run_command(
                [*command, *size, script, *args],
                env=unset | {"MOEMPI_VENV": sys.prefix, "MPI_PLUGIN": None} | env,
                timeout=300,
            )
        finally:
            print(log.read_text())
        assert "Submitted batch job" in result.stdout, describe(result)
        return result.returncode, log.read_text()

    return submit


@pytest.mark.parametrize("name", ["gpu_node", "gpu_nodes", "cpu_nodes"])
def test_the_layer_runs(sbatch, name):
    status, output = sbatch(f"slurm/{name}.sbatch", *SMALL_RUN)
    assert status == 0
    assert re.search(r"Ranks +2 on 1 node", output)
    assert re.search(r"Check +passed", output)


def test_the_tests_run_alone_and_on_all_ranks(sbatch):
    selection = ["tests/comm/test_collectives.py", "-k", "cpu and test_idle_ranks"]
    status, output = sbatch("slurm/tests.sbatch", *selection)
    assert status == 0
    assert output.count("test session starts") == 2
    assert "2 ranks, by node [[0, 1]]" in output


def test_the_scaling_benchmark_writes_a_result_for_each_size(sbatch, tmp_path):
    settings = {"PRESET": "granite", "TOKENS": 16, "RESULTS": tmp_path}
    small = ["--device", "cpu", "--rows", "round_trip", "--repeats", 1]
    status, _ = sbatch("slurm/scaling.sbatch", *small, **settings)
    assert status == 0
    results = {path.name: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
    assert {name: result["ranks"] for name, result in results.items()} == {
        "ranks-1.json": 1,
        "ranks-2.json": 2,
    }


@pytest.mark.parametrize(
    "ending", ["os._exit(3)", pytest.param("os.kill(os.getpid(), 9)", marks=pytest.mark.long)]
)
def test_a_failed_rank_fails_the_job(sbatch, tmp_path, ending):
    program = f"""
import os
from mpi4py import MPI
print("size", MPI.COMM_WORLD.size, flush=True)
MPI.COMM_WORLD.barrier()
if MPI.COMM_WORLD.rank == 1:
    {ending}
MPI.COMM_WORLD.barrier()
"""
    script = tmp_path / "failing.sbatch"
    lines = (ROOT / "slurm/cpu_nodes.sbatch").read_text().splitlines()
    script.write_text("\n".join([*lines[:-1], 'launch python -c "$1"', "echo went on"]))
    status, output = sbatch(script, program)
    assert status != 0
    assert "size 2" in output
    assert "went on" not in output


def test_the_wrong_mpi_plugin_is_caught(sbatch):
    status, output = sbatch("slurm/cpu_nodes.sbatch", *SMALL_RUN, MPI_PLUGIN="none")
    assert status != 0
    assert "--mpi=" in output
