"""Check the arguments of the layer's calls, and turn them into 2-D buffers."""

import functools
import math
from typing import TYPE_CHECKING

from moempi.comm._terms import Terms, as_text
from moempi.devices._arguments import (
    as_int,
    as_rows,
    check_integers,
    check_movable,
    check_ndim,
    check_rows,
    check_shape,
    check_slots,
    check_summable,
    inspect_summable,
    take_weights,
    weight_dtype,
)
from moempi.devices._buffer import Array, Buffer, Form, Shape
from moempi.devices._device import Device
from moempi.devices._dtypes import DType
from moempi.parallel._placement import Placement
from moempi.parallel._plan import Handle, Plan, Request
from moempi.parallel._small import AnyPlan

if TYPE_CHECKING:
    from moempi.comm._call import Call

DROP_POLICIES = ("position", "weight")


def take_tokens(device: Device, x: Array, scale: Array | None, leading: Shape) -> list[Buffer]:
    """The tokens and, if there are any, their scales, once they are checked."""
    tokens = as_rows(device.arrays.take(x), len(leading))
    return [tokens] if scale is None else [tokens, as_rows(device.arrays.take(scale), len(leading))]


def token_terms(x: Form, scale: Form | None, leading: Shape) -> dict[str, object]:
    """Check the tokens and their scales, and say what ranks must agree on."""
    for name, form in ("x", x), ("scale", scale):
        if form is not None:
            check_movable(name, form[1])
            _check_leading(name, form[0], leading, "width")
    scales = None if scale is None else f"{scale[0][-1]} x {as_text(scale[1])}"
    return {"dtype": x[1], "width": x[0][-1], "scale_of_a_token": scales}


def _check_leading(name: str, shape: Shape, leading: Shape, last: str) -> None:
    if not shape or shape[:-1] != leading:
        wanted = ", ".join([*map(str, leading), last])
        raise ValueError(f"{name} has shape {shape}; pass one row for each token: [{wanted}]")


@functools.lru_cache(maxsize=1024)
def _dispatch_terms(
    layer: Terms,
    x: Form,
    ids: Form,
    weights: Form,
    scale: Form | None,
    capacity: int | None,
    drop: str,
) -> Terms:
    """All the checks that need only shapes and dtypes, which seldom change between steps."""
    check_movable("x", x[1])
    if not x[0]:
        raise ValueError("x has no axes; pass [..., width] tokens")
    leading = x[0][:-1]
    check_rows("tokens in x", math.prod(leading))
    check_integers("topk_idx", ids[1])
    _check_leading("topk_idx", ids[0], leading, "k")
    check_slots("topk_idx", math.prod(leading), ids[0][-1])
    check_summable("topk_weights", weights[1])
    check_shape("topk_weights", weights[0], ids[0], "the shape of topk_idx")
    routing = {"k": ids[0][-1], "weight_dtype": weight_dtype(weights[1])}
    options = {"capacity": capacity, "drop": drop}
    return Terms({**layer.values, **token_terms(x, scale, leading), **routing, **options})


def take_request(
    device: Device,
    layer: Terms,
    x: Array,
    topk_idx: Array,
    topk_weights: Array,
    scale: Array | None,
    capacity: int | None,
    drop: str,
) -> Request:
    if capacity is not None:
        capacity = as_int("capacity", capacity, 0, 2**63 - 1)
    _check_drop(drop)
    inspect = device.arrays.inspect
    form, scales = inspect(x), None if scale is None else inspect(scale)
    terms = _dispatch_terms(
        layer, form, inspect(topk_idx), inspect(topk_weights), scales, capacity, drop
    )
    leading = form[0][:-1]
    ids = as_rows(device.arrays.take_numbers(topk_idx), len(leading))
    weights = as_rows(take_weights(device, topk_weights), len(leading))
    sources = take_tokens(device, x, scale, leading)
    return Request(device, terms, leading, sources, ids, weights, capacity, drop)


def _check_drop(drop: object) -> None:
    if not isinstance(drop, str) or drop not in DROP_POLICIES:
        error = ValueError if isinstance(drop, str) else TypeError
        raise error(f"drop is {drop!r:.40}; pass 'position' or 'weight'")


def plan_of(call: "Call", handle: object, placement: Placement, device: Device) -> AnyPlan:
    if not isinstance(handle, Handle):
        raise TypeError(f"handle is of type {type(handle).__name__}; pass batch.handle")
    plan = handle._plan
    if plan.placement is not placement:
        raise ValueError("the handle is from another ExpertParallel; pass it to that one")
    if plan.device.place != device.place:
        error = ValueError if plan.device.on_host == device.on_host else TypeError
        raise error(
            f"the arrays are on {device.place}, but the handle's dispatch ran on "
            f"{plan.device.place}; pass arrays on that device"
        )
    if handle._made is not None and handle._made[0] != device.streams.current():
        call.borrow(device, plan, handle._made[1])
    return plan


def take_expert_rows(device: Device, name: str, rows: Array, plan: AnyPlan) -> tuple[Buffer, DType]:
    """Summable ``[R, H]`` rows, and the dtype that they came in."""
    shape, dtype = inspect_summable(device, name, rows)
    check_ndim(name, shape, 2, "[rows, width]")
    check_shape(name, shape, (plan.layout.num_rows, shape[1]), "one row for each row of batch.x")
    return device.arrays.take_numbers(rows), dtype


def take_row_values(device: Device, name: str, values: Array, plan: AnyPlan) -> Buffer:
    shape, _ = inspect_summable(device, name, values)
    if shape != (plan.layout.num_rows, 1):
        check_shape(name, shape, (plan.layout.num_rows,), "the shape of batch.weights")
    return take_weights(device, values).reshape((-1,))


def take_output_gradient(device: Device, gradient: Array, y: Buffer, plan: Plan) -> Buffer:
    shape, _ = inspect_summable(device, "grad_out", gradient)
    check_shape("grad_out", shape, (*plan.leading, y.shape[1]), "the shape of combine's result")
    buffer = device.arrays.take_numbers(gradient)
    if buffer.dtype != y.dtype:
        raise TypeError(f"grad_out has dtype {buffer.dtype}; pass y's dtype, which is {y.dtype}")
    return as_rows(buffer, len(plan.leading))
