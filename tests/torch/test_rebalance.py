"""Copies of experts in training, and ``MoE.rebalance``."""

import copy

import pytest
import torch
from mpi4py import MPI
from torch import nn

import moempi
from moempi.torch import GroupedSwiGLU, MoE, average_gradients, clip_grad_norm_
from moempi.torch._grouped_linear import lie_stacked
from tests.ranks import RANK, SIZE, several_ranks
from tests.torch import toy
from tests.torch.dense import share
from tests.torch.test_training import Recipe, wrap

pytestmark = pytest.mark.mpi

LAST = SIZE - 1
both_kinds = pytest.mark.parametrize("grouped", [True, False], ids=["grouped", "separate"])


def hot(expert):
    return torch.eye(toy.E)[expert] * 9


def adam(model):
    parts = [], []
    for name, parameter in model.named_parameters():
        parts[name.endswith(("down_proj", "bias"))].append((name, parameter))
    return torch.optim.AdamW([{"params": parts[0], "lr": 0.01}, {"params": parts[1], "lr": 0.02}])


def backward(model, step, device, group):
    x, target = toy.batch(step, device)
    mine, size = (slice(None), 1) if group is None else (share(48, group), group.size)
    loss = (model(x[mine]) - target[mine]).square().sum() * size / 48
    loss.backward()
    return loss.detach()


