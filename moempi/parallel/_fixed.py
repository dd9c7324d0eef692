"""The layer with fixed shapes, for decoding and CUDA graphs.

Its calls have no round in which ranks could learn of each other's errors. So a rank always takes
part, and remembers what was wrong until ``check``.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from moempi.comm.control._signature import Signature
from moempi.devices._arguments import (
    as_flag,
    as_float,
    as_int,
    as_rows,
    check_rows,
    check_shape,
    inspect_summable,
)
from moempi.devices._buffer import Array, Buffer, Form, Shape
from moempi.devices._device import Device
from moempi.devices._dtypes import INT32, signed, wide_float
from moempi.devices._fp8_format import scale_layout
from moempi.devices._limits import MAX_TOPK
from moempi.devices._lookup import device_of
from moempi.devices._streams import StreamOrder, not_capturable
from moempi.parallel._batch import Batch, FixedBatch
from moempi.parallel._inputs import Layer, check_dispatch
from moempi.parallel._plan import Handle, PostedPlan
from moempi.parallel._posts import Posts, lay_out, slab_bytes

if TYPE_CHECKING:
    from moempi.comm._collective import Collective


class _Checked(NamedTuple):
    """What follows from the forms of a dispatch's arguments."""

    leading: Shape
    new_ids: Callable[[], Buffer]


