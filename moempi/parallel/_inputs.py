"""Check the arguments of the layer's calls, and turn them into 2-D buffers."""

import math

from moempi.devices._arguments import (
    as_rows,
    check_ndim,
    check_rows,
    check_shape,
    check_slots,
    inspect_ids,
    inspect_movable,
    inspect_summable,
    take_numbers,
    take_weights,
)
from moempi.devices._dtypes import DType
from moempi.devices._interface import Array, Buffer, Device, Shape
from moempi.parallel._placement import Placement
from moempi.parallel._plan import Handle, Plan

DROP_POLICIES = ("position", "weight")


def leading_shape(device: Device, x: Array) -> Shape:
    shape, _ = inspect_movable(device, "x", x)
    if not shape:
        raise ValueError("x has no axes; pass [..., width] tokens")
    check_rows("tokens in x", math.prod(shape[:-1]))
    return shape[:-1]


def _check_leading(name: str, shape: Shape, leading: Shape, last: str) -> None:
    if not shape or shape[:-1] != leading:
        wanted = ", ".join([*map(str, leading), last])
        raise ValueError(f"{name} has shape {shape}; pass one row for each token: [{wanted}]")


def take_tokens(device: Device, x: Array, scale: Array | None, leading: Shape) -> list[Buffer]:
    """The tokens and, if there are any, their scales."""
    arrays = {"x": x} if scale is None else {"x": x, "scale": scale}
    for name, array in arrays.items():
        _check_leading(name, inspect_movable(device, name, array)[0], leading, "width")
    return [as_rows(device.take(array), len(leading)) for array in arrays.values()]


def token_terms(sources: list[Buffer]) -> dict[str, object]:
    scale = f"{sources[1].shape[1]} x {sources[1].dtype}" if len(sources) > 1 else None
    return {"dtype": sources[0].dtype, "width": sources[0].shape[1], "scale_of_a_token": scale}


def take_routing(
    device: Device, topk_idx: Array, topk_weights: Array, leading: Shape
) -> tuple[Buffer, Buffer]:
    shape, _ = inspect_ids(device, "topk_idx", topk_idx)
    _check_leading("topk_idx", shape, leading, "k")
    check_slots("topk_idx", math.prod(leading), shape[-1])
    weights_shape, _ = inspect_summable(device, "topk_weights", topk_weights)
    check_shape("topk_weights", weights_shape, shape, "the shape of topk_idx")
    return (
        as_rows(take_numbers(device, topk_idx), len(leading)),
        as_rows(take_weights(device, topk_weights), len(leading)),
    )


def check_drop(drop: object) -> None:
    if not isinstance(drop, str) or drop not in DROP_POLICIES:
        error = ValueError if isinstance(drop, str) else TypeError
        raise error(f"drop is {drop!r:.40}; pass 'position' or 'weight'")


def plan_of(handle: object, placement: Placement, device: Device) -> Plan:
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
    return plan


def take_expert_rows(device: Device, name: str, rows: Array, plan: Plan) -> tuple[Buffer, DType]:
    """Summable ``[R, H]`` rows, and the dtype that they came in."""
    shape, dtype = inspect_summable(device, name, rows)
    check_ndim(name, shape, 2, "[rows, width]")
    check_shape(name, shape, (plan.layout.num_rows, shape[1]), "one row for each row of batch.x")
    return take_numbers(device, rows), dtype


def take_row_values(device: Device, name: str, values: Array, plan: Plan) -> Buffer:
    shape, _ = inspect_summable(device, name, values)
    if shape != (plan.layout.num_rows, 1):
        check_shape(name, shape, (plan.layout.num_rows,), "the shape of batch.weights")
    return take_weights(device, values).reshape(-1)


def take_output_gradient(device: Device, gradient: Array, y: Buffer, plan: Plan) -> Buffer:
    shape, _ = inspect_summable(device, "grad_out", gradient)
    check_shape("grad_out", shape, (*plan.leading, y.shape[1]), "the shape of combine's result")
    buffer = take_numbers(device, gradient)
    if buffer.dtype != y.dtype:
        raise TypeError(f"grad_out has dtype {buffer.dtype}; pass y's dtype, which is {y.dtype}")
    return as_rows(buffer, len(plan.leading))