def train(model, device, group=None, spare_slots=None):
    """The losses, the norms and the placements. Another expert is hot in every three steps."""
    layers, optimizer = getattr(model, "module", model).layers, adam(model)
    curve, placements = [], set()

    def rebalance(step):
        for layer in layers if spare_slots else ():
            layer.rebalance(optimizer, spare_slots=spare_slots[step // 3])
            placements.add(str(layer.ep.placement))

    for step in range(12):
        for layer in layers:
            layer.bias.copy_(hot(step // 3))
        optimizer.zero_grad()
        loss = backward(model, step, device, group)
        if group is None:
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        else:
            average_gradients(model, group)
            norm, loss = clip_grad_norm_(model, 1.0, group), moempi.all_gather(loss, group).mean()
        if step == 5:  # With gradients yet to be used.
            rebalance(step)
        optimizer.step()
        if step in (2, 8, 11):
            rebalance(step)
        curve.append((float(loss), float(norm)))
    return torch.tensor(curve, dtype=torch.float64), optimizer, placements


def assert_copies_are_equal(model):
    seen = {}
    for state in MPI.COMM_WORLD.allgather({k: v.cpu() for k, v in model.state_dict().items()}):
        for name, tensor in state.items():
            assert torch.equal(seen.setdefault(name, tensor), tensor), name


def case(name, quick=False, spare_slots=(1, 2, 0, 1), **settings):
    marks = () if quick else pytest.mark.long
    return pytest.param(Recipe(**settings), spare_slots, id=name, marks=marks)


@pytest.mark.parametrize(
    ("recipe", "spare_slots"),
    [
        case("grouped", True),
        case("separate, 2 x 2", True, grouped=False, spread=2),
        case("no copies", spare_slots=(0, 0, 0, 0)),
        case("chunks, 3 + 1", chunks=2, spread=3),
        case("ddp", wrapper="ddp"),
        case("fsdp", wrapper="fsdp", grouped=False),
    ],
)
def test_rebalancing_leaves_the_curve_as_it_was(recipe, spare_slots, device, torch_world):
    group = torch_world
    reference = toy.plain(toy.model(MPI.COMM_SELF, recipe.grouped)).to(device, torch.float64)
    wanted = train(reference, device)[0]
    with group.split(group.rank // recipe.spread) as ranks:
        ours = toy.model(ranks, recipe.grouped, chunks=recipe.chunks).to(device, torch.float64)
        model = wrap(ours, recipe, group)
        found, optimizer, placements = train(model, device, group, spare_slots)
        assert len(placements) > 1 or ranks.size == 1

    torch.testing.assert_close(found, wanted, rtol=1e-8, atol=0)
    for name, tensor in ours.state_dict().items():
        torch.testing.assert_close(
            toy.full(tensor), reference.state_dict()[name], rtol=0, atol=1e-8
        )
    if recipe.wrapper != "fsdp":
        assert_copies_are_equal(ours)
    assert optimizer.state_dict()["param_groups"] == adam(model).state_dict()["param_groups"]
    assert set(optimizer.state) == set(model.parameters())
    for layer in ours.layers if recipe.grouped and ours.layers[0].ep.local_experts else ():
        assert lie_stacked([it.down_proj for it in layer.experts.children()])


def skewed(group, grouped=True, **options):
    """A layer that has seen a load in which expert 0 dominates."""
    torch.manual_seed(0)
    ep = moempi.ExpertParallel(toy.E, group, rank_invariant=True, alignment=2)
    options = {"bias": hot(0) + hot(1) / 2} | options
    layer = MoE(ep, toy.H, 2, **options) if grouped is None else toy.layer(ep, grouped, **options)
    x = toy.batch(RANK)[0]
    with torch.no_grad():
        return layer.double(), x, layer(x)


@several_ranks
@both_kinds
def test_the_load_becomes_level_and_then_nothing_moves(grouped, group):
    layer, x, wanted = skewed(group, grouped)
    old, twin, state = layer.ep, copy.deepcopy(layer), torch.random.get_rng_state()
    layer.eval().requires_grad_(False).rebalance(spare_slots=1)
    assert torch.equal(state, torch.random.get_rng_state())
    assert not any(it.training for it in layer.modules())
    assert not any(it.requires_grad for it in layer.parameters())
    batch = (new := layer.ep).dispatch(x, torch.tensor([[0, 1]] * 48), torch.ones(48, 2))
    assert (batch.counts.sum(), batch.offsets[-1] % 2) == (96, 0)
    torch.testing.assert_close(layer(x), wanted, rtol=0, atol=1e-14)
    assert twin.ep is old is not new
    assert torch.equal(twin(x), wanted)
    for _ in range(2):  # The second has no load to go by.
        layer.rebalance(spare_slots=1)
        assert layer.ep is new


class Scaled(nn.Module):
    def __init__(self, expert):
        super().__init__()
        self.linear, self.again = (linear := nn.Linear(toy.H, toy.H)), linear
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self.factor = expert + float(torch.rand(()))

    def forward(self, x):
        self.calls += 1
        return self.again(self.linear(x)) * self.factor + self.calls


@several_ranks
def test_an_expert_arrives_with_its_buffers_its_ties_and_its_settings(group):
    layer, x, _ = skewed(group, None, make_expert=Scaled)
    twin = copy.deepcopy(layer)
    layer.requires_grad_(False).rebalance(spare_slots=1)
    torch.testing.assert_close(layer(x), twin(x), rtol=0, atol=1e-13)
    assert all(it.linear is it.again for it in layer.experts.values())


@several_ranks
@pytest.mark.parametrize("fault", ["making", "another module", "memory"])
def test_a_failure_on_one_rank_loses_nothing(fault, group, monkeypatch):
    def make_expert(expert):
        if failing and fault == "making":
            raise RuntimeError("the fault")
        return nn.Linear(1, 1) if failing and fault == "another module" else toy.SwiGLU()

    def refuse(*_):
        raise MemoryError("the fault")

    failing = False
    layer, x, _ = skewed(group, None, make_expert=make_expert)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(x).sum().backward()
    average_gradients(layer, group)
    optimizer.step()
    ep, parameters = layer.ep, list(layer.parameters())
    before = copy.deepcopy((layer.state_dict(), optimizer.state_dict()["state"]))
    with monkeypatch.context() as patch:
        if (failing := RANK == LAST) and fault == "memory":
            patch.setattr("moempi.devices._torch.TorchHostArrays.result", refuse)
        with pytest.raises(
            (RuntimeError, ValueError, MemoryError), match=r"the fault|differs from"
        ):
            layer.rebalance(optimizer, spare_slots=2)
    after = layer.state_dict(), optimizer.state_dict()["state"]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert layer.ep is ep
    for held in layer.parameters(), optimizer.param_groups[0]["params"]:
        assert list(map(id, held)) == list(map(id, parameters))
    failing = False
    layer.rebalance(optimizer, spare_slots=2)
    assert layer.ep is not ep


@several_ranks
def test_gradients_that_are_still_being_summed_cannot_be_copied(group):
    layer, x, _ = skewed(group)
    layer(x).sum().backward()
    with pytest.raises(RuntimeError, match="still being summed"):
        layer.rebalance(spare_slots=1)
    wanted = {name: it.grad for name, it in layer.experts.named_parameters()}
    wanted = {name: it for part in MPI.COMM_WORLD.allgather(wanted) for name, it in part.items()}
    layer.rebalance()
    assert all(torch.equal(it.grad, wanted[name]) for name, it in layer.experts.named_parameters())


@several_ranks
def test_a_rank_that_had_no_expert_keeps_a_new_optimizers_order(group):
    def optimizer_of(model):
        dense, experts = [], []
        for name, parameter in model.named_parameters():
            (experts if name.endswith("down_proj") else dense).append((name, parameter))
        return torch.optim.SGD([{"params": dense}, {"params": [*experts, ("last", last)]}])

    model, last = toy.model(group, placement=[0] * toy.E), nn.Parameter(torch.ones(()))
    optimizer = optimizer_of(model)
    with torch.no_grad():
        model(toy.batch(RANK)[0].float())
    for layer in reversed(model.layers):
        layer.rebalance(optimizer)
        assert len(set(layer.ep.placement)) > 1
    assert optimizer.state_dict() == optimizer_of(model).state_dict()


def stepped(layer, x, group, optimizer=None):
    optimizer = optimizer or torch.optim.Adam(layer.named_parameters())
    optimizer.zero_grad()
    layer(x).sum().backward()
    average_gradients(layer, group)
    optimizer.step()
    return optimizer


@several_ranks
@both_kinds
def test_a_move_between_forward_and_backward_is_reported(grouped, group):
    layer, x, _ = skewed(group, grouped)
    loss = layer(x).sum()
    layer.rebalance()
    loss.backward()
    with pytest.raises(RuntimeError, match="between a forward pass and its backward"):
        average_gradients(layer, group)
    stepped(layer, x, group)
    assert all(it.grad is not None for it in layer.parameters())


@several_ranks
@both_kinds
def test_training_goes_on_after_a_move_in_inference_mode(grouped, group):
    layer, x, _ = skewed(group, grouped)
    optimizer = stepped(layer, x, group)
    del optimizer.param_groups[0]["param_names"][RANK:]  # as another placement's checkpoint does
    layer(x)
    optimizer.zero_grad(set_to_none=False)
    with torch.inference_mode():
        layer.rebalance(optimizer, spare_slots=1)
    stepped(layer, x, group, optimizer)
    assert not any(it.is_inference() for it in layer.parameters())
    assert len(optimizer.param_groups[0]["param_names"]) == len(list(layer.parameters()))


@several_ranks
def test_another_models_optimizer_is_refused(group):
    layer, x, _ = skewed(group)
    stepped(layer, x, group)
    with pytest.raises(ValueError, match="none of this MoE's experts"):
        layer.rebalance(torch.optim.Adam(nn.Linear(1, 1).parameters()))


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, batch):
        return batch.x * self.weight


def test_what_cannot_move_is_refused(group):
    layer = skewed(group, None, experts=Stacked())[0]
    with pytest.raises(TypeError, match=r"Stacked, which rebalance cannot .*moempi\.migrate"):
        layer.rebalance()
    with pytest.raises(TypeError, match="optimizer is of type int"):
        skewed(group)[0].rebalance(1 if RANK == LAST else None)
    with pytest.raises(ValueError, match="spare_slots is -1"):
        skewed(group)[0].rebalance(spare_slots=-1)
    one = toy.SwiGLU()
    with pytest.raises(ValueError, match="shares a parameter"):
        skewed(group, None, make_expert=lambda _: one)[0].rebalance(spare_slots=1)


@several_ranks
def test_copies_need_parameters_that_are_named_by_expert(group):
    ep = moempi.ExpertParallel(toy.E, group, placement=[[0, 1]] * toy.E)
    with pytest.raises(ValueError, match="belongs to no one expert"):
        average_gradients(MoE(ep, toy.H, 2, experts=Stacked()), group)


@several_ranks
def test_a_grouped_module_outside_a_moe_sums_its_copies(group):
    torch.manual_seed(0)
    ep = moempi.ExpertParallel(2, group, placement=[list(range(SIZE)), LAST])
    experts = GroupedSwiGLU(ep, toy.H, 4)
    for parameter in experts.parameters():
        parameter.grad = torch.full_like(parameter, SIZE * (RANK + 1.0))
    average_gradients(experts, group)
    for name, parameter in experts.named_parameters():
        assert (parameter.grad == (SIZE * (SIZE + 1) / 2 if name[0] == "0" else SIZE)).all()


@several_ranks
@pytest.mark.long
def test_a_compiled_module_follows(group):
    torch.compiler.reset()
    layer, x, wanted = skewed(group)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    compiled(x).sum().backward()
    average_gradients(layer, group)
    layer.rebalance([], spare_slots=1)
    torch.testing.assert_close(compiled(x), wanted)
    assert layer.ep.load().sum() == 96 * SIZE
