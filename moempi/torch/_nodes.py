"""A collective call's nodes in the autograd graph.

Autograd runs the nodes that a loss depends on, the newest first. So the collectives of a backward
pass line up if every rank has the same nodes, and reaches them:

- A call has two nodes. The first, made when it starts, does its collectives. The second, made when
  it is waited for, only hands the gradients over, so ranks may wait in any order.
- Ranks agree, by flags in the call's own round, on whether there is a second. An *anchor* gives
  the first a place in the graph where no input needs gradients.
- A *link* leads from each combine's node to its dispatch's, whatever the experts did in between.
- Every first node saves a tensor, and unpacks it before it communicates. Activation checkpointing
  then replays the same calls, at the same point, on every rank.

The calls of a ``Chain`` are waited for in one order on all ranks. There the second node starts the
backward pass's collective and the first waits for it, so that it overlaps the nodes in between.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from moempi.comm._work import Job, Task, Work
from moempi.comm.control._signature import Signature
from moempi.torch._ranks import errors_shared, node

if TYPE_CHECKING:
    from moempi.comm._collective import Collective
    from moempi.comm._state import GroupState

Gradients = Sequence[torch.Tensor | None]


class Flagged:
    """A layer's call that also tells each rank which of some flags are set on any."""

    def __init__(
        self,
        task: Task[Any],
        flags: Sequence[bool],
        signature: Signature | None = None,
        succeed: Callable[[], None] = lambda: None,
    ) -> None:
        self._task, self._flags, self._signature, self._succeed = task, flags, signature, succeed
        self.device = task.device

    def run(self, call: Collective) -> tuple[Any, list[bool]]:
        for index, flag in enumerate(self._flags):
            call.flags |= flag * call.FIRST_FREE_FLAG << index
        call.signature = () if self._signature is None else (self._signature,)
        result, flags = self._task.run(call), call.flags // call.FIRST_FREE_FLAG
        self._succeed()
        return result, [bool(flags >> index & 1) for index in range(len(self._flags))]

    def lend(self, result: tuple[Any, list[bool]], lend: Callable[[Any], Any]) -> Any:
        return self._task.lend(result[0], lend), result[1]


class Chain:
    """Started calls that fail together: after one has failed, the later ones are not made.

    So a rank with an error of its own has only one call of the others' to answer.
    """

    def __init__(self, state: GroupState) -> None:
        self._state = state
        self._jobs: list[Job] = []

    def start(self, operation: str, prepare: Callable[[], Flagged]) -> Job:
        job = self._state.start(operation, prepare, self._jobs[-1] if self._jobs else None)
        self._jobs.append(job)
        return job

    @contextlib.contextmanager
    def errors_shared(self, operation: str) -> Iterator[None]:
        """A call's error, which all ranks have already, goes before the block's own."""
        with errors_shared(self._state, operation):
            try:
                yield
            except Exception:
                jobs, self._jobs = self._jobs, []
                for job in jobs:
                    job.join()
                failed = [job for job in jobs if job.error is not None]
                for job in failed:
                    job.dismiss()
                if failed:
                    failed[0].collect()
                raise


class Pending:
    """What a call's two nodes share."""

    reverse: Callable[[Gradients, Sequence[torch.Tensor]], Flagged]
    """Makes the backward pass's call, of the results' gradients and the saved tensors."""

    def __init__(
        self, state: GroupState, name: str, prepare: Callable[[], Flagged], started: bool | Chain
    ) -> None:
        self._state, self._name, self._started = state, name, started
        self.chain = started if isinstance(started, Chain) else None
        self._call: tuple[str, Callable[[], Flagged]] | None
        self._call = operation_name(name, torch.is_grad_enabled()), prepare
        self.outputs: Any = None
        """The tensors for the second node to return."""
        self.saved: Sequence[torch.Tensor] = ()
        """In a chain, those for it to save."""
        self.gradients: Gradients = ()
        """The outputs' gradients, for the first node to take."""
        self._backward: Job | None = None

    def launch(self) -> None:
        """Make the call, or start it. Gradients are off."""
        if self._call is not None:
            (operation, prepare), self._call = self._call, None
            if self._started:
                self.outputs = (self.chain or self._state).start(operation, prepare)
            else:
                self.outputs = self._state.run(operation, lambda call: prepare().run(call))

    def then(self, finish: Callable[[Any], Any]) -> Any:
        """``finish`` of the call's result and flags; or if it was started, a ``Work`` of that."""
        outputs, self.outputs = self.outputs, None
        return Work(outputs, finish) if isinstance(outputs, Job) else finish(outputs)

    def hand_over(self, ctx: Any, gradients: Gradients) -> None:
        """The second node's backward step."""
        self.gradients = gradients
        if self.chain is not None:
            with self.chain.errors_shared(operation := f"{self._name}_backward"):
                saved = begin_backward(ctx, self._name)
                self._backward = self.chain.start(operation, lambda: self.reverse(gradients, saved))

    def backward(self, ctx: Any) -> tuple[Any, list[bool]]:
        """The first node's: the result and the flags of the ``reverse`` call."""
        gradients, job, operation = self.gradients, self._backward, f"{self._name}_backward"
        self.gradients, self._backward = (), None
        if job is not None and self.chain is not None:
            with self.chain.errors_shared(operation):
                return Work[Any](job).wait()  # type: ignore[no-any-return]
        with errors_shared(self._state, operation):
            saved = begin_backward(ctx, self._name)
            return self._state.run(operation, lambda call: self.reverse(gradients, saved).run(call))


class HandOver(torch.autograd.Function):
    """A call's second node. It joins the results to the graph, in whatever mode ``wait`` is."""

    @staticmethod
    def forward(
        ctx: Any, token: torch.Tensor, pending: Pending, wanted: Sequence[bool], zeros: bool
    ) -> Any:
        outputs, pending.outputs, ctx.pending = pending.outputs, None, pending
        ctx.mark_non_differentiable(*(it for it, by in zip(outputs, wanted, strict=True) if not by))
        ctx.set_materialize_grads(zeros)
        ctx.save_for_backward(*pending.saved)
        pending.saved = ()
        ctx.nothing = token.detach()
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        ctx.pending.hand_over(ctx, gradients)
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


def operation_name(name: str, tracking: bool) -> str:
    """Ranks compare it, and so their grad modes."""
    return f"{name} in grad mode" if tracking else name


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
