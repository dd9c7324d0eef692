"""The stored models, and the program that saved them. README.md says how it was run."""

import sys
from pathlib import Path

import torch
from torch import nn

import moempi
import moempi.torch

WIDTH, EXPERTS, TOKENS = 4, 4, 24


def linear(_=None):
    return nn.Linear(WIDTH, WIDTH)


def model_1(ep):
    """Both layers have a module for each expert. The second routes a token to one."""
    bias = torch.rand(EXPERTS) / 10
    first = moempi.torch.MoE(ep, WIDTH, 2, linear, shared_expert=linear(), bias=bias)
    return nn.Sequential(first, moempi.torch.MoE(ep, WIDTH, 1, linear)).double()


def model_2(ep):
    """The first layer has grouped experts, and the second a module for each."""
    experts, bias = moempi.torch.GroupedSwiGLU(ep, WIDTH, 3), torch.rand(EXPERTS) / 10
    first = moempi.torch.MoE(ep, WIDTH, 2, experts=experts, shared_expert=linear(), bias=bias)
    return nn.Sequential(first, moempi.torch.MoE(ep, WIDTH, 2, linear)).double()


def step(model, optimizer, x, group):
    """One step on this rank's part of all ranks' tokens."""
    x = x.tensor_split(group.size)[group.rank]
    optimizer.zero_grad()
    ((model(x) - x).square().sum() * group.size / TOKENS).backward()
    moempi.torch.average_gradients(model, group)
    optimizer.step()


def save_1(x):
    group = moempi.Group()
    model = model_1(moempi.ExpertParallel(EXPERTS, group))
    torch.save(model.state_dict(), f"model-{group.rank}.pt")
    out = model(x).detach()
    if group.rank == 0:
        torch.save({"x": x, "out": out}, "expected.pt")


def save_2(x):
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

    group = moempi.torch.init_process_group()
    model = model_2(moempi.ExpertParallel(EXPERTS, group))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, betas=(0.8, 0.95))
    for scale in (0.5, 1.5, -1):
        step(model, optimizer, x * scale, group)
    torch.save(model.state_dict(), f"model-{group.rank}.pt")
    torch.save(optimizer.state_dict(), f"optimizer-{group.rank}.pt")
    flat = StateDictOptions(flatten_optimizer_state_dict=True)
    weights, moments = get_state_dict(model, optimizer, options=flat)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id="dcp")

    out = model(x).detach()
    step(model, optimizer, x, group)
    parts = [None] * group.size
    dist.all_gather_object(parts, {name: it.detach() for name, it in model.named_parameters()})
    if group.rank == 0:
        torch.save({"x": x, "out": out, "stepped": parts}, "expected.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    print(f"Saving with {Path(moempi.__file__).parent}")
    torch.manual_seed(0)
    {"1": save_1, "2": save_2}[sys.argv[1]](torch.randn(TOKENS, WIDTH, dtype=torch.float64))
