"""The expert-parallel layer."""

import numpy as np

from moempi.comm._group import GroupLike, context_of
from moempi.comm._terms import Terms
from moempi.devices._arguments import Counts, as_flag, as_int, as_num_experts
from moempi.devices._buffer import Array
from moempi.devices._dtypes import INT64, HostArray
from moempi.devices._lookup import device_of
from moempi.parallel import _inputs, _small, _steps
from moempi.parallel._batch import Batch
from moempi.parallel._journeys import window_bytes
from moempi.parallel._placement import Placement, as_owners, describe_owners
from moempi.parallel._plan import Handle


class ExpertParallel:
    """Sends tokens to experts that are spread over ranks, and sums what comes back.

    Making it and every method are collective. A rank with nothing to do calls with zero tokens.

    Args:
        num_experts: E, over all ranks.
        group: A ``Group``, an mpi4py communicator, or None for all ranks.
        alignment: Each expert's rows are padded with zeros to a multiple of this.
        placement: ``[E]`` rank of each expert; by default consecutive blocks, as equal as can be.
        rank_invariant: Whether to send every row back and sum it at home. That moves more bytes,
            and gives the bits of one process for any number of ranks and any placement.
    """

    def __init__(
        self,
        num_experts: int,
        group: GroupLike = None,
        *,
        alignment: int = 1,
        placement: Counts | None = None,
        rank_invariant: bool = False,
    ) -> None:
        self._context = context_of(group)
        with self._context.call("ExpertParallel") as call:
            rank, size = call.link.rank, call.link.size
            num_experts = as_num_experts("num_experts", num_experts)
            self._alignment = as_int("alignment", alignment, 1)
            self._rank_invariant = as_flag("rank_invariant", rank_invariant)
            owner = as_owners(placement, num_experts, size)
            terms = {
                "number_of_experts": num_experts,
                "placement": describe_owners(owner),
                "alignment": self._alignment,
                "rank_invariant_flag": self._rank_invariant,
            }
            self._terms = Terms(terms)
            call.agree(None, None, self._terms, last=True)
            self._placement = Placement(owner, rank, size, self._context.node().ranks)
        self._load = np.zeros(num_experts, INT64)

    @property
    def num_experts(self) -> int:
        """The number of experts over all ranks."""
        return self._placement.num_experts

    @property
    def local_experts(self) -> list[int]:
        """The ids of this rank's experts, ascending."""
        return list(self._placement.local_experts)

    def dispatch(
        self,
        x: Array,
        topk_idx: Array,
        topk_weights: Array,
        *,
        scale: Array | None = None,
        capacity: int | None = None,
        drop: str = "position",
    ) -> Batch:
        """Send each token to its experts. It crosses to a rank once, and is expanded there.

        Args:
            x: ``[..., H]`` tokens of any fixed-size dtype.
            topk_idx: ``[..., K]`` expert ids, -1 for an empty slot.
            topk_weights: ``[..., K]`` weights.
            scale: ``[..., S]`` values that go with the tokens, such as FP8 scales.
            capacity: The most rows that an expert takes from all ranks together.
            drop: What an overfull expert keeps: ``"position"``, the earliest slots in rank and
                token order, or ``"weight"``, the heaviest, with ties to the earliest.

        Returns:
            The rows of this rank's experts.
        """
        placement, alignment, invariant = self._placement, self._alignment, self._rank_invariant
        with self._context.call("dispatch") as call:
            device = device_of(x=x, topk_idx=topk_idx, topk_weights=topk_weights, scale=scale)
            request = _inputs.take_request(
                device, self._terms, x, topk_idx, topk_weights, scale, capacity, drop
            )
            done = None
            if device.on_host and capacity is None and not invariant:
                done = _small.dispatch(call, placement, request, alignment)
            batch, named = done or _steps.dispatch(call, placement, request, alignment, invariant)
            if not device.on_host:
                batch.handle._made = device.streams.current(), device.streams.record()
            self._context.dispatches += 1
            self._load += named
            return batch

    def redispatch(self, x: Array, handle: Handle, *, scale: Array | None = None) -> Batch:
        """Send new ``[..., H]`` tokens along the routes of an earlier dispatch."""
        with self._context.call("redispatch") as call:
            device = device_of(x=x, scale=scale)
            plan = _inputs.plan_of(call, handle, self._placement, device)
            scales = None if scale is None else device.arrays.inspect(scale)
            terms = _inputs.token_terms(device.arrays.inspect(x), scales, plan.leading)
            sources = _inputs.take_tokens(device, x, scale, plan.leading)
            call.agree(device, None, terms, serial=plan.serial, window=window_bytes(sources))
            return _steps.expand(call, handle, sources)

    def combine(self, y: Array, handle: Handle, *, weighted: bool = True) -> Array:
        """Sum the experts' rows into their tokens.

        Args:
            y: ``[R, H']`` rows laid out like ``batch.x``: float16, bfloat16, float32 or float64.
                Padding is not read.
            handle: ``batch.handle``.
            weighted: Whether to multiply each row by its routing weight.

        Returns:
            ``[..., H']`` in ``y``'s dtype, zero for a token with no row.
        """
        with self._context.call("combine") as call:
            device = device_of(y=y)
            plan = _inputs.plan_of(call, handle, self._placement, device)
            rows, dtype = _inputs.take_expert_rows(device, "y", y, plan)
            out = _steps.reduce(call, device, plan, rows, as_flag("weighted", weighted))
            return device.arrays.give(out, dtype)

    def dispatch_backward(
        self, grad_rows: Array, handle: Handle, *, grad_weights: Array | None = None
    ) -> tuple[Array, Array | None]:
        """The gradients of ``dispatch``'s inputs.

        Args:
            grad_rows: ``[R, H]`` gradient of ``batch.x``.
            handle: ``batch.handle``.
            grad_weights: ``[R]`` gradient of ``batch.weights``, on every rank or on none.

        Returns:
            ``grad_x`` ``[..., H]``, and ``grad_topk_weights`` ``[..., K]`` or None.
        """
        with self._context.call("dispatch_backward") as call:
            device = device_of(grad_rows=grad_rows, grad_weights=grad_weights)
            plan = _inputs.plan_of(call, handle, self._placement, device)
            rows, dtype = _inputs.take_expert_rows(device, "grad_rows", grad_rows, plan)
            values = None
            if grad_weights is not None:
                values = _inputs.take_row_values(device, "grad_weights", grad_weights, plan)
            grad_x = _steps.reduce(call, device, plan, rows, False, values is not None)
            if values is not None:
                values = device.arrays.give(_steps.weight_gradients(call, plan.full, values))
            return device.arrays.give(grad_x, dtype), values

    def combine_backward(
        self, grad_out: Array, y: Array, handle: Handle, *, weighted: bool = True
    ) -> tuple[Array, Array | None]:
        """The gradients of ``combine``'s inputs.

        Args:
            grad_out: ``[..., H']`` gradient of its result.
            y: The rows that it was given.
            handle: ``batch.handle``.
            weighted: As it was given.

        Returns:
            ``grad_y`` ``[R, H']``, zero at padding, and ``grad_topk_weights`` ``[..., K]``, zero in
            empty and dropped slots, or None if not ``weighted``.
        """
        with self._context.call("combine_backward") as call:
            device = device_of(grad_out=grad_out, y=y)
            plan = _inputs.plan_of(call, handle, self._placement, device).full
            weighted = as_flag("weighted", weighted)
            rows, dtype = _inputs.take_expert_rows(device, "y", y, plan)
            gradient = _inputs.take_output_gradient(device, grad_out, rows, plan)
            grad_y, grad_weights = _steps.differentiate_sum(
                call, device, plan, gradient, rows if weighted else None
            )
            if grad_weights is not None:
                grad_weights = device.arrays.give(grad_weights)
            return device.arrays.give(grad_y, dtype), grad_weights

    def load(self, reset: bool = False) -> HostArray:
        """``[E]`` int64 slots that named each expert since the last reset, on all ranks together.

        Slots are counted before drops. With ``reset``, counting starts again after this call.
        """
        with self._context.call("load") as call:
            terms = {**self._terms.values, "reset_flag": as_flag("reset", reset)}
            loads = call.agree(None, np.tile(self._load, (call.link.size, 1)), terms, last=True)
            if reset:
                self._load[:] = 0
            total: HostArray = loads.sum(axis=0)
            return total

    def __repr__(self) -> str:
        placement = self._placement
        return (
            f"<ExpertParallel: {len(placement.local_experts)} of {placement.num_experts} experts "
            f"on rank {placement.rank} of {placement.size}>"
        )
