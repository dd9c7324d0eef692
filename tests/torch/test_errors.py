"""A mistake on one rank raises on all, forwards and backwards, and leaves the group usable."""

import pickle

import pytest
import torch
from mpi4py import MPI

import moempi
from moempi.devices._out_of_memory import out_of_memory
from moempi.torch import MoE, combine, dispatch

pytestmark = pytest.mark.mpi


@pytest.fixture
def ep(group):
    made = moempi.ExpertParallel(2, group)
    yield made
    arguments = good()
    batch = dispatch(made, **arguments)
    combine(made, batch.x, batch).sum().backward()
    assert arguments["x"].grad.tolist() == [[1] * 4] * 2


def good():
    x = torch.ones(2, 4, requires_grad=True)
    return {"x": x, "topk_idx": torch.tensor([[0], [1]]), "topk_weights": torch.ones(2, 1)}


def is_last(group):
    return group.rank == group.size - 1


@pytest.mark.parametrize("grad_mode", [True, False])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x is of type list"),
        ({"x": torch.ones(2, 4, dtype=torch.int32)}, (TypeError, ValueError), ".*int32"),
        ({"x": torch.ones(())}, ValueError, r"x has shape \(\)"),
        ({"fp8": "yes"}, TypeError, "fp8 is 'yes'"),
        ({"scale": torch.ones(2, 1)}, ValueError, "scale was given"),
        ({"capcity": 3}, TypeError, ".*capcity"),
        ({"topk_idx": torch.tensor([[0], [2]])}, ValueError, "topk_idx: token 1 names expert 2"),
    ],
)
def test_bad_dispatch(change, error, message, grad_mode, ep, group):
    arguments = good() | {"fp8": True} | (change if is_last(group) else {})
    with torch.set_grad_enabled(grad_mode), pytest.raises(error, match=rf"rank \d+: {message}"):
        dispatch(ep, **arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scale": torch.ones(2, 1, requires_grad=True)}, "scale needs gradients"),
        ({"x": torch.ones(2, 4, dtype=torch.cfloat, requires_grad=True)}, "x needs gradients"),
    ],
)
def test_a_gradient_that_cannot_be_computed_is_not_dropped(change, message, ep, group):
    with pytest.raises(TypeError, match=f"rank {group.size - 1}: {message}"):
        dispatch(ep, **good() | (change if is_last(group) else {}))


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda batch: (None, batch), TypeError, "y is of type NoneType"),
        (lambda batch: (batch.x, batch.handle), TypeError, "batch is a handle"),
        (lambda batch: (torch.ones(99, 4), batch), ValueError, "y has shape"),
    ],
)
def test_bad_combine(spoil, error, message, ep, group):
    batch = dispatch(ep, **good())
    with pytest.raises(error, match=f"rank {group.size - 1}: {message}"):
        combine(ep, *(spoil(batch) if is_last(group) else (batch.x, batch)))


@pytest.mark.parametrize("where", ["expert", "shared expert", "make_expert"])
@pytest.mark.parametrize(
    "make_error",
    [torch.OutOfMemoryError, lambda message: out_of_memory("torch", message)],
    ids=["torch's", "moempi's"],
)
def test_running_out_of_gpu_memory_on_one_rank_is_torchs_error_on_all(where, make_error, group):
    failing = [where] if is_last(group) else []

    def allocate(place):
        if place in failing:
            raise make_error("CUDA out of memory")

    def module(place):
        allocate("make_expert" if place == "expert" else None)
        made = torch.nn.Identity()
        made.register_forward_pre_hook(lambda *_: allocate(place))
        return made

    def step():
        ep = moempi.ExpertParallel(group.size, group)
        shared = module("shared expert")
        layer = MoE(ep, 4, 1, lambda _: module("expert"), shared_expert=shared)
        return layer(torch.ones(3, 4))

    message = f"^rank {group.size - 1}: CUDA out of memory$"
    with pytest.raises(torch.OutOfMemoryError, match=message) as caught:
        step()
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        for kind in (torch.OutOfMemoryError, MemoryError, RuntimeError):
            assert isinstance(error, kind)
        assert str(error) == str(caught.value)
    failing.clear()
    assert step().tolist() == [[2] * 4] * 3


def test_double_backward_is_refused(ep, group):
    arguments = good()
    batch = dispatch(ep, **arguments)
    loss = combine(ep, batch.x, batch).sum()
    with pytest.raises(RuntimeError, match=f"rank {group.size - 1}: .*differentiated only once"):
        torch.autograd.grad(loss, arguments["x"], create_graph=is_last(group))


def test_changing_y_after_a_weighted_combine(ep, group):
    batch = dispatch(ep, **good())
    loss = combine(ep, batch.x, batch).sum()
    if is_last(group):
        batch.x.mul_(2)
    with pytest.raises(RuntimeError, match=f"rank {group.size - 1}: .*inplace operation"):
        loss.backward()


@pytest.mark.mpi(min_size=2)
def test_ranks_in_different_grad_modes(ep, group):
    with torch.set_grad_enabled(is_last(group)), pytest.raises(ValueError, match="in grad mode"):
        dispatch(ep, **good())


@pytest.mark.mpi(min_size=2)
def test_a_loss_that_leaves_out_a_layer(ep, group):
    batches = [dispatch(ep, **good()) for _ in range(2)]
    first, second = (combine(ep, batch.x, batch).sum() for batch in batches)
    with pytest.raises(ValueError, match="the handle is from dispatch"):
        (first if is_last(group) else first + second).backward()


class Failing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fails):
        ctx.fails = fails
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        if ctx.fails:
            raise RuntimeError("an expert's backward pass is faulty")
        return grad, None


@pytest.mark.parametrize("chunks", [1, 3])
@pytest.mark.parametrize("who", ["one rank", "all ranks"])
def test_an_error_in_an_experts_backward_pass_raises_on_all(who, chunks, device, group):
    def make_expert(_):
        expert = torch.nn.Identity()
        expert.register_forward_hook(lambda _, __, out: Failing.apply(out, failing))
        return expert

    layer = MoE(moempi.ExpertParallel(2 * group.size, group), 4, 2, make_expert, chunks=chunks)
    x = torch.ones(5, 4, device=device, requires_grad=True)
    failing = is_last(group) or who == "all ranks"
    with pytest.raises(RuntimeError, match="an expert's backward pass"):
        layer.to(device)(x).sum().backward()
    MPI.COMM_WORLD.barrier()  # The others have heard, with no further call from that rank.
    failing = False
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad, torch.ones_like(x))
