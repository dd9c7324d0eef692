"""Launch the kernels that turn routes into row maps and tickets."""

from moempi.devices._dtypes import INT32, INT64
from moempi.devices._interface import NO_FAULT, Routes, Segments
from moempi.devices.cuda._array import DeviceArray
from moempi.devices.cuda._base import Argument, CudaBase
from moempi.devices.cuda._launch import THREADS, blocks_for, declare, float_words, id_code

_LAY_OUT = declare("segments.cu", "lay_out")
_NUMBER_ROWS = declare("segments.cu", "number_rows")
_PLACE_SLOTS = declare("rowmap.cu", "place_slots")
_READ_ROWMAP = declare("rowmap.cu", "read_rowmap")
_WRITE_TICKETS = declare("tickets.cu", "write_tickets")
_READ_TICKETS = declare("tickets.cu", "read_tickets")


def lay_out(
    device: CudaBase, counts: DeviceArray, claimed: DeviceArray, alignment: int, num_rows: int
) -> Segments:
    num_experts = len(counts)
    both = device.empty((2 * num_experts,), INT32)
    segments = Segments(both[:num_experts], both[num_experts:])
    # With any larger alignment, too, the first expert that claims a row owns them all.
    alignment = min(alignment, num_rows + 1)
    arguments = (counts, claimed, num_experts, alignment, num_rows, *segments)
    device.launch(_LAY_OUT, min(num_experts, 1), (THREADS,), *arguments)
    return segments


def number_rows(
    device: CudaBase, segments: Segments, size: int, first: DeviceArray | None = None
) -> DeviceArray:
    out = device.result((size,), INT32)
    arguments = (*segments, len(segments.starts), first, size, out)
    device.launch(_NUMBER_ROWS, blocks_for(size), (THREADS,), *arguments)
    return out


def place_slots(
    device: CudaBase,
    routes: Routes,
    segments: Segments,
    *,
    by_turn: bool,
    weights: DeviceArray | None = None,
    row_weights: DeviceArray | None = None,
    dense: DeviceArray | None = None,
) -> DeviceArray:
    rows = device.empty(routes.expert.shape, INT32)
    size, topk = rows.size, rows.shape[1]
    weighing: tuple[Argument, ...] = (None, 0, None, 0)
    if weights is not None and row_weights is not None:
        device.fill(row_weights, 0)
        weighing = (weights, float_words(weights.dtype), row_weights, len(row_weights))
    if dense is not None:
        device.fill(dense, -1)
    slots = (routes.expert, routes.turn if by_turn else None, routes.position, size, topk)
    arguments = (*slots, *segments, len(segments.starts), *weighing, dense, rows)
    device.launch(_PLACE_SLOTS, blocks_for(size), (THREADS,), *arguments)
    return rows


def read_rowmap(
    device: CudaBase, dense: DeviceArray, ids: DeviceArray, row_weights: DeviceArray
) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
    rows = device.empty(ids.shape, INT32)
    weights = device.result(ids.shape, row_weights.dtype)
    faults = device.empty((3,), INT64)
    device.fill(faults, NO_FAULT)
    arguments = (
        *(dense, id_code(dense.dtype), dense.shape[1]),
        *(ids, id_code(ids.dtype), ids.size, ids.shape[1]),
        *(row_weights, float_words(row_weights.dtype), len(row_weights)),
    )
    device.launch(_READ_ROWMAP, blocks_for(ids.size), (THREADS,), *arguments, rows, weights, faults)
    return rows, weights, faults


def write_tickets(
    device: CudaBase,
    routes: Routes,
    weights: DeviceArray,
    owner: DeviceArray,
    key: DeviceArray,
    starts: DeviceArray,
    size: int,
) -> tuple[DeviceArray, DeviceArray]:
    slots, topk, words = weights.size, weights.shape[1], float_words(weights.dtype)
    tickets = device.empty((size, 1 + topk * (2 + words)), INT32)
    ticket_map = device.empty(weights.shape, INT32)
    device.fill(tickets, -1)
    arguments = (
        *(*routes[:5], slots, topk, weights, words),
        *(owner, key, len(owner), starts, len(starts), tickets, size, ticket_map),
    )
    device.launch(_WRITE_TICKETS, blocks_for(slots), (THREADS,), *arguments)
    return tickets, ticket_map


def read_tickets(
    device: CudaBase,
    tickets: DeviceArray,
    starts: DeviceArray,
    tokens: DeviceArray,
    rows: DeviceArray,
    row_weights: DeviceArray,
) -> None:
    num_tickets, topk = rows.shape
    device.fill(row_weights, 0)
    arguments = (
        *(tickets, num_tickets, topk, float_words(row_weights.dtype), starts, len(starts)),
        *(tokens, rows, row_weights, len(row_weights)),
    )
    device.launch(_READ_TICKETS, blocks_for(num_tickets * max(topk, 1)), (THREADS,), *arguments)
