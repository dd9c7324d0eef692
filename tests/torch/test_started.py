"""The started forms give the blocking forms' results and gradients."""

import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import moempi
from moempi.comm._work import Job
from moempi.devices._arrays import Arrays
from moempi.torch import MoE, combine, dispatch, start_combine, start_dispatch

pytestmark = pytest.mark.mpi


def problem(group, device, seed):
    generator = torch.Generator().manual_seed(10 * seed + group.rank)
    x, scores = (torch.rand(5 + group.rank, n, generator=generator) for n in (8, 6))
    weights, ids = scores.topk(3)
    needs = group.rank != 1
    return x.to(device).requires_grad_(needs), ids.to(device), weights.to(device).requires_grad_()


def experts(batch):
    return batch.x.tanh() * batch.weights[:, None]


def gradients(outs, problems):
    sum((index + 1) * out.square().sum() for index, out in enumerate(outs)).backward()
    return [*outs, *(it.grad for given in problems for it in given if it.requires_grad)]


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("recompute", [False, True])
def test_a_pipeline_whose_ranks_wait_in_different_orders(group, device, fp8, recompute):
    ep = moempi.ExpertParallel(6, group)
    problems = [problem(group, device, seed) for seed in range(3)]
    batches = [dispatch(ep, *given, fp8=fp8) for given in problems]
    wanted = gradients([combine(ep, experts(it), it) for it in batches], problems)

    def wait_for(works):
        for work in works[:: 1 if group.rank % 2 else -1]:
            work.wait()
        return [work.wait() for work in works]

    def pipeline(*problems):
        batches = wait_for([start_dispatch(ep, *given, fp8=fp8) for given in problems])
        return wait_for([start_combine(ep, experts(it), it) for it in batches])

    problems = [problem(group, device, seed) for seed in range(3)]
    outs = (
        checkpoint(pipeline, *problems, use_reentrant=False) if recompute else pipeline(*problems)
    )
    for got, want in zip(gradients(outs, problems), wanted, strict=True):
        assert torch.equal(got, want)


def test_inputs_may_be_refilled_before_the_wait(group, device, monkeypatch):
    def late(job, execute):
        with gate:
            run(job, execute)

    def refilled(start, *arguments):
        copies = [it.clone() if torch.is_tensor(it) else it for it in arguments]
        with gate:
            work = start(ep, *copies)
            for it in filter(torch.is_tensor, copies):
                it.data.zero_()
        return work.wait()

    ep, given = moempi.ExpertParallel(6, group), problem(group, device, 0)
    gate, run, batch = threading.Lock(), Job.run, dispatch(ep, *given)
    monkeypatch.setattr(Job, "run", late)
    started = refilled(start_dispatch, *given)
    assert torch.equal(refilled(start_combine, started.x, started), combine(ep, batch.x, batch))


def test_a_moes_chunks_are_not_copied(group, monkeypatch):
    monkeypatch.delattr(Arrays, "snapshot")
    ep, x = moempi.ExpertParallel(6, group), problem(group, "cpu", 0)[0]
    assert MoE(ep, 8, 2, lambda _: torch.nn.Tanh(), chunks=2)(x).shape == x.shape


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_grad_mode_at_the_start_counts(group, device, mode):
    ep, given = moempi.ExpertParallel(6, group), problem(group, device, 0)
    tracked = start_dispatch(ep, *given)
    with mode():
        untracked = start_dispatch(ep, *given)
        assert tracked.wait().x.requires_grad
    assert not untracked.wait().x.requires_grad
    combine(ep, tracked.wait().x, tracked.wait()).sum().backward()
    assert torch.allclose(given[2].grad, given[0].sum(1, keepdim=True).expand(-1, 3))


@pytest.mark.parametrize("change", [{"x": None}, {"fp8": 2}, {"capcity": 1}], ids=str)
def test_a_bad_argument_raises_from_wait_on_all(group, change):
    ep, (x, ids, weights) = moempi.ExpertParallel(6, group), problem(group, "cpu", 0)
    arguments = {"x": x, "topk_idx": ids, "topk_weights": weights}
    work = start_dispatch(ep, **arguments | (change if group.rank == 0 else {}))
    with pytest.raises(TypeError, match=r"^rank 0: "):
        work.wait()


def test_an_experts_error_from_another_group_raises_on_all(group):
    """Only the first rank is in the group that fails."""
    with group.split(min(group.rank, 1)) as part:

        class Expert(torch.nn.Module):
            def forward(self, rows):
                return moempi.all_gather(rows.detach() if group.rank else "text", part)[: len(rows)]

        layer = MoE(moempi.ExpertParallel(group.size, group), 4, 1, lambda _: Expert())
        with pytest.raises(TypeError, match=r"^rank 0: rank 0: x is of type str"):
            layer(torch.ones(3, 4))


def test_the_profiler_sees_each_phase(group):
    ep = moempi.ExpertParallel(6, group)
    with torch.profiler.profile() as profile:
        batch = dispatch(ep, *problem(group, "cpu", 0))
        ep.combine(batch.x.detach(), batch.handle)
        ep.start_combine(batch.x.detach(), batch.handle).wait()
    names = {event.name for event in profile.events()}
    assert {"moempi.combine", "moempi.combine: reduce", "moempi.combine: agree"} <= names
    assert {"moempi.start_combine", "moempi.wait for combine"} <= names
    assert "moempi.dispatch in grad mode: expand" in names
