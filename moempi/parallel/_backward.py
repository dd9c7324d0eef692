"""The gradients of dispatch and combine. Each is the other's exchange, on the same plan."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from moempi.comm.control._signature import Signature
from moempi.devices._arguments import as_flag, as_float, as_rows
from moempi.devices._buffer import Array, Buffer
from moempi.devices._dtypes import wide_float
from moempi.devices._lookup import device_of
from moempi.parallel import _inputs
from moempi.parallel._combine import start_sum
from moempi.parallel._exchange import Outbound, SlotValues
from moempi.parallel._inputs import Layer
from moempi.parallel._plan import Handle
from moempi.parallel._slots import slots_of
from moempi.parallel._small import full_plan

if TYPE_CHECKING:
    from moempi.comm._collective import Collective

Gradients: TypeAlias = tuple[Array, Array | None]
NOT_KEPT = object()
"""In place of the ``y`` of an unweighted combine, which serves only to check ``grad_out``."""


class _Backward:
    """Making one checks and takes the arguments. Running it is collective."""

    def lend(self, gradients: Gradients, lend: Callable[[Array], Array]) -> Gradients:
        of_rows, of_weights = gradients
        return lend(of_rows), None if of_weights is None else lend(of_weights)


class DispatchBackward(_Backward):
    def __init__(
        self, layer: Layer, grad_rows: Array, handle: Handle, grad_weights: Array | None
    ) -> None:
        self.device = device = device_of(grad_rows=grad_rows, grad_weights=grad_weights)
        self._layer, self._plan = layer, full_plan(handle, layer, device)
        self._rows, self._dtype = _inputs.take_expert_rows(
            device, "grad_rows", grad_rows, self._plan
        )
        self._values = None
        if grad_weights is not None:
            self._values = _inputs.take_row_values(device, "grad_weights", grad_weights, self._plan)

    def run(self, call: Collective) -> Gradients:
        device, layer, plan, rows = self.device, self._layer, self._plan, self._rows
        _inputs.borrow(call, device, plan)
        home = None
        if self._values is not None:
            values = as_float(device, self._values, plan.weights.dtype)
            home = SlotValues(device, plan.paths, layer.state.rank, slots_of(plan, device), values)
        total = start_sum(device, layer, plan, rows, False)
        signature = _inputs.sum_signature(rows.dtype, rows.shape[1], False, home is not None)
        call.prepare(device, total, signature, plan.serial)

        grad_x = device.arrays.give(total.run(call), self._dtype)
        if home is None:
            return grad_x, None
        grad_weights = home.run(call).reshape((*plan.leading, plan.rows.shape[1]))
        return grad_x, device.arrays.give(grad_weights)


class CombineBackward(_Backward):
    def __init__(
        self, layer: Layer, grad_out: Array, y: Array, handle: Handle, weighted: bool
    ) -> None:
        kept = y is not NOT_KEPT
        self.device = device = device_of(grad_out=grad_out, y=y if kept else grad_out)
        self._layer, self._plan = layer, full_plan(handle, layer, device)
        self._weighted = as_flag("weighted", weighted)
        self._rows = None
        if kept:
            self._rows, self._dtype = _inputs.take_expert_rows(device, "y", y, self._plan)
            self._gradient = _inputs.take_output_gradient(device, grad_out, self._rows, self._plan)
        else:
            self._dtype = device.arrays.inspect(grad_out)[1]
            self._gradient = as_rows(device.arrays.take_numbers(grad_out), len(self._plan.leading))

    def run(self, call: Collective) -> Gradients:
        device, layer, plan, rows = self.device, self._layer, self._plan, self._rows
        arrays, gradient, weighted = device.arrays, self._gradient, self._weighted
        _inputs.borrow(call, device, plan)
        width, dtype = gradient.shape[1], gradient.dtype
        out = arrays.result((plan.layout.num_rows, width), dtype)
        if weighted:
            weights = as_float(device, plan.weights, wide_float(dtype))
            dots = arrays.empty(weights.shape, weights.dtype)
            same = dots.dtype == plan.weights.dtype
            values: Buffer = dots if same else arrays.empty(dots.shape, plan.weights.dtype)
            home = SlotValues(device, plan.paths, layer.state.rank, slots_of(plan, device), values)
        outbound = Outbound(device, plan, [gradient])
        signature = Signature({"dtype": dtype, "width": width, "weighted_flag": weighted})
        call.prepare(device, outbound, signature, plan.serial)

        labels = plan.labels
        for span, (source,), in_place, _ in outbound.parts(call):
            maps = plan.rows[span], plan.tokens[span] if in_place else None, labels
            if weighted and rows is not None:
                device.kernels.scatter_gradient(source, *maps, weights, rows, out, dots)
            else:
                device.kernels.scatter_rows([(source, out)], *maps)
            labels = None
        if not weighted:
            return arrays.give(out, self._dtype), None
        if not same:
            arrays.convert(dots, values)
        grad_weights = home.run(call).reshape((*plan.leading, plan.rows.shape[1]))
        return arrays.give(out, self._dtype), arrays.give(grad_weights)
