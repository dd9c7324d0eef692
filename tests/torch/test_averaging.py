"""However and whenever gradients are averaged, a step is one process's, or it raises."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import moempi
from moempi.torch import (
    GroupedSwiGLU,
    MoE,
    average_gradients,
    clip_grad_norm_,
    combine,
    dispatch,
    expert_parameters,
    topk_gate,
)
from tests.ranks import SIZE, several_ranks
from tests.torch import dense, loop, toy

pytestmark = pytest.mark.mpi

COPIES = [list(range(SIZE)), *([it % SIZE] for it in range(1, toy.E))]
layouts = pytest.mark.parametrize(
    ("spread", "placement"), [(99, None), (99, COPIES), (2, None)], ids=["plain", "copies", "2 x 2"]
)


@layouts
@pytest.mark.parametrize("times", [(1,) * 8, (0, 2, 0, 1)], ids=["every time", "at random"])
def test_averaging_may_follow_any_micro_batch(times, spread, placement, device, group):
    with group.split(group.rank // spread) as ranks:
        ours, theirs = loop.pair(ranks, device=device, placement=placement)
        for set_to_none in (False, True):
            for index, count in enumerate(times):
                loop.loss(ours, index, group).backward()
                loop.loss(theirs, index).backward()
                for _ in range(count):
                    average_gradients(ours, group)
            loop.assert_same_gradients(ours, theirs)
            ours.zero_grad(set_to_none), theirs.zero_grad()


@several_ranks
def test_a_mean_over_some_ranks_becomes_one_over_all(group):
    with group.split(group.rank // 2) as ranks:
        ours, theirs = loop.pair(ranks)
        loop.loss(ours, 0, group).backward()
        average_gradients(ours, ranks)
        average_gradients(ours, group)
    loop.loss(theirs, 0).backward()
    loop.assert_same_gradients(ours, theirs)


class Checkpointed(toy.Model):
    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = x + checkpoint(layer, x, use_reentrant=self.reentrant)
        return self.head(x)


@pytest.mark.parametrize(
    "way",
    [
        "plain",
        "reentrant",
        pytest.param("recomputed", marks=pytest.mark.long),
        pytest.param("compiled", marks=pytest.mark.long),
    ],
)
@layouts
def test_ddp_alone_averages_the_experts_too(way, spread, placement, torch_world):
    with torch_world.split(torch_world.rank // spread) as ranks:
        ours, theirs = loop.pair(ranks, placement=placement)
        if way == "compiled":
            torch.compiler.reset()
            for layer in ours.layers:
                layer.compile(backend="aot_eager", fullgraph=True)
        elif way != "plain":
            ours.__class__, ours.reentrant = Checkpointed, way == "reentrant"
        for model, group in (loop.under_ddp(ours), torch_world), (theirs, None):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            for step in range(3):
                optimizer.zero_grad()
                for index in range(3):
                    with loop.no_sync(model, index == 0):
                        loop.loss(model, 3 * step + index, group).backward()
                optimizer.step()
    loop.assert_same_weights(ours, theirs)


@several_ranks
@pytest.mark.parametrize("way", ["nothing", "fsdp", "closure", "one more pass"])
def test_a_step_with_sums_raises_and_changes_nothing(way, torch_world):
    group, (ours, theirs) = torch_world, loop.pair(torch_world)
    experts = expert_parameters(ours)
    if way == "fsdp":
        fully_shard(ours, mesh=init_device_mesh("cpu", (SIZE,)), ignored_params=experts)
    optimizer = torch.optim.SGD(experts, lr=0.1)
    if way == "one more pass":
        loop.loss(ours, 0, group).backward()
        average_gradients(ours, group)

    def backward():
        loop.loss(ours, 0, group).backward()

    arguments = [backward] if way == "closure" else backward() or []
    with pytest.raises(RuntimeError, match=r"call moempi\.torch\.average_gradients"):
        optimizer.step(*arguments)
    with pytest.raises(RuntimeError, match="before clipping"):
        clip_grad_norm_(ours, 1.0, group)
    loop.assert_same_weights(ours, theirs, atol=0)
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    optimizer.step(closure=lambda: (backward(), average_gradients(ours, group)))


@several_ranks
@pytest.mark.parametrize("kind", ["zero", "lbfgs"])
def test_optimizers_that_mix_parameters_up_are_refused(kind, torch_world):
    def make(parameters):
        if kind == "lbfgs":
            return torch.optim.LBFGS(parameters)
        return ZeroRedundancyOptimizer(list(parameters), torch.optim.SGD, lr=0.1)

    def closure():
        (loss := loop.loss(ours, 0, torch_world)).backward()
        average_gradients(ours, torch_world)
        return loss

    ours, theirs = loop.pair(torch_world)
    with pytest.raises(TypeError, match="another kind of optimizer"):
        make(ours.parameters()).step(closure)
    loop.assert_same_weights(ours, theirs, atol=0)


@several_ranks
@pytest.mark.long
def test_zero_may_have_the_dense_parameters(torch_world):
    ours, theirs = loop.pair(torch_world)
    experts = expert_parameters(ours)
    rest = [it for it in ours.parameters() if it not in experts]
    zero = ZeroRedundancyOptimizer(rest, torch.optim.AdamW, lr=0.01)
    own, reference = torch.optim.AdamW(experts, lr=0.01), loop.adam(theirs)
    for step in range(3):
        zero.zero_grad()
        loop.step(ours, own, step, torch_world)
        zero.step()
        loop.step(theirs, reference, step)
    loop.assert_same_weights(ours, theirs)


class Own(nn.Module):
    """A layer as the manual writes it. ``kind`` says which experts a rank has, under what names."""

    def __init__(self, ep, kind, mark=None):
        super().__init__()
        torch.manual_seed(0)
        self.ep, self.router = ep, nn.Linear(toy.H, 2 * SIZE, bias=False)
        every = [nn.Linear(toy.H, toy.H) for _ in range(2 * SIZE)]
        own = ep.local_experts if ep else []
        chosen = {
            "all": dict(enumerate(every)),
            "by id": {it: every[it] for it in own},
            "by place": {place: every[it] for place, it in enumerate(own)},
            "equal seeds": dict(enumerate(every[:2])),
        }[kind]
        self.experts = nn.ModuleDict({str(key): it for key, it in chosen.items()})
        self.first = own[0] if kind in ("by place", "equal seeds") else 0
        for parameter in self.experts.parameters() if mark is not None else ():
            parameter.allreduce = mark
        self.double()

    def forward(self, x):
        if self.ep is None:
            ids, weights, _ = dense.gate(self.router(x), 2)
            return dense.layer(x, ids, weights, self.experts.values())[:, :1]
        batch = dispatch(self.ep, x, *topk_gate(self.router(x), k=2)[:2])
        y = torch.zeros_like(batch.x)
        for expert, rows in batch.segments():
            y[rows] = self.experts[str(expert - self.first)](batch.x[rows])
        return combine(self.ep, y, batch)[:, :1]


@pytest.mark.parametrize(
    ("kind", "mark", "wrapped"),
    [("all", None, False), ("by id", False, False), ("by id", False, True)],
)
def test_experts_of_ones_own_are_trained_rightly(kind, mark, wrapped, torch_world):
    ours, theirs = Own(moempi.ExpertParallel(2 * SIZE, torch_world), kind, mark), Own(None, "all")
    model = loop.under_ddp(ours) if wrapped else ours
    for index in range(2):
        loop.loss(model, index, torch_world).backward()
        loop.loss(theirs, index).backward()
        if not wrapped:
            average_gradients(ours, torch_world)
    loop.assert_same_gradients(ours, theirs)


@several_ranks
@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("kind", ["by place", "equal seeds"])
def test_unmarked_experts_raise(kind, wrapped, torch_world):
    def train():
        loop.loss(model, 0, torch_world).backward()
        average_gradients(model, torch_world)

    model = Own(moempi.ExpertParallel(2 * SIZE, torch_world), kind)
    model = DistributedDataParallel(model) if wrapped else model
    with pytest.raises(ValueError, match="set its attribute allreduce to False"):
        train()


@several_ranks
def test_marked_experts_raise_under_ddp_and_with_no_averaging(torch_world):
    ep = moempi.ExpertParallel(2 * SIZE, torch_world)
    with pytest.raises(RuntimeError, match="has overwritten experts"):
        loop.loss(DistributedDataParallel(Own(ep, "by place", False)), 0, torch_world)
    loop.loss(model := Own(ep, "by id", False), 0, torch_world).backward()
    with pytest.raises(RuntimeError, match="still sums"):
        loop.adam(model).step()


@several_ranks
def test_grouped_experts_in_a_layer_of_ones_own_must_be_averaged(group):
    experts = GroupedSwiGLU(ep := moempi.ExpertParallel(toy.E, group), toy.H, 4).double()
    batch = dispatch(ep, x := toy.batch(0)[0], *topk_gate(x[:, : toy.E], 2)[:2])
    combine(ep, experts(batch), batch).sum().backward()
    with pytest.raises(RuntimeError, match="still sums"):
        loop.adam(experts).step()


def test_a_module_that_all_experts_share_is_replicated(group):
    def make(ranks):
        torch.manual_seed(0)
        common, ep = nn.Linear(toy.H, toy.H), moempi.ExpertParallel(2 * SIZE, ranks)
        return MoE(ep, toy.H, 2, lambda _: nn.Sequential(toy.SwiGLU(), common)).double()

    with group.split(group.rank) as alone:
        ours, theirs = make(group), make(alone)
        for model, ranks in (ours, group), (theirs, None):
            optimizer = loop.adam(model)
            for step in range(2):
                loop.step(model, optimizer, step, ranks)
    loop.assert_same_weights(ours, theirs)
