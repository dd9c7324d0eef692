"""Keep the ranks in step, though each has a graph and errors of its own.

Autograd runs the nodes that a loss depends on, the newest first. So the collectives of a backward
pass line up if every rank has the same nodes, and reaches them:

- Ranks agree on whether a call gets a node. An *anchor* gives it one where no input needs
  gradients.
- A *link* leads from each combine's node to its dispatch's, whatever the experts did in between.
- Every node saves a tensor, and unpacks it before it communicates. Activation checkpointing then
  replays the same calls, at the same point, on every rank.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
import torch

from moempi.comm._verdict import is_shared
from moempi.devices._dtypes import INT64, HostArray
from moempi.parallel._layer import ExpertParallel

if TYPE_CHECKING:
    from moempi.comm._context import Context

Function = TypeVar("Function", bound=Callable[..., Any])


def eager(function: Function) -> Function:
    """Keep ``torch.compile`` out of a function, where it would take NumPy calls for tensors'."""
    return cast(Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


def node(function: Any, *arguments: object) -> Any:
    """Apply an autograd function. Only some releases of torch give ``apply`` a type."""
    return function.apply(*arguments)


def context_of_layer(ep: object) -> Context:
    if not isinstance(ep, ExpertParallel):
        raise TypeError(f"ep is of type {type(ep).__name__}; pass a moempi.ExpertParallel")
    return ep._context


@contextlib.contextmanager
def errors_shared(context: Context, operation: str) -> Iterator[None]:
    """Raise a block's error on all ranks, by answering their next collective with it."""
    try:
        yield
    except Exception as error:
        # Checkpointing ends a replay by raising, as soon as it has the tensors that it wants.
        replayed = type(error).__name__ == "_StopRecomputationError"
        if replayed or is_shared(error) or context.link.failure is not None:
            raise
        with context.call(operation):
            raise


def add_up(
    context: Context,
    operation: str,
    numbers: Sequence[int] | HostArray,
    terms: Mapping[str, object] | None = None,
    serial: int = 0,
) -> HostArray:
    """The sum of all ranks' integers or flags, in one round. The terms must settle how many."""
    with context.call(operation) as call:
        mine = np.empty((call.link.size, len(numbers)), INT64)
        mine[:] = numbers
        total: HostArray = call.agree(None, mine, terms, serial=serial, last=True).sum(axis=0)
        return total


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is of type {type(value).__name__}; pass a torch tensor")


def needs_gradients(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def anchor(like: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, device=like.device, requires_grad=True)


def begin_backward(ctx: Any, operation: str) -> tuple[torch.Tensor, ...]:
    """A node's saved tensors. Unpacking them may replay a checkpoint, collectives and all."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"moempi.torch.{operation} can be differentiated only once; run the backward pass "
            "without create_graph=True"
        )
    saved: tuple[torch.Tensor, ...] = ctx.saved_tensors
    return saved
