"""What the ranks should have in common is compared, and what should differ does."""

import copy

import pytest
import torch
from mpi4py import MPI
from torch import nn

import moempi
from moempi.torch import GroupedSwiGLU, MoE, average_gradients, full_state_dict
from moempi.torch._census import TURNS
from moempi.torch._fingerprint import LAG, TOLERANCE, measure
from moempi.torch._monitor import AUDIT_PERIOD
from tests.ranks import RANK, SIZE, several_ranks
from tests.torch import loop, toy
from tests.torch.dense import normal

pytestmark = pytest.mark.mpi
both_kinds = pytest.mark.parametrize("grouped", [True, False], ids=["grouped", "separate"])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_a_measure_forgives_rounding_and_nothing_more(dtype, device):
    for seed in range(20):
        weight = normal(seed, 40, 30, device=device, dtype=dtype)
        rounded = weight.clone()
        rounded.view(-1)[-8:] *= 1 + torch.finfo(dtype).eps
        size = 0.1 if dtype == torch.bfloat16 else 1e-3
        first, *others = measure([weight, rounded, weight * (1 + size), -weight, weight * 0])
        assert [bool(abs(it - first) > TOLERANCE) for it in others] == [False, True, True, True]


@several_ranks
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_clipping_by_one_ranks_norm_raises_within_a_few_steps(kind, lag, device, group):
    def train():
        for step in range(2 + lag * 2):
            optimizer.zero_grad()
            loop.loss(model, step, group).backward()
            average_gradients(model, group)
            norm = nn.utils.get_total_norm(it.grad for it in model.parameters())
            nn.utils.clip_grads_with_norm_(model.parameters(), 0.1, norm)
            optimizer.step()

    model = toy.model(group).to(device, torch.float64)
    optimizer = kind(model.parameters(), lr=1e-12)
    with pytest.raises((ValueError, RuntimeError), match=r"moempi\.torch\.clip_grad_norm_"):
        train()


@several_ranks
@pytest.mark.parametrize("part", ["", "layers.0.experts"])
def test_torchs_clipping_raises_with_nothing_changed(part, group):
    ours, theirs = loop.pair(group, False, placement=[0] * 2 + [SIZE - 1] * (toy.E - 2))
    loop.loss(ours, 0, group).backward()
    loop.loss(theirs, 0).backward()
    average_gradients(ours, group)

    def clip():
        nn.utils.clip_grad_norm_(ours.get_submodule(part).parameters(), 1e-3)
        average_gradients(ours, group)  # Where a rank with no experts hears of it.

    with pytest.raises(RuntimeError, match=r"use moempi\.torch\.clip_grad_norm_"):
        clip()
    loop.assert_same_gradients(ours.layers[0].experts, theirs.layers[0].experts)


def test_torchs_clipping_may_take_one_expert_or_none(group):
    models = loop.pair(group, False)
    for model, ranks in zip(models, (group, None), strict=True):
        loop.loss(model, 0, ranks).backward()
        if ranks:
            average_gradients(model, group)
        for part in (model.head, *model.layers[0].experts.children()):
            nn.utils.clip_grad_norm_(part.parameters(), 1e-3)
    loop.assert_same_gradients(*models)


@several_ranks
@pytest.mark.parametrize("name", ["head.weight", "layers.1.bias", "layers.1.experts.0.down_proj"])
def test_any_drift_is_named_within_a_few_averagings(name, lag, device, group):
    def average(times):
        for _ in range(times):
            average_gradients(model, group)

    model = toy.model(group, placement=[[0, 1], *[[SIZE - 1]] * 5]).to(device)
    average(3)
    if RANK == 1:
        model.state_dict()[name].add_(0.01)
    with pytest.raises(ValueError, match=f"the copies of {name} on rank 0 and rank 1 differ"):
        average(TURNS + lag)
    with pytest.raises(ValueError, match="differ"):
        average(1)


