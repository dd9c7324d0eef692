"""Casting, copying, padding, recomputing and restarting leave a ``MoE``'s results as they are."""

import copy
import io

import pytest
import torch
from mpi4py import MPI
from torch import nn
from torch.utils.checkpoint import checkpoint

import moempi
from moempi.torch import MoE, average_gradients
from tests.torch import dense, toy
from tests.torch.dense import assert_gradient, normal, share
from tests.torch.toy import E, H, K

pytestmark = pytest.mark.mpi

each_kind = pytest.mark.parametrize("grouped", [True, False], ids=["grouped", "separate"])


def build(ranks, grouped=True, **options):
    torch.manual_seed(0)
    return toy.layer(moempi.ExpertParallel(E, ranks), grouped, **options)


@pytest.mark.parametrize("router", [None, nn.Linear], ids=["default", "own router"])
@pytest.mark.parametrize("cast", [torch.bfloat16, torch.float16])
def test_a_cast_leaves_the_routing_in_float32(cast, router, device, group):
    bias = 3 + torch.arange(E) / 1000
    layer = build(group, bias=bias, router=router and router(H, E)).to(device, cast)
    x = normal(0, 500, H, device=device, dtype=cast)
    assert layer(x).dtype == layer.router.weight.dtype == cast
    assert torch.equal(layer.bias.cpu(), bias)

    logits = copy.deepcopy(layer.router).float()(x.float())
    ids, _, scores = dense.gate(logits, K, bias=layer.bias)
    load = ids.flatten().bincount(minlength=E).cpu()
    assert layer.ep.load().tolist() == (group.size * load).tolist()
    torch.testing.assert_close(layer.aux_loss, dense.balancing_loss(ids, scores))
    layer.update_bias(0.001, group)
    torch.testing.assert_close(layer.bias.cpu(), bias + 0.001 * (load.float().mean() - load).sign())


def test_the_bias_follows_only_new_load_in_training_mode(group):
    layer, x = build(group), normal(0, 50, H).float()
    layer(x)
    layer.update_bias(0.5, group)
    before = layer.bias.clone()
    layer.eval()(x)
    layer.update_bias(0.5, group)
    assert before.any()
    assert torch.equal(layer.bias, before)
    with pytest.raises(ValueError, match="rank 0: rate is -1"):
        layer.update_bias(1 if group.rank else -1, group)
    with pytest.raises(ValueError, match="has no bias"):
        build(group, bias=None).update_bias(1, group)


@pytest.mark.parametrize("chunks", [1, 2])
@each_kind
def test_padding_is_as_if_it_were_not_there(grouped, chunks, device, group):
    ours = build(group, grouped, chunks=chunks).to(device, torch.float64)
    theirs = toy.plain(build(MPI.COMM_SELF, grouped)).to(device, torch.float64)
    whole, part = normal(0, 6, 5, H, device=device), share(6, group)
    mask = torch.arange(5, device=device) < torch.tensor(
        [[5], [0], [2], [1], [4], [3]], device=device
    )
    x = whole.masked_fill(~mask[..., None], torch.nan)[part].requires_grad_()
    out = ours(x, mask[part].long())
    (group.size * out.square().sum() + ours.aux_loss + ours.z_loss).backward()
    average_gradients(ours, group)
    wanted = theirs(whole.requires_grad_()[mask])
    (wanted.square().sum() + theirs.aux_loss + theirs.z_loss).backward()

    padded = torch.zeros_like(whole).masked_scatter(mask[..., None], wanted)
    torch.testing.assert_close(out, padded[part])
    assert ours.ep.load().tolist() == theirs.load.tolist()
    for name in ("aux_loss", "z_loss"):
        mean = moempi.all_gather(getattr(ours, name).detach(), group).mean()
        torch.testing.assert_close(mean, getattr(theirs, name))
    x.grad /= group.size
    assert_gradient(x, whole, part)
    for name, parameter in ours.named_parameters():
        assert_gradient(parameter, theirs.get_parameter(name))


@pytest.mark.parametrize("tokens", [64, 300], ids=["small", "large"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputing_counts_nothing_twice(reentrant, tokens, group):
    layer = build(group)
    xs = [normal(it, tokens, H).float().requires_grad_() for it in range(2)]
    outs = [checkpoint(layer, x, use_reentrant=reentrant) for x in xs]
    aux_loss, z_loss = layer.aux_loss, layer.z_loss.detach()
    sum(outs).sum().backward()
    assert layer.ep.load().sum() == layer._monitor.load.sum() == 2 * tokens * K * group.size
    assert layer.aux_loss == aux_loss
    assert layer.z_loss == z_loss


def test_the_bias_cannot_change_between_computing_and_recomputing(group):
    layer = build(group)
    out = checkpoint(layer, normal(0, 9, H).float(), use_reentrant=False)
    layer.update_bias(0.1, group)
    with pytest.raises(RuntimeError, match="call it after the backward pass"):
        out.sum().backward()


@pytest.mark.parametrize("reseeded", [False, True])
@each_kind
def test_a_module_from_the_meta_device_starts_as_the_constructors(grouped, reseeded, group):
    bias = torch.arange(E) / 10
    wanted = build(group, grouped, bias=bias).state_dict()
    with torch.device("meta"):
        layer = build(group, grouped, bias=bias)
    layer = copy.deepcopy(layer).to_empty(device="cpu")
    if reseeded:
        torch.manual_seed(0)
    layer.reset_parameters()
    torch.testing.assert_close(layer.state_dict(), wanted, rtol=0, atol=0)


def test_resetting_uses_each_modules_own_method_or_says_that_there_is_none(group):
    torch.manual_seed(0)
    layer = MoE(moempi.ExpertParallel(E, group), H, K, lambda _: nn.Sequential(nn.Linear(H, H)))
    wanted = copy.deepcopy(layer.state_dict())
    torch.manual_seed(group.rank)
    layer.to_empty(device="cpu").reset_parameters()
    torch.testing.assert_close(layer.state_dict(), wanted, rtol=0, atol=0)
    with pytest.raises(TypeError, match=r"SwiGLU with parameters but no reset_parameters"):
        build(group, grouped=False).reset_parameters()


@pytest.mark.parametrize("chunks", [1, 2])
def test_modules_may_write_to_their_input(chunks, group):
    def step(inplace):
        def module(width=H):
            return nn.Sequential(nn.ReLU(inplace), nn.Linear(H, width))

        torch.manual_seed(0)
        ep = moempi.ExpertParallel(E, group, alignment=2)
        layer = MoE(
            ep, H, K, lambda _: module(), router=module(E), shared_expert=module(), chunks=chunks
        )
        x = normal(group.rank, 9, H).float().requires_grad_()
        out = layer(x)
        return out, x, *torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])

    assert all(map(torch.equal, step(True), step(False)))


@each_kind
def test_it_can_be_copied_but_not_pickled(grouped, group):
    model, x = toy.model(group, grouped), normal(0, 9, H).float()
    model.ep, model.group = model.layers[0].ep, group
    out = model(x)
    twin, averaged = copy.deepcopy(model), torch.optim.swa_utils.AveragedModel(model)
    assert twin.ep is twin.layers[1].ep is model.ep
    for other in (twin, averaged, copy.copy(model)):
        assert torch.equal(other(x), out)
    assert not {it.data_ptr() for it in twin.parameters()} & {
        it.data_ptr() for it in model.parameters()
    }
    with pytest.raises(TypeError, match=r"save its state_dict\(\)"):
        torch.save(model.layers[0], io.BytesIO())
