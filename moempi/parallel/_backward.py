"""The gradients of dispatch and combine. Each is the other's exchange, on the same plan."""

from __future__ import annotations

from typing import TYPE_CHECKING

from moempi.comm.control._signature import Signature
from moempi.devices._arguments import as_flag, as_float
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


def dispatch_backward(
    call: Collective, layer: Layer, grad_rows: Array, handle: Handle, grad_weights: Array | None
) -> tuple[Array, Array | None]:
    device = device_of(grad_rows=grad_rows, grad_weights=grad_weights)
    plan = full_plan(handle, layer, device)
    _inputs.borrow(call, device, plan)
    rows, dtype = _inputs.take_expert_rows(device, "grad_rows", grad_rows, plan)
    home = None
    if grad_weights is not None:
        values = _inputs.take_row_values(device, "grad_weights", grad_weights, plan)
        values = as_float(device, values, plan.weights.dtype)
        home = SlotValues(device, plan.paths, layer.state.rank, slots_of(plan, device), values)
    total = start_sum(device, layer, plan, rows, False)
    signature = _inputs.sum_signature(rows.dtype, rows.shape[1], False, home is not None)
    call.prepare(device, total, signature, plan.serial)

    grad_x = device.arrays.give(total.run(call), dtype)
    if home is None:
        return grad_x, None
    return grad_x, device.arrays.give(home.run(call).reshape((*plan.leading, plan.rows.shape[1])))


def combine_backward(
    call: Collective, layer: Layer, grad_out: Array, y: Array, handle: Handle, weighted: bool
) -> tuple[Array, Array | None]:
    device = device_of(grad_out=grad_out, y=y)
    arrays, plan = device.arrays, full_plan(handle, layer, device)
    _inputs.borrow(call, device, plan)
    weighted = as_flag("weighted", weighted)
    rows, dtype = _inputs.take_expert_rows(device, "y", y, plan)
    gradient = _inputs.take_output_gradient(device, grad_out, rows, plan)
    out = arrays.result(rows.shape, rows.dtype)
    if weighted:
        weights = as_float(device, plan.weights, wide_float(rows.dtype))
        dots = arrays.empty(weights.shape, weights.dtype)
        same = dots.dtype == plan.weights.dtype
        values: Buffer = dots if same else arrays.empty(dots.shape, plan.weights.dtype)
        home = SlotValues(device, plan.paths, layer.state.rank, slots_of(plan, device), values)
    outbound = Outbound(device, plan, [gradient])
    signature = Signature({"dtype": rows.dtype, "width": rows.shape[1], "weighted_flag": weighted})
    call.prepare(device, outbound, signature, plan.serial)

    labels = plan.labels
    for span, (source,), in_place, _ in outbound.parts(call):
        maps = plan.rows[span], plan.tokens[span] if in_place else None, labels
        if weighted:
            device.kernels.scatter_gradient(source, *maps, weights, rows, out, dots)
        else:
            device.kernels.scatter_rows([(source, out)], *maps)
        labels = None
    if not weighted:
        return arrays.give(out, dtype), None
    if not same:
        arrays.convert(dots, values)
    grad_weights = home.run(call).reshape((*plan.leading, plan.rows.shape[1]))
    return arrays.give(out, dtype), arrays.give(grad_weights)
