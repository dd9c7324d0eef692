"""Dispatch and combine under autograd, against a dense model of all ranks' tokens."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import moempi
from moempi.torch import combine, dispatch
from tests.torch import dense
from tests.torch.dense import assert_gradient, normal, share

pytestmark = pytest.mark.mpi

T, H, E, K = 14, 3, 5, 2


def problem(device, part=slice(None)):
    """The same on every rank. No token names the last expert, and token 0 has an empty slot."""
    ids = normal(0, T, E - 1).topk(K).indices.to(device)
    ids[0, 0] = -1
    x, weights, target = (normal(n, T, w, device=device)[part] for n, w in enumerate([H, K, H], 1))
    return SimpleNamespace(
        x=x.requires_grad_(),
        ids=ids[part],
        weights=weights.requires_grad_(),
        target=target,
        matrices=normal(4, E, H, H, device=device).requires_grad_(),
    )


def setting(device, group, **options):
    """With 4 ranks, rank 1 has no tokens, rank 2 gets no rows, and rank 3 has no experts."""
    placement = [rank % group.size for rank in (0, 1, 0, 1, 2)]
    ep = moempi.ExpertParallel(E, group, placement=placement, **options)
    return ep, problem(device, share(T, group)), problem(device)


def spread(ep, it, x, weighing="combine", **options):
    """An expert with no rows adds nothing to the graph, so the ranks' graphs differ."""
    batch = dispatch(ep, x, it.ids, it.weights, **options)
    y = torch.zeros_like(batch.x)
    for expert, rows in batch.segments():
        if rows.stop > rows.start:
            y[rows] = (batch.x[rows] @ it.matrices[expert]).tanh()
            if weighing in ("experts", "both"):
                y[rows] *= batch.weights[rows, None]
    return combine(ep, y, batch, weighted=weighing in ("combine", "both"))


def plain(it, x, weighing="combine", **options):
    power = {"neither": 0, "combine": 1, "experts": 1, "both": 2}[weighing]
    experts = [lambda x, matrix=matrix: (x @ matrix).tanh() for matrix in it.matrices]
    return dense.layer(
        x, dense.after_drops(it.ids, it.weights, **options), it.weights**power, experts
    )


def compare(ep, group, ours, theirs, out, wanted):
    part = share(T, group)
    torch.testing.assert_close(out, wanted[part])
    (out * ours.target).sum().backward()
    (wanted * theirs.target).sum().backward()
    for name in ("x", "weights"):
        if getattr(ours, name).requires_grad:
            assert_gradient(getattr(ours, name), getattr(theirs, name), part)
    if ours.matrices.requires_grad:
        theirs.matrices.grad[[e for e in range(E) if e not in ep.local_experts]] = 0
        assert_gradient(ours.matrices, theirs.matrices)


@pytest.mark.parametrize("weighing", ["combine", "experts", "both", "neither"])
@pytest.mark.parametrize(
    ("layout", "drops"),
    [
        ({}, {}),
        ({"alignment": 4}, {"capacity": 5}),
        ({"alignment": 3, "rank_invariant": True}, {"capacity": 5, "drop": "weight"}),
        ({}, {"capacity": 0}),
    ],
    ids=["plain", "padded", "invariant", "all dropped"],
)
def test_gradients_match_the_dense_model(weighing, layout, drops, device, group):
    ep, ours, theirs = setting(device, group, **layout)
    out = spread(ep, ours, ours.x, weighing, **drops)
    compare(ep, group, ours, theirs, out, plain(theirs, theirs.x, weighing, **drops))


@pytest.mark.parametrize("weighing", ["combine", "experts"])
@pytest.mark.parametrize("name", ["x", "weights", "matrices"])
def test_one_input_on_one_rank_may_be_all_that_needs_gradients(name, weighing, device, group):
    ep, ours, theirs = setting(device, group)
    for other in ("x", "weights", "matrices"):
        getattr(ours, other).requires_grad_(other == name and group.rank == 0)
    out = spread(ep, ours, ours.x, weighing)
    compare(ep, group, ours, theirs, out, plain(theirs, theirs.x, weighing))


def test_y_need_not_depend_on_the_rows(device, group):
    ep, ours, _ = setting(device, group)
    batch = dispatch(ep, ours.x, ours.ids, ours.weights)
    combine(ep, torch.ones_like(batch.x), batch).sum().backward()
    assert ours.x.grad is None
    assert torch.equal(ours.weights.grad, H * (ours.ids >= 0).double())


def test_rows_may_be_changed_in_place_and_combined_twice(device, group):
    ep, ours, _ = setting(device, group)
    batch = dispatch(ep, ours.x, ours.ids, ours.weights)
    outs = [combine(ep, batch.x.mul_(2), batch, weighted=False) for _ in range(2)]
    outs[0].add_(outs[1]).sum().backward()
    assert torch.equal(
        ours.x.grad, 6.0 * (ours.ids >= 0).sum(1, keepdim=True).expand(-1, H).double()
    )


