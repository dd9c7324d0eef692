"""Give modules a well-defined start, whatever the number of ranks and their seeds."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from moempi.devices._lookup import device_of
from moempi.torch._ranks import is_sharded

if TYPE_CHECKING:
    from moempi.comm._collective import Collective
    from moempi.comm._state import GroupState


def describe_tensors(named: Iterable[tuple[str, torch.Tensor]]) -> str:
    """Short text that differs where names, shapes, dtypes or kinds of device do."""
    facts = [(name, tuple(it.shape), it.dtype, it.device.type) for name, it in named]
    checksum = hashlib.blake2b(repr(facts).encode(), digest_size=8).hexdigest()
    return f"{len(facts)} tensors (checksum {checksum} of names, shapes, dtypes and devices)"


@torch.no_grad()
def copy_from_first_rank(state: GroupState, operation: str, tensor: torch.Tensor) -> None:
    """Overwrite a tensor, which has one shape and dtype on all ranks, with rank 0's."""

    def run(call: Collective) -> None:
        device = device_of(out=tensor)
        buffer = device.arrays.take(tensor)
        call.agree(device, last=True)
        if call.channel.rank == 0:
            call.transfer([(peer, buffer.reshape((-1,))) for peer in call.channel.peers], [])()
        else:
            call.transfer([], [(0, buffer.reshape((-1,)))])()
            device.arrays.put_back(buffer, tensor)

    state.run(operation, run)


def draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def tensors_of(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [*module.named_parameters(), *module.named_buffers()]


def reset(name: str, module: nn.Module, covered: bool = False) -> None:
    """Call each ``reset_parameters`` in a module, from the inside out.

    Args:
        covered: Whether a module round this one has that method.
    """
    method = getattr(module, "reset_parameters", None)
    covered = covered or method is not None
    if not covered and list(module.parameters(recurse=False)):
        raise TypeError(
            f"{name} has a {type(module).__name__} with parameters but no reset_parameters(); "
            "give it that method"
        )
    for child in module.children():
        reset(name, child, covered)
    if method is not None:
        method()


@contextlib.contextmanager
def unsharded(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Whole, unset tensors stand in for FSDP's shards, which then take their parts of them."""
    shards: list[tuple[nn.Module, str, Any]] = [
        (owner, name, parameter)
        for module in modules
        for owner in module.modules()
        for name, parameter in owner.named_parameters(recurse=False)
        if is_sharded(parameter)
    ]
    try:
        for owner, name, it in shards:
            whole = torch.empty(it.shape, dtype=it.dtype, device=it.device)
            setattr(owner, name, nn.Parameter(whole))
        yield
        for owner, name, it in shards:
            from torch.distributed.tensor import distribute_tensor

            layout = it.device_mesh, it.placements
            it.copy_(distribute_tensor(getattr(owner, name).data, *layout, src_data_rank=None))
    finally:
        for owner, name, it in shards:
            setattr(owner, name, it)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the generators of the host and the current GPU for a block, then put them back."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    with torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        yield
