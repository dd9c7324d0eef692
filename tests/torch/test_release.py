"""Training code and checkpoints from the last release still work."""

import io

import pytest
import torch

import moempi
import moempi.torch
from tests.release import breaks_in_package, released

WIDTH, EXPERTS, K = 16, 8, 3


def test_every_public_name_member_and_parameter_remains():
    assert breaks_in_package(released(".torch"), moempi.torch) == []


def make_layer(package, group, seed, bias):
    def linear(_=None):
        return torch.nn.Linear(WIDTH, WIDTH)

    torch.manual_seed(seed)
    options = {"bias": torch.rand(EXPERTS) / 10} if bias else {}
    ep = package.ExpertParallel(EXPERTS, group)
    return package.torch.MoE(ep, WIDTH, K, linear, shared_expert=linear(), **options)


def layout(state):
    return {name: (tensor.shape, tensor.dtype) for name, tensor in state.items()}


@pytest.mark.mpi
@pytest.mark.parametrize("bias", [False, True])
def test_a_released_checkpoint_loads_and_gives_the_same_output(bias, group):
    released(".torch")
    x = torch.randn(21, WIDTH, generator=torch.Generator().manual_seed(group.rank))
    file = io.BytesIO()
    with released().Group(timeout=300, abort_on_error=False) as old_group:
        old = make_layer(released(), old_group, 1, bias)
        torch.save(old.state_dict(), file)
        expected = old(x)
    state = torch.load(io.BytesIO(file.getvalue()))

    new = make_layer(moempi, group, 2, bias)
    assert layout(new.state_dict()) == layout(state)
    assert not torch.equal(new(x), expected)
    new.load_state_dict(state, strict=True)
    assert torch.equal(new(x), expected)
    assert torch.equal(new.aux_loss, old.aux_loss)
    assert [name for name in vars(old) if name[0] != "_" and not hasattr(new, name)] == []
