"""A training loop for the toy model, and its reference in one process."""

import contextlib

import torch
from mpi4py import MPI
from torch.nn.parallel import DistributedDataParallel

from moempi.torch import average_gradients, expert_parameters
from tests.torch import toy
from tests.torch.dense import share


def pair(group, grouped=True, device="cpu", **options):
    """The toy model on a group, and the same in plain torch."""
    theirs = toy.plain(toy.model(MPI.COMM_SELF, grouped)).to(device, torch.float64)
    return toy.model(group, grouped, **options).to(device, torch.float64), theirs


def loss(model, step, group=None):
    device = next(model.parameters()).device
    mine, size = (slice(None), 1) if group is None else (share(48, group), group.size)
    x, target = (it[mine] for it in toy.batch(step, device))
    return (model(x) - target).square().sum() * size / 48


def step(model, optimizer, number, group=None):
    optimizer.zero_grad()
    loss(model, number, group).backward()
    if group is not None:
        average_gradients(model, group)
    optimizer.step()


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def under_ddp(model):
    names = list(expert_parameters(model).values())
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
    return DistributedDataParallel(model)


def no_sync(model, wanted=True):
    return model.no_sync() if wanted and hasattr(model, "no_sync") else contextlib.nullcontext()


def assert_same_weights(ours, theirs, atol=1e-9):
    wanted = theirs.state_dict()
    for name, tensor in ours.state_dict().items():
        torch.testing.assert_close(toy.full(tensor), wanted[name], rtol=0, atol=atol, msg=name)


def assert_same_gradients(ours, theirs):
    for name, parameter in ours.named_parameters():
        wanted = theirs.get_parameter(name).grad
        torch.testing.assert_close(parameter.grad, wanted, rtol=1e-9, atol=1e-11, msg=name)
