"""Whole state dicts, partial ones, and the optimizer's."""

import copy
import io

import pytest
import torch
from mpi4py import MPI
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import moempi
from moempi.torch import GroupedSwiGLU, MoE, _state_dict, expert_parameters, full_state_dict
from tests.backends import missing
from tests.ranks import RANK, SIZE, several_ranks
from tests.torch import loop, toy
from tests.torch.test_averaging import COPIES, Own
from tests.torch.test_rebalance import skewed
from tests.torch.test_replicas import Stacked

pytestmark = pytest.mark.mpi

REVERSED = [(5 - it) % SIZE for it in range(toy.E)]


def through_a_file(state):
    """Rank 0's."""
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(MPI.COMM_WORLD.bcast(file.getvalue())), weights_only=True)


@pytest.mark.parametrize("way", ["plain", "copies", "last rank", "fsdp", "ddp", "2 x 2"])
def test_the_full_state_dict_is_one_processs_and_loads_anywhere(way, torch_world, monkeypatch):
    monkeypatch.setattr(_state_dict, "_BLOCK_BYTES", 1000)
    placement = {"copies": COPIES, "last rank": [SIZE - 1] * toy.E}.get(way)
    with torch_world.split(RANK // 2 * (way == "2 x 2")) as ranks:
        ours, theirs = loop.pair(ranks, way != "copies", placement=placement)
        if way == "fsdp":
            mesh = init_device_mesh("cpu", (SIZE,))
            fully_shard(ours, mesh=mesh, ignored_params=expert_parameters(ours))
        whole = full_state_dict(loop.under_ddp(ours).module if way == "ddp" else ours)
        assert bool(whole) == (ranks.rank == 0)
    for parameter in ours.parameters():
        parameter.detach().zero_()  # It is a copy.
    whole = through_a_file(whole)
    torch.testing.assert_close(dict(whole), dict(theirs.state_dict()), rtol=0, atol=0)
    for group, placement in (torch_world, REVERSED), (MPI.COMM_SELF, None):
        model = toy.model(group, seed=1, placement=placement).double()
        assert model.load_state_dict(whole) == ([], [])
        loop.assert_same_weights(model, theirs, atol=0)


def test_the_full_state_dict_is_on_the_host(device, group):
    assert all(it.is_cpu for it in full_state_dict(toy.model(group).to(device)).values())


def test_other_experts_are_gathered_too(group):
    ep = moempi.ExpertParallel(2 * SIZE, group)

    def make(seed):
        torch.manual_seed(seed)
        stacked = MoE(ep, toy.H, 2, experts=Stacked(ep))
        nn.init.constant_(stacked.experts.weight, seed + RANK)
        return nn.ModuleList([stacked, GroupedSwiGLU(ep, 2, 2)])

    saved, loaded = make(0), make(1)
    loaded.load_state_dict(through_a_file(full_state_dict(saved)))
    loop.assert_same_weights(loaded, saved, atol=0)
    whole = through_a_file(full_state_dict(Own(ep, "by id", False)))
    torch.testing.assert_close(dict(whole), dict(Own(None, "all").state_dict()))
    if SIZE > 1:
        with pytest.raises(ValueError, match="name experts by their global ids"):
            full_state_dict(Own(ep, "by place", False))


@several_ranks
@pytest.mark.parametrize("way", ["strict", "lenient", "torch's full", "grouped alone"])
def test_rank_zeros_state_dict_raises_on_all_ranks(way, torch_world):
    def make(seed):
        model = toy.model(torch_world, seed=seed)
        ep = model.layers[0].ep
        return GroupedSwiGLU(ep, 2, 2) if way == "grouped alone" else model.layers[0]

    saved, model, full = make(0), make(1), StateDictOptions(full_state_dict=True)
    state = through_a_file(get_model_state_dict(saved, options=full))
    load = {
        "torch's full": lambda: set_model_state_dict(model, state, options=full),
        "lenient": lambda: model.load_state_dict(state, strict=False),
    }.get(way, lambda: model.load_state_dict(state))
    with pytest.raises(RuntimeError, match=r"moempi\.torch\.full_state_dict\(model\)"):
        load()
    loop.assert_same_weights(model, make(1), atol=0)


@several_ranks
def test_a_snapshot_from_before_a_rebalance_raises_on_all_ranks(group):
    layer = skewed(group)[0]
    snapshot = copy.deepcopy(layer.state_dict())
    layer.rebalance(spare_slots=1)
    with pytest.raises(RuntimeError, match=r"on rank \d.*held at the time"):
        layer.load_state_dict(snapshot)


def test_a_state_dict_may_be_loaded_piece_by_piece(group):
    ours, theirs = toy.model(group, seed=1), toy.model(MPI.COMM_SELF)
    whole = theirs.state_dict()
    pieces = [{key: it for key, it in whole.items() if ".0." in key[8:]}]
    pieces += [{key: it for key, it in whole.items() if ".0." not in key[8:]}]
    for piece in pieces:
        with pytest.raises(RuntimeError, match="full_state_dict"):
            ours.load_state_dict(piece)
        assert ours.load_state_dict(piece, strict=False).missing_keys
    loop.assert_same_weights(ours, theirs, atol=0)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*experts\.6"):
        ours.load_state_dict(whole | {"layers.0.experts.6.down_proj": torch.ones(1)})


def test_safetensors_saves_and_loads_all_of_a_grouped_module(group, tmp_path):
    try:
        from safetensors.torch import load_model, save_model
    except ImportError:
        missing("safetensors is not installed")
    saved, loaded = toy.model(group), toy.model(group, seed=1)
    save_model(saved, file := tmp_path / "model.safetensors")
    assert not any(load_model(loaded, file))
    loop.assert_same_weights(loaded, saved, atol=0)
    storages = [it.untyped_storage() for it in saved.state_dict().values()]
    assert len({it.data_ptr() for it in storages}) == len(storages)


def trained(group, experts_only=False, **options):
    model = toy.model(group, **options).double()
    optimizer = torch.optim.AdamW(expert_parameters(model)) if experts_only else loop.adam(model)
    return model, optimizer


@several_ranks
@pytest.mark.parametrize("experts_only", [False, True])
@pytest.mark.parametrize("mistake", ["rank 0's", "another placement"])
def test_an_optimizer_refuses_other_experts_state(mistake, experts_only, group):
    if experts_only and toy.E % SIZE:
        pytest.skip("with one expert on some ranks only, it may be an optimizer of each expert's")
    model, optimizer = trained(group, experts_only)
    loop.step(model, optimizer, 0, group)
    state, options = optimizer.state_dict(), {}
    if mistake == "rank 0's":
        state = through_a_file(state)
    else:
        options["placement"] = [it % group.size for it in range(toy.E)]
    _, fresh = trained(group, experts_only, **options)
    with pytest.raises(ValueError, match="but its saved state is that of"):
        fresh.load_state_dict(state)
    assert not fresh.state


def test_an_optimizer_resumes_from_its_own_state(group):
    ours, theirs = loop.pair(group, placement=[0] * toy.E)
    optimizer, reference = loop.adam(ours), loop.adam(theirs)
    for step in range(3):
        loop.step(ours, optimizer, step, group)
        loop.step(theirs, reference, step)
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        file.seek(0)
        (optimizer := loop.adam(ours)).load_state_dict(torch.load(file, weights_only=True))
    loop.assert_same_weights(ours, theirs)
    assert set(reference.state_dict()) == {"state", "param_groups"}
