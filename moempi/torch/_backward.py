"""What follows a backward pass that has been through a layer.

If it ends under DDP, the experts' gradients are averaged as DDP has averaged the rest. If it raises
between a combine and its dispatch, the other ranks are waiting in the latter, and are told.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import TYPE_CHECKING, NoReturn

from torch.nn.parallel import DistributedDataParallel

from moempi.parallel import ExpertParallel, Handle
from moempi.torch._compat import active_ddp, after_backward, backward_pass
from moempi.torch._distributed import group_of
from moempi.torch._gradients import average_beside
from moempi.torch._parameters import check_ddp
from moempi.torch._ranks import recomputing, state_of_layer

if TYPE_CHECKING:
    from moempi.comm._state import GroupState
    from moempi.torch._nodes import Chain

_wrappers: weakref.WeakKeyDictionary[ExpertParallel, weakref.ref[DistributedDataParallel]] = (
    weakref.WeakKeyDictionary()
)
_passes: weakref.WeakValueDictionary[int | None, _Pass] = weakref.WeakValueDictionary()
"""Only autograd holds on to each."""


class _Pass:
    def __init__(self) -> None:
        self.wrappers: dict[DistributedDataParallel, GroupState] = {}
        self.between: dict[int, tuple[GroupState, Chain | None, int]] = {}
        """By the id of a handle: where to answer for it, and how many calls had failed there."""

    def __call__(self) -> None:
        self.between.clear()
        for ddp, state in self.wrappers.items():
            if ddp.require_forward_param_sync and (state.size > 1 or ddp.parameters_to_ignore):
                average_beside(ddp, state, group_of(ddp.process_group))

    def __del__(self) -> None:
        waiting = {it[0]: it for it in self.between.values()}
        for state, chain, failures in waiting.values():
            if state.failures == failures and state.life.usable:
                with contextlib.suppress(RuntimeError):  # This MPI cannot start calls.
                    (chain or state).start("dispatch_backward", _fail).dismiss()


def _fail() -> NoReturn:
    raise RuntimeError("an expert's backward pass has raised; see that rank's own error")


def _this_pass() -> _Pass:
    if (found := _passes.get(number := backward_pass())) is None:
        after_backward(found := _passes.setdefault(number, _Pass()))
    return found


def wrapper_of(ep: ExpertParallel) -> DistributedDataParallel | None:
    """In a combine: the DDP round it, for ``enter_experts``."""
    state = state_of_layer(ep)
    if recomputing():  # A reentrant checkpoint's own pass will end before DDP's.
        if ep in _wrappers and (last := _wrappers[ep]()) is not None:
            _this_pass().wrappers.setdefault(last, state)
        return None
    if (ddp := active_ddp()) is not None:
        check_ddp(ddp, state.size > 1)
        _wrappers[ep] = weakref.ref(ddp)
    return ddp


def enter_experts(
    ep: ExpertParallel,
    handle: Handle | None,
    chain: Chain | None,
    ddp: DistributedDataParallel | None,
) -> None:
    """In a combine's backward call. ``handle`` is None unless its dispatch will have one too."""
    state = state_of_layer(ep)
    if not recomputing():  # The custom op has been called by itself.
        return
    if ddp is not None:
        _this_pass().wrappers.setdefault(ddp, state)
    if handle is not None and state.size > 1:
        _this_pass().between[id(handle)] = state, chain, state.failures


def leave_experts(handle: Handle) -> None:
    """In a dispatch's backward call."""
    if (found := _passes.get(backward_pass())) is not None:
        found.between.pop(id(handle), None)
