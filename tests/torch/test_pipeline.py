"""``MoE``'s chunks, its overlap, and the rounds that a step takes."""

import threading

import pytest
import torch
from mpi4py import MPI
from torch import nn

import moempi
from moempi.comm._state import GroupState
from moempi.parallel._dispatch import Dispatch
from moempi.torch import MoE, _dispatch, average_gradients
from tests.ranks import SIZE, make_group
from tests.torch import dense, toy
from tests.torch.dense import assert_gradient, normal, share
from tests.torch.toy import E, H, K

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize("frozen", ["nothing", "x", "x and router"])
@pytest.mark.parametrize(("chunks", "tokens"), [(4, 3), (3, 900)])
def test_chunks_give_the_dense_result(chunks, tokens, frozen, device, group):
    ours = toy.model(group, chunks=chunks).layers[0].to(device, torch.float64)
    theirs = toy.plain(toy.model(MPI.COMM_SELF).layers[0]).to(device, torch.float64)
    part, whole = share(tokens, group), normal(0, tokens, H, device=device)
    x = whole[part].clone().requires_grad_(frozen == "nothing")
    for layer in (ours, theirs):
        layer.router.requires_grad_("router" not in frozen)
    out, wanted = ours(x), theirs(whole.requires_grad_(x.requires_grad))
    for last in (False, True):
        (group.size * out.square().sum() + ours.aux_loss).backward(retain_graph=not last)
    (2 * (wanted.square().sum() + theirs.aux_loss)).backward()
    average_gradients(ours, group)
    torch.testing.assert_close(out, wanted[part])
    for name, parameter in ours.named_parameters():
        assert_gradient(parameter, theirs.get_parameter(name))
    if x.requires_grad:
        x.grad /= group.size
    assert_gradient(x, whole, part)


class Weighing(nn.Module):
    """Ranks differ in whether they use the rows, or their weights."""

    def __init__(self, rank):
        super().__init__()
        self.rank = rank

    def forward(self, batch):
        return [batch.x * batch.weights[:, None], torch.ones_like(batch.x), batch.x][self.rank % 3]


def test_chunks_give_one_pieces_gradients_whatever_the_experts_use(group):
    def step(chunks):
        torch.manual_seed(0)
        layer = MoE(ep, H, K, experts=Weighing(group.rank), chunks=chunks).double()
        x = normal(group.rank, 9, H).requires_grad_()
        return torch.autograd.grad(layer(x).square().sum(), [x, layer.router.weight])

    ep = moempi.ExpertParallel(E, group)
    torch.testing.assert_close(step(3), step(1))


def test_transfers_are_under_way_while_the_experts_work_in_both_passes(group, monkeypatch):
    def start(state, operation, *rest, real=GroupState.start):
        events.append(operation.removesuffix(" in grad mode"))
        return real(state, operation, *rest)

    def note(module, name):
        module.register_forward_hook(lambda _, __, out: seen(name, out))

    def seen(name, out):
        events.append(name)
        out.register_hook(lambda _: events.append(f"{name}_backward"))

    events, layer = [], toy.model(group, chunks=2).layers[0]
    note(layer.experts, "experts")
    note(layer.shared_expert, "shared")
    monkeypatch.setattr(GroupState, "start", start)
    layer(normal(0, 9, H).float().requires_grad_()).sum().backward()
    forward = ["dispatch", "dispatch", "experts", "combine", "experts", "combine"]
    forward.insert(2 if len(group._state.topology.nodes) > 1 else 0, "shared")
    backward = ["combine", "combine", "experts", "dispatch", "experts", "dispatch", "shared"]
    if layer.ep.local_experts:
        assert events == [*forward, *(f"{it}_backward" for it in backward)]
    assert events.count("dispatch_backward") == 2


@pytest.mark.mpi(min_size=2)
def test_the_shared_expert_runs_while_the_tokens_travel(monkeypatch):
    def run(task, call, real=Dispatch.run):
        if not running.wait(60):
            raise TimeoutError("the dispatch did not overlap the shared expert")
        return real(task, call)

    with make_group("auto", range(SIZE)) as group:
        running, layer = threading.Event(), toy.model(group).layers[0]
        layer.shared_expert.register_forward_hook(lambda *_: running.set())
        monkeypatch.setattr(Dispatch, "run", run)
        x = normal(0, 9, H).float()
        torch.testing.assert_close(layer(x), toy.plain(toy.model(MPI.COMM_SELF).layers[0])(x))


@pytest.mark.parametrize("where", ["shared", 0, 1, 2, "each elsewhere", "dispatch", "backward"])
def test_an_error_in_a_pipeline_raises_on_all_and_leaves_the_group_usable(
    where, group, monkeypatch
):
    def fail(place):
        mine = group.rank % 3 if where == "each elsewhere" else where
        if armed and place == mine and (where == "each elsewhere" or group.rank == 0):
            raise ValueError("on purpose")

    def counted(real, place):
        def call(*arguments):
            calls.append(place)
            fail(place if calls.count(place) == 2 else None)
            return real(*arguments)

        return call

    def experts(*_):
        calls.append("experts")
        fail(calls.count("experts") - 1)

    armed, calls, layer = [], [], toy.model(group, chunks=3).layers[0]
    x = normal(group.rank, 9, H).float().requires_grad_()
    wanted = torch.autograd.grad(layer(x).sum(), x)
    layer.shared_expert.register_forward_hook(lambda *_: fail("shared"))
    layer.experts.register_forward_hook(experts)
    monkeypatch.setattr(_dispatch.Request, "task", counted(_dispatch.Request.task, "dispatch"))
    monkeypatch.setattr(_dispatch.Arrived, "task", counted(_dispatch.Arrived.task, "backward"))
    armed.append(True)
    with pytest.raises(ValueError, match="rank 0: on purpose"):
        layer(x).sum().backward()
    armed.clear()
    assert torch.equal(torch.autograd.grad(layer(x).sum(), x)[0], wanted[0])


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("transport", ["auto", "mpi"])
@pytest.mark.parametrize(("tokens", "experts"), [(5, 6), (300, 6), (300, 2100)])
def test_a_step_takes_six_rounds_and_the_loss_none(tokens, experts, transport):
    def rounds(step):
        step()  # Buffers and headers grow.
        before = channel.rounds
        step()
        return channel.rounds - before

    def train():
        (layer(x).sum() + layer.aux_loss).backward()
        average_gradients(layer, group)

    with moempi.Group(transport=transport, timeout=120, abort_on_error=False) as group:
        ep, channel = moempi.ExpertParallel(experts, group), group._state.channel
        layer = MoE(ep, H, K, experts=Weighing(2)).double()
        x = normal(0, tokens, H).requires_grad_()
        ids, weights, scores = dense.gate(layer.router(x).detach(), K)
        with torch.no_grad():
            plain = rounds(lambda: ep.combine((it := ep.dispatch(x, ids, weights)).x, it.handle))
            assert rounds(lambda: layer(x)) == plain
        torch.testing.assert_close(layer.aux_loss, dense.balancing_loss(ids, scores))
        if experts == 6:
            assert rounds(train) == 6
