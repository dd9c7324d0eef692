"""What points at an expert, and all that it holds, follows it through ``rebalance``."""

import copy
import gc
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import moempi
from moempi.torch import MoE, average_gradients
from tests.ranks import RANK, SIZE
from tests.torch import loop, toy
from tests.torch.test_compile import CountGraphs
from tests.torch.test_rebalance import both_kinds, hot, skewed

pytestmark = pytest.mark.mpi(min_size=2)


def layers_of(model):
    return [it for it in model.modules() if isinstance(it, MoE)]


def heat(model, expert):
    for layer in model.layers:
        layer.bias.copy_(hot(expert) + hot((expert + 1) % toy.E) / 2)


@both_kinds
@pytest.mark.parametrize("making", ["AveragedModel", "loaded", "by position"])
def test_optimizers_and_averages_follow_unasked(making, grouped, group):
    ours, theirs = loop.pair(group, grouped)
    averages, placements = [], set()
    for model, ranks in (ours, group), (theirs, None):
        average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
        if making != "AveragedModel" and ranks:  # The first update copies by position.
            average.module = toy.model(group, grouped, seed=1).double()
        if making == "loaded":
            average.module.load_state_dict(model.state_dict())
        optimizer = loop.adam(model)
        for step in range(4):
            heat(model, 2 * step % toy.E)
            loop.step(model, optimizer, step, ranks)
            average.update_parameters(model)
            for layer in layers_of(model) + layers_of(average):
                layer.rebalance(spare_slots=1)
                placements.add(str(layer.ep.placement))
        averages.append(average)
    assert len(placements) > 1
    loop.assert_same_weights(ours, theirs)
    loop.assert_same_weights(*averages)
    torch.testing.assert_close(*(it(toy.batch(9)[0]) for it in averages))


def test_copies_that_are_trained_keep_placements_of_their_own(group):
    first = skewed(group)[0]
    model = nn.Sequential(first, second := copy.deepcopy(first))
    old, optimizer = first.ep, loop.adam(model)
    first.rebalance(spare_slots=1)
    assert second.ep is old is not first.ep
    second.rebalance()
    assert second.ep.placement != first.ep.placement
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))


def test_an_optimizer_that_awaits_the_collector_on_one_rank_is_no_obstacle(group):
    layer = skewed(group)[0]
    if RANK == 1:
        dropped = loop.adam(layer)
        dropped.cycle = dropped
        del dropped
    old = layer.ep
    layer.rebalance()
    assert layer.ep is not old


def test_experts_that_something_unseen_trains_do_not_move(group):
    layer, x, _ = skewed(group)
    layer(x).sum().backward()
    average_gradients(layer, group)
    with pytest.raises(RuntimeError, match=r"by no torch\.optim\.Optimizer"):
        layer.rebalance()
    old = layer.ep
    layer.rebalance([])
    assert layer.ep is not old


def test_copies_stay_unless_they_are_told_to_go(group):
    def rebalanced(**options):
        with torch.no_grad():
            layer(x)
        layer.rebalance(**options)
        return np.size(np.concatenate([np.ravel(it) for it in layer.ep.placement])) > toy.E

    layer, x, _ = skewed(group, bias=hot(0))
    assert [rebalanced(spare_slots=1), rebalanced()] == [True, True]
    torch.manual_seed(0)  # As after a restart.
    ep = moempi.ExpertParallel(toy.E, group, placement=layer.ep.placement)
    layer = toy.layer(ep, bias=hot(0)).double()
    assert [rebalanced(), rebalanced(spare_slots=0), rebalanced()] == [True, False, False]


class Stateful(nn.Module):
    """It holds state in every way that can travel."""

    def __init__(self, expert):
        super().__init__()
        self.linear, self.dropout = nn.Linear(toy.H, toy.H), nn.Dropout(0.0)
        self.register_buffer("hidden", torch.zeros(()), persistent=False)
        self.drawn, self.tensor, self.table, self._extra = random.random(), torch.ones(()), {}, 0
        self.linear.register_forward_hook(lambda _, __, out: out + self.linear.bias)

    def get_extra_state(self):
        return {"extra": self._extra}

    def set_extra_state(self, state):
        self._extra = state["extra"]

    def forward(self, x):
        total = (
            self.hidden + self.drawn + self.tensor + sum(self.table.get("list", [])) + self._extra
        )
        return self.dropout(self.linear(x)) + total


