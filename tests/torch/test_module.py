"""The ``MoE`` module, with ``average_gradients``."""

import copy

import pytest
import torch
from mpi4py import MPI
from torch import nn
from torch.utils.checkpoint import checkpoint

import moempi
from moempi.torch import MoE, average_gradients
from tests.torch import dense
from tests.torch.dense import assert_gradient, normal, share

pytestmark = pytest.mark.mpi

T, H, K = 24, 4, 2
DEEPSEEK = {"score": "sigmoid", "num_groups": 3, "topk_groups": 2, "scaling": 2.5}


def make_expert(expert):
    return nn.Sequential(nn.Linear(H, 3 + expert), nn.Tanh(), nn.Linear(3 + expert, H))


def build(group, experts=6, seed=0, alignment=1, **options):
    torch.manual_seed(seed)
    ep = moempi.ExpertParallel(experts, group, alignment=alignment)
    return MoE(ep, H, K, make_expert, shared_expert=nn.Linear(H, H), **options)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize(
    ("experts", "gating", "drops"),
    [
        (6, {}, {}),
        (3, {"normalize": False}, {"capacity": 11}),
        (
            6,
            DEEPSEEK | {"bias": torch.tensor([0, 0.1, 0, 0, -9, 0])},
            {"capacity": 7, "drop": "weight"},
        ),
    ],
    ids=["plain", "few experts", "deepseek"],
)
def test_matches_the_dense_model(experts, gating, drops, checkpointed, device, group):
    ours = build(group, experts, alignment=4, **gating, **drops).to(device, torch.float64)
    theirs = build(MPI.COMM_SELF, experts, **gating).to(device, torch.float64)
    part, target = share(T, group), normal(1, T, H, device=device)
    x, whole = (normal(0, T, H, device=device)[it].requires_grad_() for it in (part, slice(T)))

    out = checkpoint(ours, x, use_reentrant=False) if checkpointed else ours(x)
    aux_loss = ours.aux_loss
    (group.size * (out * target[part]).sum() + aux_loss).backward()
    average_gradients(ours, group)

    ids, weights, scores = dense.gate(theirs.router(whole), K, **gating | {"bias": theirs.bias})
    kept = dense.after_drops(ids, weights, **drops)
    wanted = dense.layer(whole, kept, weights, theirs.experts.values()) + theirs.shared_expert(
        whole
    )
    wanted_aux = dense.balancing_loss(ids, scores)
    ((wanted * target).sum() + wanted_aux).backward()

    torch.testing.assert_close(out, wanted[part])
    torch.testing.assert_close(moempi.all_gather(aux_loss.detach(), group).mean(), wanted_aux)
    x.grad /= group.size
    assert_gradient(x, whole, part)
    for name, parameter in ours.named_parameters():
        assert parameter.grad is not None
        assert_gradient(parameter, theirs.get_parameter(name))


def test_starts_as_one_process_with_rank_zeros_seed(group):
    ours, theirs = build(group, seed=group.rank), build(MPI.COMM_SELF)
    elsewhere = tuple(f"experts.{e}." for e in range(6) if e not in ours.ep.local_experts)
    wanted = {key: it for key, it in theirs.state_dict().items() if not key.startswith(elsewhere)}
    torch.testing.assert_close(dict(ours.state_dict()), wanted, rtol=0, atol=0)
    assert not torch.equal(theirs.experts["0"][0].weight, theirs.experts["1"][0].weight[:3])


def test_leaves_the_generator_as_one_process_would(group):
    states = []
    for ranks in (group, MPI.COMM_SELF):
        build(ranks)
        states.append(torch.get_rng_state())
    assert torch.equal(*states)


def test_loads_a_whole_models_state_into_a_module_made_on_the_meta_device(group):
    with torch.device("meta"):
        ours = build(group, bias=torch.zeros(6))
    theirs, x = (
        build(MPI.COMM_SELF, seed=1, bias=torch.linspace(0, 0.1, 6)),
        normal(0, 2, 3, H).float(),
    )
    assert not ours.load_state_dict(theirs.state_dict(), strict=False, assign=True).missing_keys
    torch.testing.assert_close(ours(x), theirs(x))


def test_autocast_changes_the_experts_and_not_the_routing(device, group):
    layer, x = build(group, experts=2).to(device), normal(group.rank, T, H, device=device).float()
    exact, exact_aux = layer(x), layer.aux_loss
    with torch.autocast(device.type, torch.bfloat16):
        out = layer(x)
    assert torch.equal(layer.aux_loss, exact_aux)
    assert not torch.equal(out, exact)
    torch.testing.assert_close(out, exact, atol=0.03, rtol=0)
    grads = [torch.autograd.grad(it.sum(), layer.router.weight) for it in (out, exact)]
    torch.testing.assert_close(*grads, atol=0.2, rtol=0)


def test_inference_and_a_copy_give_the_same_bits(device, group):
    layer = build(group, fp8=True).to(device, torch.bfloat16)
    x = normal(group.rank, 1, 1, H, device=device, dtype=torch.bfloat16)
    out, twin = layer(x), copy.deepcopy(layer)
    assert twin.router.weight.data_ptr() != layer.router.weight.data_ptr()
    with torch.inference_mode():
        assert torch.equal(twin(x), out)


