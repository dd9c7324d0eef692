"""The batch scripts under a real SLURM, cut to one node and the CPU."""

import json
import re

import pytest

from tests.slurm import batch_script

pytestmark = pytest.mark.job

SMALL_RUN = ["--device", "cpu", "--tokens", 64, "--width", 32, "--steps", 1]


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
    script = batch_script(tmp_path, 'launch python -c "$1"', "echo went on")
    status, output = sbatch(script, program)
    assert status != 0
    assert "size 2" in output
    assert "went on" not in output


def test_the_wrong_mpi_plugin_is_caught(sbatch):
    status, output = sbatch("slurm/cpu_nodes.sbatch", *SMALL_RUN, MPI_PLUGIN="none")
    assert status != 0
    assert "--mpi=" in output