def test_an_experts_state_follows_it(group):
    layer, x, _ = skewed(group, None, make_expert=Stateful)
    for name, expert in layer.experts.items():
        expert.linear.bias.data += 1
        expert.hidden += int(name)
        expert.tensor, expert._extra, expert.dropout.p = expert.tensor * 3, 5, float(name == "1")
        expert.table["list"] = [1, torch.tensor(2.0)]
        expert.linear.weight.no_decay = True
    wanted, old = layer(x), layer.ep
    layer.rebalance(spare_slots=1)
    assert layer.ep is not old
    torch.testing.assert_close(layer(x), wanted, rtol=0, atol=1e-12)
    assert all(it.linear.weight.no_decay for it in layer.experts.values())


class Settings:
    rate = 1

    def __init__(self):
        self.scale = 1


def with_objects(expert):
    module = nn.Sequential(nn.Linear(toy.H, toy.H), nn.ReLU())
    module.settings, module.array, module.generator = Settings(), np.zeros(2), torch.Generator()
    return module


CHANGES = {
    "forward hook": lambda it: it.register_forward_hook(lambda _, __, out: 2 * out),
    "pre-hook": lambda it: it[0].register_forward_pre_hook(lambda *_: None),
    "backward hook": lambda it: it.register_full_backward_hook(lambda *_: None),
    "gradient hook": lambda it: it[0].weight.register_hook(lambda grad: 2 * grad),
    "forward": lambda it: setattr(it, "forward", torch.tanh),
    "another class": lambda it: it.add_module("1", nn.Tanh()),
    "parametrization": lambda it: nn.utils.parametrizations.weight_norm(it[0]),
    "object": lambda it: setattr(it.settings, "scale", 2),
    "array": lambda it: it.array.fill(1),
    "generator": lambda it: torch.rand(1, generator=it.generator),
}


@pytest.mark.parametrize("change", CHANGES)
def test_state_that_cannot_follow_raises(change, group):
    layer, x, _ = skewed(group, None, make_expert=with_objects)
    layer(x).sum().backward()
    layer.zero_grad()
    copy.deepcopy(layer).requires_grad_(False).rebalance()
    for expert in layer.experts.values():
        CHANGES[change](expert)
    old = layer.ep
    with pytest.raises(ValueError, match="differs from what make_expert makes"):
        layer.rebalance()
    assert layer.ep is old


def test_experts_that_two_modules_share_do_not_move(group):
    experts = [toy.SwiGLU() for _ in range(toy.E)]
    first, _second = (skewed(group, None, make_expert=experts.__getitem__)[0] for _ in range(2))
    with pytest.raises(ValueError, match="shares a parameter"):
        first.rebalance()


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.long)])
def test_compiled_layers_go_on_working(whole, group):
    torch.compiler.reset()
    torch.manual_seed(0)
    ep, graphs = moempi.ExpertParallel(8 * SIZE, group), CountGraphs()
    biases = [9 * (torch.randperm(8 * SIZE) < 2) + 0.0 for _ in range(12)]
    layers = [toy.layer(ep, bias=it, shared_expert=None) for it in biases[: 2 if whole else 12]]
    model, x = nn.Sequential(*layers), toy.batch(RANK)[0].float()
    for it in [model] if whole else layers:
        it.compile(backend=graphs, fullgraph=True)
    with (
        torch.no_grad(),
        torch._dynamo.config.patch(cache_size_limit=1, accumulated_cache_size_limit=1),
    ):
        wanted = model(x)
        for spare_slots in (0, 2, 1):
            for layer in layers:
                layer.rebalance(spare_slots=spare_slots)
            torch.testing.assert_close(model(x), wanted)
    assert len({str(it.ep.placement) for it in layers}) > 1
    assert graphs.count <= 4


def test_a_layer_is_rebalanced_without_a_walk_through_the_others(group, monkeypatch):
    def visited(depth):
        torch.manual_seed(0)
        ep = moempi.ExpertParallel(toy.E, group)
        model = nn.Sequential(*(toy.layer(ep, bias=hot(0) + hot(1)) for _ in range(depth)))
        loop.step(model.double(), optimizer := loop.adam(model), 0, group)
        gc.collect()  # Or other tests' modules would be looked at, as possible followers.
        seen.clear()
        model[-1].rebalance(optimizer)
        assert model[-1].ep is not ep
        return len(seen)

    seen, real = [], nn.Module.named_modules
    monkeypatch.setattr(nn.Module, "named_modules", lambda *a, **k: seen.append(0) or real(*a, **k))
    assert visited(2) == visited(6)
