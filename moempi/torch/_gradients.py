"""Turn each rank's gradients into those of the mean of all ranks' losses."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from moempi.comm._group import GroupLike, state_of
from moempi.comm.collectives._allgather import partial_allgather
from moempi.comm.collectives._alltoall import global_scatter
from moempi.torch._module import MoE
from moempi.torch._ranks import add_up, eager, errors_shared, state_of_layer
from moempi.torch._replicas import describe_tensors

BUCKET_BYTES = 16 << 20
"""Gradients travel this much at a time, which bounds the extra memory."""

_OPERATION = "average_gradients"


@eager
@torch.no_grad()
def average_gradients(model: nn.Module, group: GroupLike = None) -> None:
    """Average the replicated parameters' gradients, and divide the experts' by the number of ranks.

    All ranks call it, once between the last backward pass and the optimiser's step. Sums go in rank
    order, in float32 or float64, so every rank and every run gets the same bits. A gradient that is
    None counts as zero, and stays None only if it is None on all ranks.

    Args:
        model: Its parameters are replicated, except for those of each ``MoE``'s experts and those
            whose attribute ``allreduce`` has been set to False.
        group: The ranks that the experts are spread over: a ``Group``, an mpi4py communicator, or
            None for all ranks.
    """
    state = state_of(group)
    size = state.size
    with errors_shared(state, _OPERATION):
        replicated, experts = _sort_parameters(model, size)
        for name, parameter in replicated.items():
            if parameter.grad is not None and parameter.grad.layout is not torch.strided:
                raise TypeError(f"{name} has a sparse gradient; only dense ones can be averaged")
        used = [parameter.grad is not None for parameter in replicated.values()]
        signature = {"replicated_part_of_the_model": describe_tensors(replicated.items())}
        users = add_up(state, _OPERATION, used, signature)
        if size == 1:
            return

        kinds: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for parameter, count in zip(replicated.values(), users, strict=True):
            if count:
                grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = grad
                kinds.setdefault((grad.device, grad.dtype), []).append(grad)
        for grads in kinds.values():
            _average(grads, group, size)
        for parameter in experts:
            if parameter.grad is not None:
                parameter.grad.div_(size)
        add_up(state, _OPERATION, [])


def _sort_parameters(model: nn.Module, size: int) -> tuple[dict[str, Tensor], list[Tensor]]:
    """The replicated parameters by name, and the experts'."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; pass a torch.nn.Module")
    prefixes = []
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, MoE):
            if (spread := state_of_layer(module.ep).size) != size:
                raise ValueError(
                    f"the experts of {name or 'model'} are spread over {spread} ranks, but group "
                    f"has {size}; pass the group of their ExpertParallel"
                )
            prefixes.append(f"{name}.experts." if name else "experts.")
    # A parameter that is also used outside the experts is on every rank.
    names: dict[Tensor, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if getattr(parameter, "allreduce", True) and not name.startswith(tuple(prefixes)):
            names.setdefault(parameter, name)
    experts: list[Tensor] = [it for it in model.parameters() if it not in names]
    return {name: parameter for parameter, name in names.items()}, experts


def _average(grads: list[Tensor], group: GroupLike, size: int) -> None:
    """Rank r sums piece r of each bucket, and then all ranks collect the pieces."""
    packed = [grad.resolve_conj().contiguous() for grad in grads]
    flat = [(torch.view_as_real(it) if it.is_complex() else it).view(-1) for it in packed]
    for parts in _buckets(flat, BUCKET_BYTES // flat[0].itemsize):
        lengths = [len(part) for part in parts]
        spare = -sum(lengths) % size
        bucket = torch.cat([*parts, parts[0].new_zeros(spare)]).view(size, -1)
        first, *others = global_scatter(bucket, [1] * size, [1] * size, group)
        total = first.to(torch.promote_types(first.dtype, torch.float32))
        for other in others:
            total += other
        bucket[state_of(group).rank] = total.div_(size)
        partial_allgather(bucket, group, out=bucket)
        for part, mean in zip(
            parts, bucket.view(-1).split_with_sizes([*lengths, spare]), strict=False
        ):
            part.copy_(mean)
    for grad, mean in zip(grads, packed, strict=True):
        if mean is not grad:
            grad.copy_(mean)


def _buckets(tensors: list[Tensor], capacity: int) -> Iterator[list[Tensor]]:
    """Consecutive slices of flat tensors, ``capacity`` elements at a time."""
    parts: list[Tensor] = []
    room = capacity
    for rest in tensors:
        while len(rest):
            parts.append(rest[:room])
            rest, room = rest[room:], room - len(parts[-1])
            if not room:
                yield parts
                parts, room = [], capacity
    if parts:
        yield parts