@several_ranks
def test_a_seed_for_each_rank_raises_before_the_first_step(group):
    model = toy.model(group, seed=RANK).double()
    with pytest.raises(ValueError, match=r"first\.weight .* Seed all ranks alike"):
        loop.step(model, loop.adam(model), 0, group)


def call(layer, times=1):
    device = layer.router.weight.device
    with torch.no_grad():
        for _ in range(times + LAG * (device.type == "cuda")):
            layer(torch.ones(2, toy.H, device=device))


@several_ranks
def test_copies_made_under_different_seeds_raise_in_inference(device, group):
    torch.manual_seed(RANK)
    layer = toy.layer(moempi.ExpertParallel(toy.E, group, placement=[[0, 1]] * toy.E))
    with pytest.raises(
        RuntimeError, match=r"rank 1: expert 0 of .* differs from its copy on rank 0"
    ):
        call(layer.to(device))


@several_ranks
@pytest.mark.parametrize("chunks", [1, 3])
def test_a_router_that_one_rank_changes_is_noticed(chunks, group):
    call(layer := toy.model(group, chunks=chunks).layers[0], 20)
    before = layer.router.weight.detach().clone()
    layer.router.weight.data.add_(0.01 * (RANK == 1))
    with pytest.raises(RuntimeError, match=r"rank 1: the router, .* differs from rank 0's"):
        call(layer, AUDIT_PERIOD)
    layer.router.weight.data.copy_(before)
    call(layer, AUDIT_PERIOD + 1)


def initialize(module):
    for parameter in module.parameters(recurse=False):
        nn.init.normal_(parameter)


@both_kinds
@pytest.mark.parametrize("part", ["", "layers.0.experts"])
def test_apply_gives_the_same_distinct_experts_on_any_ranks(part, grouped, group):
    def made(ranks, **options):
        model = toy.model(ranks, grouped, **options)
        model.get_submodule(part).apply(initialize)
        return model

    theirs = made(MPI.COMM_SELF)
    for placement in None, [sorted({0, it % SIZE}) for it in range(toy.E)]:
        loop.assert_same_weights(ours := made(group, placement=placement), theirs, atol=0)
        call(ours.layers[0])
    assert len({it.down_proj[0, 0].item() for it in theirs.layers[0].experts.children()}) == toy.E


class Stacked(nn.Module):
    def __init__(self, ep):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(len(ep.local_experts), toy.H))

    def forward(self, batch):
        return batch.x * self.weight.repeat_interleave(torch.from_numpy(batch.counts), 0)


def layer_of(kind, group):
    torch.manual_seed(0)
    ep = moempi.ExpertParallel(4 * SIZE, group)
    if kind == "separate":
        return MoE(ep, toy.H, 2, toy.SwiGLU)
    return MoE(ep, toy.H, 2, experts=Stacked(ep) if kind == "own" else GroupedSwiGLU(ep, toy.H, 4))


@several_ranks
@pytest.mark.parametrize("kind", ["grouped", "separate", "own"])
def test_a_loop_that_makes_ranks_experts_equal_raises(kind, lag, group):
    layer = layer_of(kind, group)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    with pytest.raises(RuntimeError, match=r"equal to rank 0's.*model\.apply"):
        call(layer, 1 + lag)
    call(layer_of(kind, group).apply(initialize), 3)


@several_ranks
@pytest.mark.parametrize("kind", ["grouped", "separate"])
@pytest.mark.parametrize("applied", [False, True])
def test_a_loop_over_one_matrix_of_each_expert_raises(kind, applied, lag, group):
    layer = layer_of(kind, group)
    for name, parameter in (layer.apply(initialize) if applied else layer).named_parameters():
        if name.endswith("down_proj"):
            nn.init.xavier_uniform_(parameter)
    with pytest.raises(RuntimeError, match="equal to rank 0's"):
        call(layer, 1 + lag)