def test_a_compiled_model_runs_the_layer_as_it_is(group):
    model = nn.Sequential(nn.Tanh(), build(group), nn.Tanh())
    x = normal(group.rank, T, H).float().requires_grad_()
    losses = [it(x).sum() for it in (model, torch.compile(model, backend="eager"))]
    assert torch.equal(*(torch.autograd.grad(loss, x)[0] for loss in losses))


def test_no_tokens_on_any_rank(group):
    layer = build(group)
    (layer(torch.empty(0, H)).sum() + layer.aux_loss).backward()
    assert layer.aux_loss == 0
    assert not layer.router.weight.grad.any()


def test_bad_input_on_one_rank_raises_on_all(group):
    layer, last, x = build(group, bias=torch.zeros(6)), group.size - 1, torch.ones(2, H)
    with pytest.raises(ValueError, match=rf"rank {last}: x has shape \(2, 3\)"):
        layer(x[:, :3] if group.rank == last else x)
    for mask, error in (torch.ones(2), TypeError), (torch.ones(3, dtype=bool), ValueError):
        with pytest.raises(error, match=f"rank {last}: mask has"):
            layer(x, mask if group.rank == last else None)
    layer.bias = torch.zeros(5 if group.rank == last else 6)
    with pytest.raises(ValueError, match=f"rank {last}: bias has shape"):
        layer(x)
    layer.bias = None
    if group.rank == 0:
        layer.experts["0"] = nn.Linear(H, 1)
    with pytest.raises(ValueError, match="rank 0: expert 0 returned shape"):
        layer(x)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": 7}, ValueError, "k is 7"),
        ({"hidden_size": 0}, ValueError, "hidden_size is 0"),
        ({"scale": 1}, TypeError, "scale is no option of MoE"),
        ({"shared_expert": torch.tanh}, TypeError, "shared_expert is of type"),
        ({"router": torch.tanh}, TypeError, "router is of type"),
        ({"experts": nn.Tanh()}, TypeError, "pass one of make_expert and experts"),
        ({"make_expert": None}, TypeError, "pass one of make_expert and experts"),
        ({"chunks": 0}, ValueError, "chunks is 0"),
        ({"chunks": 2, "capacity": 5}, ValueError, "capacity limits a whole batch"),
        ({"make_expert": lambda expert: None}, TypeError, r"make_expert\(0\) returned"),
    ],
)
def test_a_bad_argument_on_one_rank_raises_on_all(change, error, message, group):
    arguments = {"hidden_size": H, "k": K, "make_expert": make_expert}
    ep = moempi.ExpertParallel(6, group)
    with pytest.raises(error, match=f"rank 0: {message}"):
        MoE(ep, **arguments | (change if group.rank == 0 else {}))


@pytest.mark.mpi(min_size=2)
def test_ranks_must_agree_on_the_gate(group):
    with pytest.raises(ValueError, match="gate setting"):
        build(group, normalize=group.rank == 0)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_a_top_1_router_learns_and_its_weights_stay_one(score, device, group):
    def make(ranks):
        torch.manual_seed(0)
        layer = MoE(moempi.ExpertParallel(6, ranks), H, 1, make_expert, score=score, scaling=2.0)
        return layer.to(device, torch.float64)

    ours, theirs, x = make(group), make(MPI.COMM_SELF), normal(0, T, H, device=device)
    out = ours(x[share(T, group)])
    with torch.no_grad():
        assert torch.equal(out, ours(x[share(T, group)]))
    (out.square().sum() * group.size).backward()
    average_gradients(ours, group)
    ids, p, _ = dense.gate(theirs.router(x), 1, score, normalize=False)
    dense.layer(x, ids, 2 * p / p.detach(), theirs.experts.values()).square().sum().backward()
    assert theirs.router.weight.grad.any()
    assert_gradient(ours.router.weight, theirs.router.weight)


@pytest.mark.parametrize("name", ["aux_loss", "z_loss"])
def test_a_loss_with_no_gradient_may_be_read_but_not_trained_on(name, group):
    layer, x = build(group), normal(group.rank, T, H).float().requires_grad_()
    wanted = layer(x), getattr(layer, name).item()
    out = checkpoint(layer, x, use_reentrant=True)
    assert (torch.equal(out, wanted[0]), getattr(layer, name).item()) == (True, wanted[1])
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        (out.sum() + 0.01 * getattr(layer, name)).backward()
    with torch.no_grad():
        layer(x)
    assert not getattr(layer, name).requires_grad


@pytest.mark.parametrize("reentrant", [True, False])
def test_losses_that_a_checkpointed_function_returns_have_their_gradients(reentrant, group):
    def block(x):
        return layer(x).sum() + layer.aux_loss + layer.z_loss

    def gradient(run):
        layer.zero_grad()
        sum([run(x) for x in inputs]).backward()
        return layer.router.weight.grad

    layer = build(group).double()
    inputs = [normal(it + group.rank, T, H).requires_grad_() for it in range(2)]
    found = gradient(lambda x: checkpoint(block, x, use_reentrant=reentrant))
    torch.testing.assert_close(found, gradient(block))
