"""Launch the stable counting sort: once for a small input, and twice for any other."""

from typing import Any, NamedTuple

from moempi.devices._dtypes import INT32, INT64
from moempi.devices._kernels import Ranking, Routes
from moempi.devices._streams import Readback
from moempi.devices.cuda._base import KernelBase
from moempi.devices.cuda._buffer import DeviceArray
from moempi.devices.cuda._launch import Argument, Variant, declare, id_code, planned, tuning
from moempi.devices.cuda._streams import PinnedReadback

# These mirror sort.cuh.
SORT_THREADS = 512
SHARED_KEYS = 2048
SORT_FAULTS = 2
_COUNT, _PLACE, _ALONE = 1, 2, 3

_RANK_SLOTS = declare("rank_slots.cu", "rank_slots")
_ROUTE = declare("route.cu", "route")


class Sort(NamedTuple):
    chunks: int
    chunk_size: int
    """In tokens."""
    words: int
    """The int32 scratch that it needs, at the start of an allocation."""

    def run(
        self, gpu: KernelBase, variant: Variant, scratch: DeviceArray, *arguments: Argument
    ) -> None:
        chunks, chunk_size, _ = self
        for stage in (_COUNT, _PLACE) if chunks > 1 else (_ALONE,):
            gpu.launch(variant, chunks, (SORT_THREADS,), stage, chunk_size, scratch, *arguments)


@planned
def plan_sort(num_tokens: int, topk: int, num_counts: int) -> Sort:
    # A chunk has as many slots as counters, or more, so scratch grows with slots plus keys.
    slots, chunks, chunk_size = num_tokens * topk, 1, num_tokens
    if slots > tuning().one_block_slots:
        least = max(SORT_THREADS, num_counts)
        chunk_size = max(-(-least // topk), -(-num_tokens // tuning().max_chunks))
        chunks = -(-num_tokens // chunk_size)
    spilled = 5 * num_counts if num_counts > SHARED_KEYS else 0
    table = num_counts + SORT_FAULTS if chunks > 1 else 0
    return Sort(chunks, chunk_size, chunks * (spilled + table))


def rank_slots(gpu: KernelBase, keys: DeviceArray, num_keys: int) -> Ranking[DeviceArray]:
    size = keys.size
    sort = plan_sort(size, 1, num_keys)
    scratch = gpu.arrays.empty((sort.words + size,), INT32)
    position = DeviceArray(scratch.address + 4 * sort.words, keys.shape, INT32, scratch.owner)
    tally = gpu.arrays.result((num_keys + 1,), INT64)
    sort.run(gpu, _RANK_SLOTS, scratch, keys, id_code(keys.dtype), size, num_keys, position, tally)
    return Ranking(position, tally)


def route(
    gpu: KernelBase,
    ids: DeviceArray,
    num_experts: int,
    owner: DeviceArray | None = None,
    num_ranks: int = 0,
) -> tuple[Routes[DeviceArray], Readback]:
    num_tokens, topk = shape = ids.shape
    num_maps, num_ranks = (3, 0) if owner is None else (5, num_ranks)
    sort, slots = plan_sort(num_tokens, topk, num_experts + num_ranks), num_tokens * topk
    scratch = gpu.arrays.empty((sort.words + num_maps * slots,), INT32)
    tally = PinnedReadback(gpu.streams, num_experts + num_ranks + SORT_FAULTS)
    first = scratch.address + 4 * sort.words
    given = (ids, id_code(ids.dtype), num_tokens, topk, num_experts, owner, num_ranks)
    sort.run(gpu, _ROUTE, scratch, *given, first, tally.address)
    tally.post()
    maps: list[Any] = [None] * 5
    for i in range(num_maps):
        maps[i] = DeviceArray(first + 4 * slots * i, shape, INT32, scratch.owner)
    return Routes(*maps), tally
