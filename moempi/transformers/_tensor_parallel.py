"""Split the rows that all ranks of a tensor-parallel group hold, and gather them again."""

from typing import Any

import torch
from torch import Tensor

from moempi.comm._group import Group
from moempi.comm.collectives._allgather import all_gather
from moempi.torch._ranks import node


def split_rows(whole: Tensor, group: Group) -> Tensor:
    """This rank's rows. The backward pass gathers their gradients."""
    rows: Tensor = node(_Split, whole, group)
    return rows


def gather_rows(rows: Tensor, group: Group) -> Tensor:
    """The inverse of ``split_rows``. The result's gradient must be the same on all ranks."""
    whole: Tensor = node(_Gather, rows, group)
    return whole


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return whole.tensor_split(group.size)[group.rank]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gather_rows(gradient, ctx.group), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Group) -> Tensor:
        ctx.group = group
        whole: Tensor = all_gather(rows, group)
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return split_rows(gradient, ctx.group), None
