"""The gate's derivative."""

import pytest
import torch
from mpi4py import MPI

import moempi.torch
from tests.torch import dense
from tests.torch.dense import assert_gradient, normal

every_option = pytest.mark.parametrize(
    "options",
    [
        {"score": score, "normalize": normalize, **more}
        for score in ("softmax", "sigmoid")
        for normalize in (True, False)
        for more in ({}, {"scaling": 0}, {"scaling": -2.5, "num_groups": 4, "topk_groups": 2})
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)


@every_option
@pytest.mark.parametrize("used", [[1], [2], [1, 2]], ids=["weights", "scores", "both"])
def test_matches_plain_torch(options, used, device):
    bias = normal(1, 12, device=device) / 10 if "num_groups" in options else None
    ours, theirs = (normal(0, 2, 5, 12, device=device).requires_grad_() for _ in range(2))
    results = moempi.torch.topk_gate(ours, 3, bias=bias, **options)
    wanted = dense.gate(theirs, 3, bias=bias, **options)
    torch.testing.assert_close(tuple(results), wanted, check_dtype=False)
    for gated in (results, wanted):
        sum(
            (gated[it] * normal(2, *gated[it].shape, device=device)).sum() for it in used
        ).backward()
    assert_gradient(ours, theirs)


@every_option
def test_first_and_second_derivatives_pass_gradcheck(options):
    def gate(logits):
        return moempi.torch.topk_gate(logits, 2, **options)[1:]

    logits = normal(0, 2, 8).requires_grad_()
    assert torch.autograd.gradcheck(gate, logits)
    assert torch.autograd.gradgradcheck(gate, logits, fast_mode=True)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_extreme_logits_give_finite_gradients(score, device):
    rows = [[-torch.inf, 1, 2, -torch.inf], [-86, -86, -200, -90], [1e30, 0, 0, 0]]
    logits = torch.tensor(rows, device=device, requires_grad=True)
    _, weights, scores = moempi.torch.topk_gate(logits, 2, score=score)
    (1e4 * weights[:, 0].sum() + scores[:, 1].sum()).backward()
    assert logits.grad.isfinite().all()
    assert logits.grad[0, [0, 3]].tolist() == [0, 0]


def layer_of(logits, **options):
    """Its tokens are its logits."""
    ep = moempi.ExpertParallel(logits.shape[1], MPI.COMM_SELF)
    options["router"] = torch.nn.Identity()
    layer = moempi.torch.MoE(ep, logits.shape[1], 2, lambda _: torch.nn.Identity(), **options)
    return layer.to(logits.device)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_a_router_that_has_diverged_shows_in_the_output_and_the_loss(score, device):
    x = torch.ones(3, 4, device=device)
    layer = layer_of(x, score=score)
    layer.router.register_forward_hook(lambda *given: given[-1] * torch.nan)
    assert layer(x).isnan().all()
    assert layer.aux_loss.isnan()


def test_tiny_sigmoid_scores_have_the_weights_loss_and_gradients_of_float64(device):
    def results(dtype):
        rows = [[-100, -101, -103, -102], [-45, -47, -46, -90], [0.5, 1, -1, torch.inf]]
        logits = torch.tensor(rows, dtype=dtype, device=device, requires_grad=True)
        if dtype is torch.float32:
            weights = moempi.torch.topk_gate(logits, 2, score="sigmoid").topk_weights
            (layer := layer_of(logits, score="sigmoid"))(logits)
            loss = layer.aux_loss
        else:
            scores, (chosen, ids) = logits.sigmoid(), logits.sigmoid().topk(2)
            weights, load = chosen / chosen.sum(1, True), ids.flatten().bincount() / ids.numel()
            loss = 4 * (load * (scores / scores.sum(1, True)).mean(0)).sum()
        gradients = [torch.autograd.grad(it, logits)[0] for it in (weights[:, 0].sum(), loss)]
        return [it.float() for it in (weights, loss, *gradients)]

    torch.testing.assert_close(results(torch.float32), results(torch.float64))


@pytest.mark.parametrize("tokens", [0, 5])
def test_bfloat16_logits_get_bfloat16_gradients(tokens, device):
    logits = normal(0, tokens, 8, device=device, dtype=torch.bfloat16).requires_grad_()
    wide = logits.detach().float().requires_grad_()
    for it in (logits, wide):
        moempi.torch.topk_gate(it, 2).topk_weights[:, 0].sum().backward()
    assert torch.equal(logits.grad, wide.grad.bfloat16())


def test_bad_input():
    with pytest.raises(TypeError, match="logits is of type ndarray"):
        moempi.torch.topk_gate(normal(0, 2, 4).numpy(), 2)
    with pytest.raises(TypeError, match="norm is no option"):
        moempi.torch.topk_gate(normal(0, 2, 4), 2, norm=True)
