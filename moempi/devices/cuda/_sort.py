"""Launch the stable counting sort: once for a small input, and twice for any other."""

from moempi.devices._dtypes import INT32, INT64
from moempi.devices._interface import NO_FAULT, Ranking, Routes
from moempi.devices.cuda._array import DeviceArray
from moempi.devices.cuda._base import Argument, CudaBase
from moempi.devices.cuda._launch import Variant, declare, id_code

# These mirror sort.cuh.
SORT_THREADS = 512
SHARED_KEYS = 2048
SORT_FAULTS = 2
_COUNT, _PLACE, _ALONE = 1, 2, 3

ONE_BLOCK_SLOTS = 2048
"""Up to here, the further steps of one block should cost less than a second launch."""
MAX_CHUNKS = 128
"""About one for each multiprocessor. Each chunk reads the counts of all before it."""

_RANK_SLOTS = declare("rank_slots.cu", "rank_slots")
_ROUTE = declare("route.cu", "route")


def rank_slots(device: CudaBase, keys: DeviceArray, num_keys: int) -> Ranking:
    size = keys.size
    ranking = Ranking(device.empty(keys.shape, INT32), device.result((num_keys + 1,), INT64))
    if size:
        arguments = (keys, id_code(keys.dtype), size, num_keys, *ranking)
        _sort(device, _RANK_SLOTS, size, 1, num_keys, arguments)
    else:
        _tally_nothing(device, ranking.tally, num_keys)
    return ranking


def route(
    device: CudaBase,
    ids: DeviceArray,
    num_experts: int,
    owner: DeviceArray | None = None,
    num_ranks: int = 0,
) -> Routes:
    num_tokens, topk = ids.shape
    if owner is None:
        num_ranks = 0
    num_maps, map_bytes = 3 if owner is None else 5, num_tokens * topk * INT32.itemsize
    whole = device.empty((num_maps, num_tokens, topk), INT32)
    expert, turn, position, *by_rank = (
        DeviceArray(whole.address + i * map_bytes, ids.shape, INT32, whole.owner)
        for i in range(num_maps)
    )
    rank, rank_position = by_rank or (None, None)
    num_counts = num_experts + num_ranks
    tally = device.empty((num_counts + 2,), INT64)
    routes = Routes(expert, turn, position, rank, rank_position, tally)
    if map_bytes:
        given = (ids, id_code(ids.dtype), num_tokens, topk, num_experts, owner, num_ranks)
        _sort(device, _ROUTE, num_tokens, topk, num_counts, (*given, *routes))
    else:
        _tally_nothing(device, tally, num_counts)
    return routes


def _sort(
    device: CudaBase,
    variant: Variant,
    num_tokens: int,
    topk: int,
    num_counts: int,
    arguments: tuple[Argument, ...],
) -> None:
    # A chunk has as many slots as counters, or more, so scratch grows with slots plus keys.
    slots = num_tokens * topk
    least = slots if slots <= ONE_BLOCK_SLOTS else max(SORT_THREADS, num_counts)
    chunk_size = max(-(-least // topk), -(-num_tokens // MAX_CHUNKS))
    chunks = -(-num_tokens // chunk_size)

    table = counts = seen = None
    if chunks > 1:
        table = device.empty((chunks, num_counts + SORT_FAULTS), INT32)
    if num_counts > SHARED_KEYS:
        counts = device.empty((chunks, num_counts, 4), INT32)
        seen = device.empty((chunks, num_counts), INT32)
    for stage in (_COUNT, _PLACE) if chunks > 1 else (_ALONE,):
        plan = (stage, chunk_size, table, counts, seen)
        device.launch(variant, chunks, (SORT_THREADS,), *plan, *arguments)


def _tally_nothing(device: CudaBase, tally: DeviceArray, num_counts: int) -> None:
    device.fill(tally[:num_counts], 0)
    device.fill(tally[num_counts:], NO_FAULT)
