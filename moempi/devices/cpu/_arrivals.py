"""The counts of a dispatch, which are on the host whatever the device.

These tables are small, but they lie on the critical path of every step, where a dozen NumPy calls
would cost more than moving a token does.
"""

from moempi.devices._dtypes import HostArray
from moempi.devices.cpu._jit import kernel

TOKENS, CROSSING, COUNTS = range(3)
"""Columns of what a rank tells each peer: its T, its tokens for the peer, its slots by expert."""
DECLINED = -1
"""In a small batch's note, in place of T."""
SLOT_WORDS = 3
"""What a slot takes of a note."""


@kernel(writes=("numbers",))
def tell_peers(tally: HostArray, by_rank: HostArray, tokens: int, numbers: HostArray) -> bool:
    """Fill a row of ``numbers`` for each rank from a routing's tally, and say if it has a fault."""
    for rank in range(len(by_rank)):
        numbers[rank, TOKENS] = tokens
        numbers[rank, CROSSING] = tally[len(tally) - 2 - len(by_rank) + rank]
        for local in range(by_rank.shape[1]):
            numbers[rank, COUNTS + local] = tally[by_rank[rank, local]]
    return bool(tally[-2] >= 0 or tally[-1] >= 0)


@kernel(writes=("table",))
def lay_out_arrivals(
    theirs: HostArray, experts: int, alignment: int, table: HostArray
) -> tuple[int, int]:
    """Lay out the rows of a rank's L experts, and return R and how many of them are real.

    ``table`` gets ``[L + 1]`` offsets, ``[L]`` counts, and each source's ``[W, L]`` first rows.
    """
    start = real = 0
    for local in range(experts):
        row = start
        for source in range(len(theirs)):
            table[(2 + source) * experts + 1 + local] = row
            row += theirs[source, COUNTS + local]
        table[local], table[experts + 1 + local] = start, row - start
        real += row - start
        start = row if alignment == 1 else (row + alignment - 1) // alignment * alignment
    table[experts] = start
    return start, real
