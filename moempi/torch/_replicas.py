"""Give modules a well-defined start, whatever the number of ranks and their seeds."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import torch

from moempi.devices._lookup import device_of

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


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the generators of the host and the current GPU for a block, then put them back."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    with torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        yield