@pytest.mark.parametrize("way", ["copied", "made", "loaded"])
def test_experts_may_start_equal_on_purpose(way, lag, group):
    torch.manual_seed(0)
    sources = [toy.SwiGLU(), toy.SwiGLU()]  # Each rank gets one of each.
    ep = moempi.ExpertParallel(2 * SIZE, group)
    make = (lambda it: copy.deepcopy(sources[it % 2])) if way == "made" else toy.SwiGLU
    layer = MoE(ep, toy.H, 2, make)
    for expert in layer.experts.values() if way == "copied" else ():
        expert.load_state_dict(sources[0].state_dict())
    if way == "loaded":
        tiles = nn.ModuleDict({f"{it}": sources[it % 2] for it in range(2 * SIZE)})
        layer.load_state_dict(layer.state_dict() | tiles.state_dict(prefix="experts."))
    layer = copy.deepcopy(layer.bfloat16()).double()
    optimizer = loop.adam(layer)
    for step in range(5):
        loop.step(layer, optimizer, step, group)
    whole = MPI.COMM_WORLD.bcast(full_state_dict(layer))
    assert not torch.equal(whole["experts.0.down_proj"], whole["experts.1.down_proj"])


@several_ranks
def test_a_trained_copy_beside_idle_equal_experts_raises_no_alarm(group):
    torch.manual_seed(0)
    source, placement = toy.SwiGLU(), [list(range(SIZE)), *([it] for it in range(SIZE))]
    ep = moempi.ExpertParallel(SIZE + 1, group, placement=placement)
    bias = 9.0 * (torch.arange(SIZE + 1) == 0)
    layer = MoE(ep, toy.H, 1, lambda _: copy.deepcopy(source), bias=bias).double()
    optimizer = loop.adam(layer)
    for step in range(3):
        loop.step(layer, optimizer, step, group)
    assert not torch.allclose(*(it.down_proj for it in layer.experts.children()), rtol=0.01)


def test_frozen_and_unused_parameters_and_two_models_raise_no_alarm(group):
    pairs = loop.pair(group), loop.pair(group, False)
    for ours, theirs in pairs:
        for model in ours, theirs:
            model.layers[0].requires_grad_(False)
            model.unused = nn.Parameter(torch.ones(3))
    optimizers = {model: loop.adam(model) for both in pairs for model in both}
    for step in range(6):
        for ours, theirs in pairs:
            for model, ranks in (ours, group), (theirs, None):
                model.layers[0].experts.requires_grad_(step > 2)
                model.zero_grad()
                loop.loss(model, step, ranks).backward()
        for ours, theirs in pairs:  # While the other's gradients are still sums.
            average_gradients(ours, group)
            optimizers[ours].step(), optimizers[theirs].step()
    for both in pairs:
        loop.assert_same_weights(*both)


@several_ranks
@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize("what", ["call", "rebalance", "update_bias"])
def test_modules_on_one_ep_in_different_orders_raise(what, copies, group):
    layers = toy.model(group).layers
    if copies:
        layers = [layers[0], copy.deepcopy(layers[0])]
    for layer in layers:
        call(layer)
    before = [layer.ep for layer in layers]
    act = {"call": call, "rebalance": MoE.rebalance}.get(what, lambda it: it.update_bias(1, group))
    with pytest.raises(ValueError, match=r"the module is the group's MoE number \d, but"):
        act(layers[RANK == 1])
    assert [layer.ep for layer in layers] == before


@several_ranks
def test_running_statistics_cannot_have_copies(group):
    def make(placement):
        torch.manual_seed(0)
        ep = moempi.ExpertParallel(2, group, placement=placement)
        return MoE(ep, toy.H, 2, lambda _: nn.BatchNorm1d(toy.H))

    def run(layer):
        for step in range(3):
            layer(toy.batch(step + RANK)[0].float())

    with pytest.raises(RuntimeError, match=r"running statistics do, cannot have copies"):
        run(make([[0, 1]] * 2))
    run(layer := make([0, 0]))
    layer.rebalance()
    run(layer)
    run(layer := make([0, 0]))
    layer._monitor.rows[0] *= 99
    with pytest.raises(ValueError, match="expert 0 has running statistics"):
        layer.rebalance(spare_slots=1)
