"""Saving and resuming through ``torch.distributed.checkpoint``."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from mpi4py import MPI
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import moempi
from moempi.torch import MoE, average_gradients, expert_parameters, group_of
from tests.torch import toy
from tests.torch.dense import share

pytestmark = pytest.mark.mpi

FLAT = StateDictOptions(flatten_optimizer_state_dict=True)


@pytest.fixture
def folder(tmp_path):
    return MPI.COMM_WORLD.bcast(tmp_path)


def start(ranks, process_group, sharded, copies=False, **options):
    if copies:
        load = torch.arange(toy.E) ** 3
        options["placement"] = moempi.balance_experts(load, ranks.size, spare_slots=1)
    model = toy.model(ranks, **options).double()
    experts = expert_parameters(model)
    if sharded:
        mesh = DeviceMesh.from_group(process_group, "cpu")
        fully_shard(model, mesh=mesh, ignored_params=experts)
    parts = [it for it in model.parameters() if it not in experts], list(experts)
    groups = [{"params": it, "lr": lr} for it, lr in zip(parts, (0.01, 0.02), strict=True) if it]
    return model, torch.optim.AdamW(groups)


def train(model, optimizer, steps, group):
    curve = []
    for step in steps:
        x, target = (it[share(48, group)] for it in toy.batch(step))
        loss = (model(x) - target).square().sum() * group.size / 48
        optimizer.zero_grad()
        loss.backward()
        average_gradients(model, group)
        optimizer.step()
        for layer in model.layers:
            layer.update_bias(0.01, group)
        curve.append(moempi.all_gather(loss.detach(), group).mean())
    return torch.stack(curve)


def state_of(model, optimizer):
    return dict(
        zip(("model", "optimizer"), get_state_dict(model, optimizer, options=FLAT), strict=True)
    )


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {}),
        pytest.param({"copies": True}, {"copies": True}, marks=pytest.mark.long),
        pytest.param({"grouped": False}, {"spread": 2}, marks=pytest.mark.long),
        pytest.param({"sharded": True}, {"grouped": False}, marks=pytest.mark.long),
        pytest.param({}, {"sharded": True}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_resumes_on_more_ranks_with_another_placement(before, after, torch_world, folder):
    world, wanted = torch_world, None
    half = dist.new_group(list(range(-(-world.size // 2))))
    if half != dist.GroupMember.NON_GROUP_MEMBER:
        group = group_of(half)
        model, optimizer = start(group, half, **{"sharded": False} | before)
        train(model, optimizer, range(4), group)
        dcp.save(state_of(model, optimizer), checkpoint_id=folder, process_group=half)
        wanted = train(model, optimizer, range(4, 8), group)
    wanted = MPI.COMM_WORLD.bcast(wanted)

    after = {"sharded": False, "spread": 99} | after
    with world.split(world.rank // after.pop("spread")) as ranks:
        placement = [(5 - expert) % ranks.size for expert in range(toy.E)]
        model, optimizer = start(ranks, dist.group.WORLD, placement=placement, seed=1, **after)
        dcp.load(state := state_of(model, optimizer), checkpoint_id=folder)
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(model, optimizer, **parts, options=FLAT)
        found = train(model, optimizer, range(4, 8), world)
    torch.testing.assert_close(found, wanted, rtol=1e-9, atol=0)


class Stacked(nn.Module):
    """A user's own experts, whose one key does not say whose they are."""

    def __init__(self, ep, value):
        super().__init__()
        self.scales = nn.Parameter(value * torch.tensor(ep.local_experts, dtype=torch.float32))

    def forward(self, batch):
        return batch.x * self.scales.repeat_interleave(torch.from_numpy(batch.counts))[:, None]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_users_stacked_experts_are_not_taken_for_copies(torch_world, folder):
    def make(value, placement=None):
        ep = moempi.ExpertParallel(2 * size, torch_world, placement=placement)
        return MoE(ep, 4, 2, experts=Stacked(ep, value))

    size = torch_world.size
    saved, loaded = make(1), make(0)
    dcp.save(saved.state_dict(), checkpoint_id=folder)
    dcp.load(loaded.state_dict(), checkpoint_id=folder)
    assert loaded.experts.scales.tolist() == loaded.ep.local_experts
    assert list(expert_parameters(loaded)) == [loaded.experts.scales]
    assert torch.equal(loaded(torch.ones(3, 4)), saved(torch.ones(3, 4)))
    if size > 1:
        moved = make(0, [expert % size for expert in range(2 * size)])
        with pytest.raises(dcp.CheckpointException, match="Missing key"):
            dcp.load(moved.state_dict(), checkpoint_id=folder)
