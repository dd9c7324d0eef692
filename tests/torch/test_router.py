"""The router's product, which is wider than its tokens."""

import copy

import pytest
import torch
from torch import nn

from moempi.torch._router import logits_of
from tests.torch.dense import normal


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["cast", "autocast"])
def test_keeps_no_wide_copy_of_the_tokens(dtype, bias, compiled, device):
    ours = nn.Linear(16, 4, bias, device, dtype)
    x, grad = normal(0, 50, 16, device=device, dtype=torch.bfloat16), normal(1, 50, 4).float()
    theirs, same, saved = copy.deepcopy(ours), x.clone().requires_grad_(), []
    run = torch.compile(logits_of, backend="eager", fullgraph=True) if compiled else logits_of
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it) or it, lambda it: it):
        logits_of(ours, x.requires_grad_(), 4)
    with torch.autocast(device.type, torch.bfloat16):
        logits = run(ours, x, 4)
    wanted = nn.functional.linear(same.float(), *(it.float() for it in theirs.parameters()))
    torch.autograd.backward([logits, wanted], [grad.to(device)] * 2)

    assert [it.data_ptr() for it in saved if len(it) == len(x)] == [x.data_ptr()]
    assert torch.equal(logits, wanted)
    for one, other in zip([x, *ours.parameters()], [same, *theirs.parameters()], strict=True):
        torch.testing.assert_close(one.grad, other.grad)


def test_a_hook_on_the_router_still_runs():
    router = nn.Linear(16, 4, dtype=torch.bfloat16)
    router.register_forward_hook(lambda *given: given[-1] * 0)
    assert not logits_of(router, torch.ones(3, 16, dtype=torch.bfloat16), 4).any()