class Fixed:
    """What ``ExpertParallel.fixed`` returns. Every rank makes each call, in the same order."""

    def __init__(
        self, layer: Layer, like: Array, k: int, max_tokens: int, max_rows: int | None, fp8: bool
    ) -> None:
        self._layer, self._state, self._serial = layer, layer.state, 0
        self._problem: tuple[type[Exception], str] | None = None
        self._checked: dict[tuple[Form, Form, Form], _Checked] = {}
        self._state.run("fixed", lambda call: self._open(call, like, k, max_tokens, max_rows, fp8))
        # A round trip loads the kernels and connects NCCL's peers, which a capture does not allow.
        self._state.run("fixed", functools.partial(self._dispatch, None), agrees=False)
        self._state.run("fixed", functools.partial(self._combine, None, None, True), agrees=False)
        self.check()

    def _open(
        self, call: Collective, like: Array, k: int, tokens: int, max_rows: int | None, fp8: bool
    ) -> None:
        layer, state, experts = self._layer, self._state, self._layer.experts
        self._device = device = device_of(like=like)
        arrays, (shape, self._dtype) = device.arrays, inspect_summable(device, "like", like)
        if not shape:
            raise ValueError("like has no axes; pass an array whose last axis is the tokens' width")
        self._width, native = shape[-1], self._dtype.newbyteorder("=")
        self._fp8, topk = as_flag("fp8", fp8), as_int("k", k, 1, MAX_TOPK)
        tokens = as_int("max_tokens", tokens, 1)
        limit = None if max_rows is None else as_int("max_rows", max_rows, 0)
        padding = experts.num_experts * (layer.alignment - 1)
        check_rows("rows for all ranks' slots", 2 * state.size * tokens * topk + padding)
        options = wide_float(native), layer.alignment, layer.rank_invariant, limit
        layout, rows = lay_out(experts, topk, tokens, *options), [(self._width, self._dtype)]
        if self._fp8:
            rows = [(self._width, arrays.float8), scale_layout(self._width, False)]
        values = {"dtype": self._dtype, "width": self._width, "k": topk, "max_tokens": tokens}
        values |= {"max_rows": limit, "fp8_flag": self._fp8}
        call.agree(device, None, {**layer.signature.values, **values}, last=True)
        back = self._width * native.itemsize
        slab = state.slab(slab_bytes(layout, rows, back)) if device.on_host else None
        call.reopen()

        transport = call.transports.for_device(device)
        self._capturable = state.size == 1 or transport.returns_early
        load = layer.load if device.on_host else arrays.upload(np.zeros_like(layer.load))
        layout = layout._replace(shared=slab is not None)
        self._posts = Posts(device, layout, rows, slab, load, transport.heartbeat())
        self._posts.returning(self._width, native)
        if layer.node_sums:
            self._posts.sum_by_node(experts.nodes)
        self._new_rows = [arrays.allocator((layout.num_rows, n), it, result=True) for n, it in rows]
        self._no_rows = arrays.empty((0, self._width), native)
        if self._fp8:
            device.kernels.quantize_fp8(arrays.upload(np.zeros((1, self._width), native)), False)
        self._order = StreamOrder(device.streams)
        call.commit()

        state.fixed_layers += 1
        if not device.on_host:
            layer.device_loads.append((device, load))
        self._name = {"fixed_layer": f"the group's ep.fixed number {state.fixed_layers}"}
        self._dispatching = Signature({"operation": "fixed.dispatch", **self._name})
        self._combining = [
            Signature({"operation": "fixed.combine", **self._name, "weighted_flag": weighted})
            for weighted in (False, True)
        ]

    def dispatch(self, x: Array, topk_idx: Array, topk_weights: Array) -> Batch:
        """Send up to ``max_tokens`` tokens to their experts.

        Args:
            x: ``[..., H]`` tokens.
            topk_idx: ``[..., K]`` expert ids, -1 for an empty slot.
            topk_weights: ``[..., K]`` weights.

        Returns:
            A batch with ``max_rows`` rows, of which the first ``device_offsets[-1]`` are written.
        """
        body = functools.partial(self._dispatch, (x, topk_idx, topk_weights))
        outcome = self._state.run("fixed.dispatch", body, agrees=False)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def combine(self, y: Array, handle: Handle, *, weighted: bool = True) -> Array:
        """Sum the experts' rows into their tokens.

        Args:
            y: ``[max_rows, H]`` rows laid out like ``batch.x``. Only the real ones are read.
            handle: ``batch.handle``.
            weighted: Whether to multiply each row by its routing weight.

        Returns:
            ``[..., H]``, zero for a token with no row.
        """
        body = functools.partial(self._combine, (y,), handle, weighted)
        outcome = self._state.run("fixed.combine", body, agrees=False)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def check(self) -> None:
        """Raise on all ranks what any has remembered since the last check. It waits for the GPU."""

        def run(call: Collective) -> None:
            call.transports.check_device(self._device)
            self._order.enter()
            fault, problem, self._problem = self._posts.take_fault(), self._problem, None
            self._order.leave(self._posts)
            if problem is not None:
                raise problem[0](problem[1])
            if fault is not None:
                raise ValueError(fault)
            call.agree(None, None, self._name, last=True)

        self._state.run("fixed.check", run)

    def __repr__(self) -> str:
        layout, place = self._posts.layout, self._device.place
        return f"<Fixed: {layout.max_tokens} tokens and {layout.num_rows} rows on {place}>"

    def _dispatch(self, given: tuple[Array, ...] | None, call: Collective) -> Batch | Exception:
        """With nothing ``given``, the rank takes part as it does after an error."""
        posts, device, problem = self._posts, self._device, None
        if not device.on_host and not self._enter():
            return not_capturable(f"fixed.dispatch over {call.transports.device_name!r}")
        leading: Shape = (0,)
        sources: list[Buffer] = []
        try:
            outs = [new() for new in self._new_rows]
            if given is not None:
                leading, sources, ids, weights, kept = self._take(*given)
        except Exception as error:
            given, outs, problem = None, [], self._remember("fixed.dispatch", error)
        if given is None:
            ids, weights = posts.no_slots
            kept = device.arrays.result(ids.shape, INT32)
        row_weights, offsets, serial = posts.new_weights(), posts.new_offsets(), self._serial + 1

        inbox = posts.post(sources, ids, weights, self._dispatching, serial)
        posts.gather(call, inbox, self._dispatching, serial)
        maps = posts.kernels.map(inbox.routing, row_weights, offsets, kept)
        self._serial, known = serial, (device, serial, leading, posts.layout.num_rows, posts, maps)
        self._latest = plan = PostedPlan(self._layer.experts, *known, None, INT32)
        if problem is None:
            posts.kernels.expand(maps, inbox.sources, outs)
        if not device.on_host:
            plan.stream = self._order.leave(plan)
        if problem is not None:
            return problem
        give = device.arrays.give
        if len(leading) != 1:
            kept = kept.reshape((*leading, kept.shape[1]))
        rows = give(outs[0]), give(row_weights), give(outs[1]) if self._fp8 else None
        return FixedBatch(*rows, give(offsets), give(kept), Handle(plan))

    def _combine(
        self, given: tuple[Array] | None, handle: Handle | None, flag: bool, call: Collective
    ) -> Array | Exception:
        posts, device, plan, weighted, problem = self._posts, self._device, self._latest, True, None
        if not device.on_host and not self._enter():
            return not_capturable(f"fixed.combine over {call.transports.device_name!r}")
        y = out = self._no_rows
        try:
            if given is not None:
                plan = self._plan_of(handle)
                weighted = as_flag("weighted", flag)
                out = device.arrays.result((math.prod(plan.leading), self._width), y.dtype)
                y = self._take_rows(given[0])
        except Exception as error:
            out, problem = y, self._remember("fixed.combine", error)

        posts.combine(call, plan.maps, y, weighted, out, self._combining[weighted], plan.serial)
        if not device.on_host:
            self._order.leave(plan, plan.stream)
        if problem is not None or given is None:
            return problem
        if len(plan.leading) != 1:
            out = out.reshape((*plan.leading, self._width))
        return device.arrays.give(out, self._dtype)

    def _enter(self) -> bool:
        """Order a call on a GPU behind the one before, unless it cannot be made here."""
        if not self._capturable and self._device.streams.capturing():
            return False
        self._order.enter()
        return True

    def _remember(self, operation: str, error: Exception) -> Exception:
        kinds = (it for it in (TypeError, ValueError, MemoryError) if isinstance(error, it))
        self._problem = self._problem or (next(kinds, RuntimeError), f"{operation}: {error}")
        return error

    # Arguments

    def _take(
        self, x: Array, topk_idx: Array, topk_weights: Array
    ) -> tuple[Shape, list[Buffer], Buffer, Buffer, Buffer]:
        """The tokens' axes, the sources, ids and weights, and room for the ids that are kept."""
        device = device_of(x=x, topk_idx=topk_idx, topk_weights=topk_weights)
        if device is not self._device:
            raise self._elsewhere("x", device)
        arrays = device.arrays
        forms = arrays.inspect(x), arrays.inspect(topk_idx), arrays.inspect(topk_weights)
        leading, new_ids = self._checked.get(forms) or self._check(forms)
        tokens = arrays.take_numbers(x) if self._fp8 else arrays.take(x)
        ids, weights = arrays.take_numbers(topk_idx), arrays.take_numbers(topk_weights)
        if weights.dtype is not self._posts.layout.weights:
            weights = as_float(device, weights, self._posts.layout.weights)
        if len(leading) != 1:
            tokens, ids, weights = (as_rows(it, len(leading)) for it in (tokens, ids, weights))
        sources = list(device.kernels.quantize_fp8(tokens, False)) if self._fp8 else [tokens]
        return leading, sources, ids, weights, new_ids()

    def _check(self, forms: tuple[Form, Form, Form]) -> _Checked:
        check_dispatch((self._layer.signature, *forms, None), None, "position")
        layout, (shape, dtype), (ids_shape, id_dtype) = self._posts.layout, *forms[:2]
        leading, tokens = shape[:-1], math.prod(shape[:-1])
        if dtype != self._dtype:
            raise TypeError(f"x has dtype {dtype}; pass like's, which is {self._dtype}")
        check_shape("x", shape, (*leading, self._width), "rows as wide as like's")
        check_shape("topk_idx", ids_shape, (*leading, layout.topk), "k slots for each token")
        if tokens > layout.max_tokens:
            raise ValueError(
                f"x has {tokens} tokens, but max_tokens is {layout.max_tokens}; pass at most that"
            )
        kept = (tokens, layout.topk), signed(id_dtype.newbyteorder("="))
        self._checked[forms] = _Checked(leading, self._device.arrays.allocator(*kept, result=True))
        return self._checked[forms]

    def _plan_of(self, handle: object) -> PostedPlan:
        if not isinstance(handle, Handle):
            raise TypeError(f"handle is of type {type(handle).__name__}; pass batch.handle")
        plan = handle._plan
        if not isinstance(plan, PostedPlan) or plan.posts is not self._posts:
            raise ValueError("the handle is from another layer's dispatch; pass it to that layer")
        return plan

    def _take_rows(self, y: Array) -> Buffer:
        device = device_of(y=y)
        if device is not self._device:
            raise self._elsewhere("y", device)
        (shape, dtype), wanted = (
            device.arrays.inspect(y),
            (self._posts.layout.num_rows, self._width),
        )
        if shape != wanted or dtype != self._dtype:
            check_shape("y", shape, wanted, "a row as wide as like's for each row of batch.x")
            raise TypeError(f"y has dtype {dtype}; pass like's, which is {self._dtype}")
        return device.arrays.take_numbers(y)

    def _elsewhere(self, name: str, device: Device) -> Exception:
        if device.place == self._device.place:
            return TypeError(f"{name} is of another array library than like; pass that kind")
        error = ValueError if device.on_host == self._device.on_host else TypeError
        return error(f"{name} is on {device.place}, but like was on {self._device.place}; move it")
