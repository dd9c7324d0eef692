"""Keep the ranks in step, though each has a graph and errors of its own.

Autograd runs the nodes that a loss depends on, the newest first. So the collectives of a backward
pass line up if every rank has the same nodes, and reaches them:

- A call has two nodes. The first, made when it starts, does its collectives. The second, made when
  it is waited for, only hands the gradients over, so ranks may wait in any order.
- Ranks agree, by flags in the call's own round, on whether there is a second. An *anchor* gives
  the first a place in the graph where no input needs gradients.
- A *link* leads from each combine's node to its dispatch's, whatever the experts did in between.
- Every first node saves a tensor, and unpacks it before it communicates. Activation checkpointing
  then replays the same calls, at the same point, on every rank.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
import torch

from moempi.comm._work import Job, Task, Work
from moempi.comm.control._signature import Signature
from moempi.devices._dtypes import INT64, HostArray
from moempi.parallel._layer import ExpertParallel

if TYPE_CHECKING:
    from moempi.comm._collective import Collective
    from moempi.comm._state import GroupState

Function = TypeVar("Function", bound=Callable[..., Any])


def eager(function: Function) -> Function:
    """Keep ``torch.compile`` out of a function, where it would take NumPy calls for tensors'."""
    return cast(Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


def node(function: Any, *arguments: object) -> Any:
    """Apply an autograd function. Only some releases of torch give ``apply`` a type."""
    return function.apply(*arguments)


def state_of_layer(ep: object) -> GroupState:
    if not isinstance(ep, ExpertParallel):
        raise TypeError(f"ep is of type {type(ep).__name__}; pass a moempi.ExpertParallel")
    return ep._state


@contextlib.contextmanager
def errors_shared(state: GroupState, operation: str) -> Iterator[None]:
    """Raise a block's error on all ranks, by answering their next collective with it."""
    try:
        yield
    except Exception as error:
        # Checkpointing ends a replay by raising, as soon as it has the tensors that it wants.
        replayed = type(error).__name__ == "_StopRecomputationError"
        if replayed or state.raised_everywhere(error) or not state.life.usable:
            raise

        def fail(call: Collective, cause: Exception = error) -> None:
            raise cause

        state.run(operation, fail)


def add_up(
    state: GroupState,
    operation: str,
    numbers: Sequence[int] | HostArray,
    signature: Mapping[str, object] | None = None,
    serial: int = 0,
) -> HostArray:
    """The sum of all ranks' integers or flags, in one round. The signature must settle how many."""

    def run(call: Collective) -> HostArray:
        call.sign(None, signature)
        return call.add_up(np.array(numbers, INT64), serial)

    return state.run(operation, run)


class Flagged:
    """A layer's call that also tells each rank which of some flags are set on any."""

    def __init__(self, task: Task[Any], flags: Sequence[bool], signature: Signature | None) -> None:
        self._task, self._flags, self._signature = task, flags, signature
        self.device = task.device

    def run(self, call: Collective) -> tuple[Any, list[bool]]:
        for index, flag in enumerate(self._flags):
            call.flags |= flag * call.FIRST_FREE_FLAG << index
        call.signature = () if self._signature is None else (self._signature,)
        result, flags = self._task.run(call), call.flags // call.FIRST_FREE_FLAG
        return result, [bool(flags >> index & 1) for index in range(len(self._flags))]

    def lend(self, result: tuple[Any, list[bool]], lend: Callable[[Any], Any]) -> Any:
        return self._task.lend(result[0], lend), result[1]


class Pending:
    """What a call's two nodes share."""

    def __init__(
        self, ep: ExpertParallel, operation: str, prepare: Callable[[], Flagged], started: bool
    ) -> None:
        self.ep, self._started = ep, started
        self._call: tuple[str, Callable[[], Flagged]] | None = operation, prepare
        self.outputs: Any = None
        """The tensors for the second node to return."""
        self.facts: Any = None
        """What the first node needs to know of them."""
        self.gradients: tuple[torch.Tensor | None, ...] = ()
        """Their gradients, for the first to take."""

    def launch(self) -> None:
        """Make the call, or start it. Gradients are off."""
        if self._call is not None:
            (operation, prepare), state, self._call = self._call, self.ep._state, None
            if self._started:
                self.outputs = state.start(operation, prepare)
            else:
                self.outputs = state.run(operation, lambda call: prepare().run(call))

    def then(self, finish: Callable[[Any], Any]) -> Any:
        """``finish`` of the call's result and flags; or if it was started, a ``Work`` of that."""
        outputs, self.outputs = self.outputs, None
        return Work(outputs, finish) if isinstance(outputs, Job) else finish(outputs)


class HandOver(torch.autograd.Function):
    """A call's second node. It joins the results to the graph, in whatever mode ``wait`` is."""

    @staticmethod
    def forward(
        ctx: Any, token: torch.Tensor, pending: Pending, wanted: Sequence[bool], zeros: bool
    ) -> Any:
        outputs, pending.outputs, ctx.pending = pending.outputs, None, pending
        ctx.mark_non_differentiable(*(it for it, by in zip(outputs, wanted, strict=True) if not by))
        ctx.set_materialize_grads(zeros)
        ctx.nothing = token.detach()
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        ctx.pending.gradients = gradients
        return ctx.nothing, None, None, None  # By a tensor, autograd orders the two nodes' streams.

    @classmethod
    def join(
        cls,
        token: torch.Tensor,
        pending: Pending,
        outputs: Sequence[torch.Tensor],
        wanted: list[bool],
        *,
        zeros: bool = False,
    ) -> Any:
        """The ``wanted`` outputs, differentiable. With ``zeros``, no gradient is None."""
        pending.outputs = tuple(outputs)
        with torch.inference_mode(False), torch.enable_grad():
            return node(cls, token, pending, wanted, zeros)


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
