"""Checkpoints that earlier versions wrote, on 2 ranks, still load. ``stored/`` has the files."""

import tarfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.nn.functional import linear, silu

import moempi
from tests.torch import dense
from tests.torch.stored.make import EXPERTS, TOKENS, model_1, model_2, step

pytestmark = pytest.mark.mpi

FLAT = StateDictOptions(flatten_optimizer_state_dict=True)
CLOSE = {"rtol": 1e-10, "atol": 1e-12}


class Stored:
    def __init__(self, number, folder):
        with tarfile.open(Path(__file__).parent / f"stored/format-{number}.tar.xz") as archive:
            archive.extractall(folder, filter="data")
        self.folder, self.expected = folder, torch.load(folder / "expected.pt")
        self.x = self.expected["x"]

    def part(self, kind, rank):
        return torch.load(self.folder / f"{kind}-{rank}.pt")

    def weights(self):
        return self.part("model", 0) | self.part("model", 1)


def plain_model(weights, x, ks):
    """The model's output in one process, from its tensors by their stored names."""

    def module(name):
        if f"{name}.weight" in weights:
            return lambda x: linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))
        gate, up = weights[f"{name}.gate_up_proj"].chunk(2)
        return lambda x: linear(silu(linear(x, gate)) * linear(x, up), weights[f"{name}.down_proj"])

    for index, k in enumerate(ks):
        logits = module(f"{index}.router")(x)
        ids, shares, _ = dense.gate(logits, k, bias=weights.get(f"{index}.bias"))
        experts = [module(f"{index}.experts.{it}") for it in range(EXPERTS)]
        shared = module("0.shared_expert")(x) if index == 0 else 0
        x = dense.layer(x, ids, shares, experts) + shared
    return x


def plain_step(stored):
    """All parameters after one process's step from the stored weights and moments."""
    weights, moments = stored.weights(), {}
    for rank, names in enumerate(stored.expected["stepped"]):
        saved = stored.part("optimizer", rank)
        moments |= {name: saved["state"][index] for index, name in enumerate(names)}
    trained = {name: weights[name].requires_grad_() for name in moments}
    optimizer = torch.optim.AdamW([saved["param_groups"][0] | {"params": list(trained.values())}])
    optimizer.state.update({trained[name]: it for name, it in moments.items()})
    ((plain_model(weights, stored.x, (2, 2)) - stored.x).square().sum() / TOKENS).backward()
    optimizer.step()
    return trained


def assert_resumes(model, optimizer, stored, group):
    step(model, optimizer, stored.x, group)
    found = dict(model.named_parameters())
    first, second = stored.expected["stepped"]
    for wanted in (first | second, plain_step(stored)):
        torch.testing.assert_close(found, {name: wanted[name] for name in found}, **CLOSE)


def another_placement(group):
    placement = [(3 - expert) % group.size for expert in range(EXPERTS)]
    return moempi.ExpertParallel(EXPERTS, group, placement=placement)


@pytest.fixture
def pair(group):
    """Groups of two ranks, as saved the files. None on a rank that is left over."""
    with group.split(group.rank // 2) as part:
        yield part if part.size == 2 else None


FORMATS = pytest.mark.parametrize(
    ("number", "make", "ks"), [(1, model_1, (2, 1)), (2, model_2, (2, 2))], ids=["1", "2"]
)


@FORMATS
def test_the_ranks_merged_weights_load_on_any_ranks(number, make, ks, group, tmp_path):
    stored, model = Stored(number, tmp_path), make(another_placement(group))
    assert model.load_state_dict(stored.weights(), strict=False).missing_keys == []
    out = model(stored.x)
    torch.testing.assert_close(out, stored.expected["out"], **CLOSE)
    torch.testing.assert_close(out, plain_model(stored.weights(), stored.x, ks), **CLOSE)


@pytest.mark.mpi(min_size=2)
@FORMATS
def test_a_rank_loads_its_own_weights_strictly(number, make, ks, pair, tmp_path):
    if pair is not None:
        stored, model = Stored(number, tmp_path), make(moempi.ExpertParallel(EXPERTS, pair))
        model.load_state_dict(stored.part("model", pair.rank))
        torch.testing.assert_close(model(stored.x), stored.expected["out"], **CLOSE)


@pytest.mark.mpi(min_size=2)
def test_a_rank_resumes_from_its_own_optimizers_state(pair, tmp_path):
    if pair is not None:
        stored, model = Stored(2, tmp_path), model_2(moempi.ExpertParallel(EXPERTS, pair))
        optimizer = torch.optim.AdamW(model.parameters())
        model.load_state_dict(stored.part("model", pair.rank))
        optimizer.load_state_dict(stored.part("optimizer", pair.rank))
        assert_resumes(model, optimizer, stored, pair)


def test_a_distributed_checkpoint_resumes_on_any_ranks(torch_world, tmp_path):
    stored, model = Stored(2, tmp_path), model_2(another_placement(torch_world))
    optimizer = torch.optim.AdamW(model.parameters())
    weights, moments = get_state_dict(model, optimizer, options=FLAT)
    dcp.load(state := {"model": weights, "optimizer": moments}, checkpoint_id=tmp_path / "dcp")
    parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
    set_state_dict(model, optimizer, **parts, options=FLAT)
    assert_resumes(model, optimizer, stored, torch_world)
