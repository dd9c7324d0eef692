"""``average_gradients``."""

import pytest
import torch
from mpi4py import MPI
from torch import nn

import moempi
from moempi.torch import MoE, _gradients, average_gradients
from tests.torch.dense import normal

pytestmark = pytest.mark.mpi


def parameters(grads):
    model = nn.ParameterList(torch.zeros_like(grad) for grad in grads)
    for parameter, grad in zip(model, grads, strict=True):
        parameter.grad = grad
    return model


@pytest.mark.parametrize("bucket_bytes", [104, 1 << 20])
def test_sums_in_rank_order_and_rounds_once(bucket_bytes, device, group, monkeypatch):
    def grads(rank):
        dtypes = [torch.float32, torch.bfloat16, torch.float64, torch.float16] * 2
        shapes = [(7, 9), (61,), (), (0, 3), (5,), (2, 3), (30,), (1,)]
        made = [
            normal(rank, *s, device=device, dtype=d) for s, d in zip(shapes, dtypes, strict=True)
        ]
        return [made[0].T, *made[1:], torch.view_as_complex(normal(rank, 3, 2, device=device))]

    monkeypatch.setattr(_gradients, "BUCKET_BYTES", bucket_bytes)
    model = parameters(grads(group.rank))
    average_gradients(model, group)
    for parameter, *terms in zip(model, *map(grads, range(group.size)), strict=True):
        real = torch.view_as_real if parameter.is_complex() else torch.Tensor.detach
        wide = torch.promote_types(real(parameter).dtype, torch.float32)
        wanted = sum(real(term).to(wide) for term in terms) / group.size
        assert torch.equal(real(parameter.grad), wanted.to(real(parameter).dtype))


def test_no_more_than_a_bucket_travels_at_once(group, monkeypatch):
    def scatter(x, *arguments):
        sizes.append(x.nbytes)
        return moempi.global_scatter(x, *arguments)

    sizes = []
    monkeypatch.setattr(_gradients, "BUCKET_BYTES", 400 * group.size)
    monkeypatch.setattr(_gradients, "global_scatter", scatter)
    average_gradients(parameters([torch.ones(500 * group.size)]), group)
    assert sizes == [400 * group.size] * (5 if group.size > 1 else 0)


def test_a_missing_gradient_counts_as_zero_unless_all_are_missing(device, group):
    model = nn.Linear(2, 2, device=device)
    if group.rank == group.size - 1:
        model.bias.grad = torch.full_like(model.bias, group.size)
    average_gradients(model, group)
    assert (model.weight.grad, model.bias.grad.tolist()) == (None, [1, 1])


def test_experts_are_divided_and_not_summed(group):
    tied, ep = nn.Linear(2, 2), moempi.ExpertParallel(2 * group.size, group)
    layer = MoE(ep, 2, 1, lambda expert: nn.Sequential(nn.Linear(2, 2), tied))
    own = nn.Linear(2, 1 + group.rank)
    for parameter in own.parameters():
        parameter.allreduce = False
    model = nn.ModuleDict({"first": layer, "again": layer, "own": own, "tied": tied})
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, group.size * (group.rank + 1))
    average_gradients(model, group)
    for parameter in (own.weight, *(it[0].weight for it in layer.experts.values())):
        assert parameter.grad.unique().item() == pytest.approx(group.rank + 1)
    for parameter in (tied.weight, layer.router.weight):
        assert parameter.grad.unique().item() == pytest.approx(sum(range(group.size + 1)))


def test_bad_input_on_one_rank_raises_on_all(group):
    with pytest.raises(TypeError, match="rank 0: model is of type list"):
        average_gradients(nn.Tanh() if group.rank else [], group)
    model = nn.Embedding(3, 2, sparse=group.rank == 0)
    model(torch.tensor([1])).sum().backward()
    with pytest.raises(TypeError, match="rank 0: weight has a sparse gradient"):
        average_gradients(model, group)


@pytest.mark.mpi(min_size=2)
def test_ranks_must_have_one_model_and_the_experts_group(group):
    with pytest.raises(ValueError, match="the replicated part of the model is 2 tensors"):
        average_gradients(nn.Linear(2, 1 + group.rank), group)
    layer = MoE(moempi.ExpertParallel(2, MPI.COMM_SELF), 2, 1, lambda expert: nn.Tanh())
    with pytest.raises(ValueError, match="spread over 1 ranks, but group has"):
        average_gradients(layer, group)
