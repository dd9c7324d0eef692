"""Give sharded weights the right values where ``from_pretrained`` by itself would not."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from moempi.transformers import _compat


@contextlib.contextmanager
def converted_whole(model: Any, keys: Iterable[str], conversions: list[Any]) -> Iterator[None]:
    """Convert whole, and then shard, the weights that both steps cut along the same axis.

    transformers shards each of a checkpoint's tensors as it reads it, and then converts the shards.
    But joining the first halves of q, k and v does not give the first half of the three joined.
    """
    sharded: dict[tuple[nn.Module, str], DTensor] = {}
    for name, steps in dict(_compat.converted(model, keys, conversions)).items():
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        weight = getattr(module, leaf)
        # transformers' steps for experts allow for their sharding, and no rank has room for all.
        dense = isinstance(weight, DTensor) and not _compat.has_spread_experts(module)
        if dense and any(_compat.axes_changed(it, weight.ndim) & _cut(weight) for it in steps):
            sharded[module, leaf] = weight
    for (module, leaf), weight in sharded.items():
        whole = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
        setattr(module, leaf, nn.Parameter(whole, weight.requires_grad))
    yield
    for (module, leaf), weight in sharded.items():
        whole = getattr(module, leaf).detach()
        if whole.is_meta:  # It could not be read, which transformers goes on to report.
            setattr(module, leaf, weight)
        else:
            part = nn.Parameter(_compat.shard_like(whole, weight), weight.requires_grad)
            setattr(module, leaf, _compat.mark_loaded(part))


@contextlib.contextmanager
def drawn_apart(model: Any) -> Iterator[None]:
    """On the host, ranks with equal seeds would draw equal shards, and so equal experts.

    On a GPU torch sees to that. Replicas are made equal at the model's first call.
    """
    if not any(isinstance(it, DTensor) and it.is_cpu for it in _compat.to_be_drawn(model)):
        yield
        return
    seed = int(torch.randint(2**31, (), device="cpu")) + torch.distributed.get_rank()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _cut(weight: DTensor) -> set[int]:
    """The axes along which it is sharded."""
    return {it.dim % weight.ndim for it in weight.placements if hasattr(it, "dim")}