WRAPPERS = {
    "plain": lambda function, x: function(x),
    "checkpoint": lambda function, x: checkpoint(function, x, use_reentrant=False),
    "reentrant": lambda function, x: checkpoint(function, x, use_reentrant=True),
}


@pytest.mark.parametrize("weighing", ["combine", "experts"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_layers_in_series_and_side_by_side(wrapper, weighing, device, group):
    def network(layer, wrap):
        def block(x):
            return x + layer(layer(x)) + layer(2 * x)

        return lambda x: wrap(block, wrap(layer, x))

    ep, ours, theirs = setting(device, group)
    out = network(lambda x: spread(ep, ours, x, weighing), WRAPPERS[wrapper])(ours.x)
    wanted = network(lambda x: plain(theirs, x, weighing), WRAPPERS["plain"])(theirs.x)
    compare(ep, group, ours, theirs, out, wanted)


def test_a_checkpoint_may_end_between_dispatch_and_combine(device, group):
    def first_half(x):
        batch = dispatch(ep, x, ours.ids, ours.weights)
        return batch, batch.x.tanh() if len(batch.x) else batch.x

    ep, ours, theirs = setting(device, group)
    batch, y = checkpoint(first_half, ours.x, use_reentrant=False)
    combine(ep, y, batch).sum().backward()
    dense.layer(theirs.x, theirs.ids, theirs.weights, [torch.tanh] * E).sum().backward()
    assert_gradient(ours.x, theirs.x, share(T, group))


def test_a_retained_graph_runs_again_and_a_freed_one_raises(device, group):
    ep, ours, _ = setting(device, group)
    out = spread(ep, ours, ours.x)
    first = torch.autograd.grad(out, ours.x, ours.target, retain_graph=True)
    assert torch.equal(*first, *torch.autograd.grad(out, ours.x, ours.target))
    with pytest.raises(RuntimeError, match="a second time"):
        out.backward(ours.target)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
def test_no_graph_is_built_where_none_is_needed(mode, device, group):
    ep, ours, _ = setting(device, group)
    wanted = spread(ep, ours, ours.x)
    for tensor in (ours.x, ours.weights, ours.matrices):
        tensor.requires_grad_(mode is not contextlib.nullcontext)
    with mode():
        out = spread(ep, ours, ours.x)
    assert not out.requires_grad
    assert torch.equal(out, wanted)


def test_leading_axes_and_numpy_routing(group):
    ep, x = moempi.ExpertParallel(E, group), normal(0, 2, 3, H).requires_grad_()
    ids, weights = normal(1, 2, 3, E).topk(K).indices, normal(2, 2, 3, K)
    batch = dispatch(ep, x, ids.numpy(), weights.numpy())
    assert not batch.weights.requires_grad
    combine(ep, batch.x, batch).sum().backward()
    torch.testing.assert_close(x.grad, weights.sum(-1, keepdim=True).expand_as(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_fp8_rounds_the_rows_and_passes_gradients_through(dtype, device, group):
    ep, ours, _ = setting(device, group, alignment=4)
    x = normal(group.rank, len(ours.x), 130, device=device, dtype=dtype)
    rounded = moempi.dequantize_fp8(*moempi.quantize_fp8(x), dtype)
    seen = []
    for tokens, fp8 in ((x, True), (rounded, False)):
        batch = dispatch(ep, tokens.requires_grad_(), ours.ids, ours.weights, fp8=fp8)
        grads = torch.autograd.grad(combine(ep, batch.x**2, batch).sum(), [tokens, ours.weights])
        seen.append((batch.x, batch.scale, *grads))
    torch.testing.assert_close(*seen, rtol=0, atol=0)


@pytest.mark.parametrize("weighing", ["combine", "experts"])
def test_gradcheck_over_all_ranks(weighing, group):
    class Replicated(torch.autograd.Function):
        """Every rank has the whole input, so each gets the sum of all their gradients."""

        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: moempi.all_gather(grad[None], group).sum(0))

    class Joined(torch.autograd.Function):
        forward = staticmethod(lambda ctx, out: moempi.all_gather(out, group))
        backward = staticmethod(lambda ctx, grad: grad[part])

    def whole(*inputs):
        flat = Replicated.apply(torch.cat([it.flatten() for it in inputs]))
        x, router, matrices = flat.split([it.numel() for it in inputs])
        x = x.view(-1, 2)[part]
        ids, weights, _ = moempi.torch.topk_gate(x @ router.view(2, 3), K)
        it = SimpleNamespace(ids=ids, weights=weights, matrices=matrices.view(3, 2, 2))
        return Joined.apply(spread(ep, it, x, weighing, capacity=3))

    ep, part = moempi.ExpertParallel(3, group, alignment=2), share(5, group)
    inputs = [normal(0, 5, 2), normal(1, 2, 3), normal(2, 3, 2, 2)]
    assert torch.autograd.gradcheck(whole, [it.requires_grad_() for it in inputs])
