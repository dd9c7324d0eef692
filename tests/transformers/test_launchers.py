"""One script that loads a model, unchanged under every launcher."""

import json

import pytest
import torch

from tests.jobs import describe, run_job
from tests.launchers import TWO_NODES, is_mpich, torchrun
from tests.slurm import batch_script
from tests.transformers.models import assert_close, build, small_config, tokens

pytestmark = pytest.mark.job

SCRIPT = """
import json, pathlib, sys
import torch
from transformers import AutoModelForCausalLM, DistributedConfig
import moempi.torch, moempi.transformers

folder = pathlib.Path(sys.argv[1])
if sys.argv[2:]:
    torch.distributed.init_process_group("gloo")

group = moempi.torch.init_process_group()
model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(
    fsdp_size=group.size, ep_size=group.size, ep_implementation="moempi"))

logits = model(torch.load(folder / "tokens.pt")[group.rank].to(model.device)).logits
found = {"logits": logits.tolist(), "nodes": group._state.topology.nodes}
found["torch"] = torch.distributed.get_rank(), torch.distributed.get_world_size()
(folder / f"rank-{group.rank}.json").write_text(json.dumps(found))
"""


class Job:
    def __init__(self, folder):
        self.folder, self.script = folder, folder / "script.py"
        self.model = build(small_config("mixtral"))
        self.model.save_pretrained(folder)
        self.script.write_text(SCRIPT)
        torch.save([tokens(rank) for rank in range(4)], folder / "tokens.pt")

    def check(self, results, nodes):
        for result in results:
            assert result.returncode == 0, describe(result)
            assert "Traceback" not in result.stderr, describe(result)
        size = sum(map(len, nodes))
        for rank in range(size):
            found = json.loads((self.folder / f"rank-{rank}.json").read_text())
            assert (found["torch"], found["nodes"]) == ([rank, size], nodes)
            wanted = self.model(tokens(rank)).logits.detach()
            assert_close(torch.tensor(found["logits"]), wanted, 1e-4)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def test_importing_does_not_start_mpi():
    """Under torchrun it would start as a world of one."""
    result = run_job("import sys, moempi.transformers\nprint('mpi4py.MPI' in sys.modules)", None)
    assert result.stdout == "False\n", describe(result)


def mpich_only(test):
    test.__test__ = is_mpich()
    return test


@pytest.mark.long
@pytest.mark.parametrize("ranks", [None, 2])
def test_alone_and_under_mpiexec(job, ranks):
    job.check([run_job(job.script, ranks, job.folder, timeout=600)], [list(range(ranks or 1))])


@pytest.mark.long
@mpich_only
def test_under_mpiexec_on_two_nodes(job):
    env = TWO_NODES | {"MPIR_CVAR_NUM_CLIQUES": 2}
    job.check([run_job(job.script, 4, job.folder, env=env, timeout=600)], [[0, 2], [1, 3]])


@pytest.mark.long
def test_under_srun(job, sbatch):
    status, _ = sbatch(batch_script(job.folder, 'launch python "$@"'), job.script, job.folder)
    assert status == 0
    job.check([], [[0, 1]])


@pytest.mark.long
@mpich_only
def test_under_torchrun_within_srun(job, sbatch):
    command = "launch --ntasks=1 torchrun --nproc-per-node=2 --master-addr=127.0.0.1"
    status, _ = sbatch(batch_script(job.folder, f'{command} "$@"'), job.script, job.folder)
    assert status == 0
    job.check([], [[0, 1]])


@mpich_only
@pytest.mark.parametrize(
    ("workers", "nodes", "arguments"),
    [
        ((1, 1), [[0], [1]], ()),
        pytest.param((2,), [[0, 1]], (), marks=pytest.mark.long),
        pytest.param((2, 2), [[0, 1], [2, 3]], (), marks=pytest.mark.long),
        pytest.param((2, 1), [[0, 1], [2]], ("torch first",), marks=pytest.mark.long),
    ],
    ids=str,
)
def test_under_torchrun(job, workers, nodes, arguments):
    job.check(torchrun(job.script, job.folder, *arguments, workers=workers), nodes)
