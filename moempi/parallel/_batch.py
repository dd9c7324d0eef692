"""What ``dispatch`` returns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from moempi.devices._buffer import Array, Buffer
from moempi.devices._device import Device
from moempi.devices._dtypes import INT64, HostArray
from moempi.parallel._plan import Handle


@dataclass(eq=False, slots=True)
class Batch:
    """The rows of this rank's L experts: by expert, then by source rank, then by token.

    Attributes:
        x: ``[R, H]`` rows. Padding is zero.
        weights: ``[R]`` routing weight of each row.
        scale: ``[R, S]`` scales of each row, or None if none were sent.
        counts: ``[L]`` int64 real rows of each local expert, on the host.
        offsets: ``[L + 1]`` int64 start of each expert's rows, then R, on the host.
        device_offsets: ``offsets`` as int32 on ``x``'s device, for grouped matrix products.
        topk_idx: This rank's ``[..., K]`` routing, with -1 in the dropped slots.
        handle: What ``combine`` and the other later calls need.
    """

    x: Array
    weights: Array
    scale: Array | None
    counts: HostArray
    offsets: HostArray
    device_offsets: Array
    topk_idx: Array
    handle: Handle

    def segments(self) -> Iterator[tuple[int, slice]]:
        """Each local expert's global id and the slice of its real rows, empty experts included."""
        plan = self.handle._plan
        starts, counts = plan.layout.segments(plan.layout.table)
        runs = zip(starts.tolist(), counts.tolist(), strict=True)
        for expert, (start, count) in zip(plan.placement.local_experts, runs, strict=True):
            yield expert, slice(start, start + count)


def make_batch(
    device: Device, handle: Handle, outs: Sequence[Buffer], weights: Buffer, offsets: Buffer
) -> Batch:
    """A batch over ``result`` buffers for the rows, any scales and the weights, filled or not."""
    plan = handle._plan
    # The caller gets copies, so that nothing done to a batch can change its handle.
    ids = device.arrays.duplicate(plan.ids.reshape((*plan.leading, plan.ids.shape[1])))
    tables = plan.layout.table[: 2 * len(offsets) - 1].astype(INT64)
    return Batch(
        device.arrays.give(outs[0]),
        device.arrays.give(weights),
        device.arrays.give(outs[1]) if len(outs) > 1 else None,
        tables[len(offsets) :],
        tables[: len(offsets)],
        device.arrays.give(device.arrays.duplicate(offsets)),
        device.arrays.give(ids),
        handle,
    )
