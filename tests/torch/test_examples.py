"""The training example, through its own code."""

import importlib
import re

import numpy as np
import pytest
from mpi4py import MPI

import moempi
from tests.backends import missing
from tests.jobs import ROOT, describe, run_job

SMALL_TRAINING = ["--steps=12", "--batch=101", "--width=16", "--experts=6", "--lr=0.02"]


def example(name):
    try:
        return importlib.import_module(f"scripts.{name}")
    except ModuleNotFoundError as error:
        return missing(f"{error.name} is not installed")


@pytest.mark.mpi
def test_training_follows_one_ranks_curve_and_repeats_exactly(device, group):
    script = example("train_moe")
    args = script.parse_arguments([*SMALL_TRAINING, "--device", device.type])
    first, second = (np.array(list(script.train(args, group))) for _ in range(2))
    with moempi.Group(MPI.COMM_SELF, abort_on_error=False) as alone:
        wanted = np.array(list(script.train(args, alone)))
    assert first.tobytes() == second.tobytes()
    np.testing.assert_allclose(first, wanted, rtol=1e-4)
    assert first[-1, 0] < 0.75 * first[0, 0]


@pytest.mark.job
@pytest.mark.long
def test_training_from_the_command_line():
    example("train_moe")
    result = run_job(ROOT / "scripts/train_moe.py", 4, *SMALL_TRAINING, "--fp8", timeout=300)
    assert result.returncode == 0, describe(result)
    first, last = map(float, re.findall(r"loss (\S+)", result.stdout))
    assert last < 0.75 * first
    assert "12/12" in result.stderr
