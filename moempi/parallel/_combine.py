"""Rows back from the experts, summed into their tokens."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from moempi.devices._arguments import as_flag, as_float
from moempi.devices._buffer import Array, Buffer
from moempi.devices._device import Device
from moempi.devices._dtypes import wide_float
from moempi.devices._lookup import device_of
from moempi.parallel import _inputs, _small
from moempi.parallel._exchange import Inbound, far_blocks
from moempi.parallel._inputs import Layer
from moempi.parallel._plan import Handle, Hop, Plan, PostedPlan, Relay

if TYPE_CHECKING:
    from moempi.comm._collective import Collective


class Combine:
    """Making it checks and takes the arguments. Running it is collective."""

    def __init__(self, layer: Layer, y: Array, handle: Handle, weighted: bool) -> None:
        self.device = device = device_of(y=y)
        self._layer, self._plan = layer, _inputs.plan_of(handle, layer, device)
        self._rows, self._dtype = _inputs.take_expert_rows(device, "y", y, self._plan)
        self._weighted = as_flag("weighted", weighted)

    def copy_inputs(self) -> Combine:
        """Let the caller write to them before this has run."""
        self._rows = self.device.arrays.snapshot(self._rows)
        return self

    def run(self, call: Collective) -> Array:
        device, plan, y = self.device, self._plan, self._rows
        signature = _inputs.sum_signature(y.dtype, y.shape[1], self._weighted, False)
        if isinstance(plan, PostedPlan):
            out = _small.combine(call, device, plan, y, self._weighted, signature)
            if out is not None:
                return device.arrays.give(out, self._dtype)
            plan = _small.full_plan(plan, self._layer, device)
        _inputs.borrow(call, device, plan)
        total = start_sum(device, self._layer, plan, y, self._weighted)
        call.prepare(device, total, signature, plan.serial)
        return device.arrays.give(total.run(call), self._dtype)

    def lend(self, out: Array, lend: Callable[[Array], Array]) -> Array:
        return lend(out)


def start_sum(device: Device, layer: Layer, plan: Plan, y: Buffer, weighted: bool) -> Sum:
    """The exchange that sums ``[R, H]`` rows into their tokens, in the layer's order."""
    if plan.slot_sum is not None:
        return SumAtHome(device, plan, y, plan.slot_sum[0].hop, plan.slot_sum[1], weighted)
    if plan.relay is not None and layer.node_sums:
        return SumByNode(device, plan, y, plan.relay, weighted)
    return Sum(device, plan, y, plan.direct, plan.weights, weighted)


class Sum:
    """Each rank sums its experts' rows for a token, and the token's rank adds the ranks' sums."""

    def __init__(
        self, device: Device, plan: Plan, y: Buffer, hop: Hop, weights: Buffer, weighted: bool
    ) -> None:
        self._kernels, self._plan, self._y, self._hop = device.kernels, plan, y, hop
        self._weights = as_float(device, weights, wide_float(y.dtype)) if weighted else None
        self._out = device.arrays.result((plan.direct.map.shape[0], y.shape[1]), y.dtype)
        self._back = self._inbound(device)

    def _inbound(self, device: Device) -> Inbound:
        return Inbound(device, self._plan.paths, self._plan.experts.rank, self._hop, self._y)

    @property
    def window_bytes(self) -> int:
        return self._back.window_bytes

    def allocate(self, shared: bool) -> None:
        self._back.allocate(shared)

    def run(self, call: Collective) -> Buffer:
        """The ``[..., H]`` result, once the call has committed."""
        self._add_up(call)
        leading, out = self._plan.leading, self._out
        return out if len(leading) == 1 else out.reshape((*leading, out.shape[1]))

    def _add_up(self, call: Collective) -> None:
        self._gather_and_add(call, self._back, self._hop, self._out)

    def _make(self, span: slice, out: Buffer) -> None:
        self._kernels.reduce_rows(self._y, self._plan.rows[span], self._weights, out)

    def _gather_and_add(self, call: Collective, back: Inbound, hop: Hop, out: Buffer) -> None:
        own = back.run(call, self._make, own=False)
        if own is None:
            self._kernels.reduce_rows(back.inbox, hop.map, None, out)
        else:
            rows, place = self._plan.rows[own], hop.send.spans[self._plan.experts.rank]
            self._kernels.reduce_twice(
                self._y, rows, self._weights, back.inbox, place, hop.map, out
            )


class SumAtHome(Sum):
    """Every row goes back as it is, so the order of a sum depends on no placement."""

    def _add_up(self, call: Collective) -> None:
        self._back.run(call, self._make, own=True)
        self._kernels.reduce_rows(self._back.inbox, self._hop.map, self._weights, self._out)

    def _make(self, span: slice, out: Buffer) -> None:
        if self._plan.slot_sum is not None:
            self._kernels.gather_rows(self._y, self._plan.slot_sum[0].rows[span], out)


class SumByNode(Sum):
    """The ranks' sums go back along the relay, so a node adds its own up before they cross."""

    def __init__(self, device: Device, plan: Plan, y: Buffer, relay: Relay, weighted: bool) -> None:
        self._relay, rank = relay, plan.experts.rank
        super().__init__(device, plan, y, plan.direct, plan.weights, weighted)
        self._to_gateway = Inbound(device, plan.paths, rank, relay.onward, y, in_node=True)
        self._outbox = device.arrays.empty((relay.recv.total, y.shape[1]), y.dtype)
        self._inbox = device.arrays.empty((relay.send.total, y.shape[1]), y.dtype)

    def _inbound(self, device: Device) -> Inbound:
        plan, after = self._plan, self._relay.onward
        given = plan.paths, plan.experts.rank, plan.direct, self._y
        return Inbound(device, *given, in_node=True, after=after)

    @property
    def window_bytes(self) -> int:
        return self._to_gateway.window_bytes + self._back.window_bytes

    def allocate(self, shared: bool) -> None:
        self._to_gateway.allocate(shared)
        self._back.allocate(shared)

    def _add_up(self, call: Collective) -> None:
        relay, experts = self._relay, self._plan.experts
        self._gather_and_add(call, self._to_gateway, relay.onward, self._outbox)
        sends = relay.recv.blocks(self._outbox, experts.sources[experts.rank])
        receives = far_blocks(self._plan, relay, [self._inbox])
        self._back.run(call, self._make, own=True, others=(sends, receives))
        # This node's sum is made on the way. Places past its ranks' inbox are other nodes'.
        own = relay.send.spans[experts.node]
        first = self._back.inbox, relay.places[own], None
        self._kernels.reduce_twice(*first, self._inbox, own, relay.map, self._out)
