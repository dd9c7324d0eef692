"""Launch the kernels that move and sum rows. ``teams.cuh`` describes how they share out work."""

from collections.abc import Sequence
from typing import NamedTuple

from moempi.devices.cuda._array import DeviceArray
from moempi.devices.cuda._base import Argument, CudaBase
from moempi.devices.cuda._launch import WARP, blocks_for, declare, declare_formats, vector_width

# These mirror the kernels' source.
ROW_THREADS = 128
MOVE_DEPTH = 4
REDUCE_DEPTH = 2
PADDING_ROWS = 16

BUSY_TEAMS = 2048
"""Rows are cut finer until there are this many pieces: about 16 warps for each multiprocessor."""

_SCATTER_ROWS = declare("move_rows.cu", "scatter_rows")
_GATHER_ROWS = declare("move_rows.cu", "gather_rows")
_REDUCE_ROWS = declare_formats("reduce_rows.cu", "reduce_rows")
_REDUCE_TWICE = declare_formats("reduce_rows.cu", "reduce_twice")
_SCATTER_GRADIENT = declare_formats("scatter_gradient.cu", "scatter_gradient")


class Teams(NamedTuple):
    block: tuple[int, int]
    """Threads in a team, and teams in a block."""
    span: int
    """Vectors in a piece."""

    def pieces(self, row_length: int) -> int:
        return -(-row_length // self.span)


def form_teams(num_rows: int, row_length: int, depth: int) -> Teams:
    """Teams for rows of ``row_length`` vectors, of which a thread can hold ``depth``."""
    lanes = min(WARP, 1 << (row_length - 1).bit_length())
    while depth > 1 and num_rows * -(-row_length // (lanes * depth)) < BUSY_TEAMS:
        depth //= 2
    return Teams((lanes, ROW_THREADS // lanes), lanes * depth)


def scatter_rows(
    device: CudaBase,
    pairs: Sequence[tuple[DeviceArray, DeviceArray]],
    rows: DeviceArray,
    index: DeviceArray | None = None,
    labels: DeviceArray | None = None,
) -> None:
    num_sources, num_rows = map(len, pairs[0])
    if not num_rows:
        return
    length, width = _vectors(*pairs[0])
    scales: tuple[Argument, Argument] = pairs[1] if len(pairs) > 1 else (None, None)
    scale_length, scale_width = _vectors(*pairs[1]) if len(pairs) > 1 else (0, 0)
    padding_jobs = 0 if labels is None else -(-num_rows // PADDING_ROWS)
    jobs = padding_jobs + (len(rows) if rows.size else 0)
    teams = form_teams(jobs, max(length, scale_length), MOVE_DEPTH)
    token_pieces = teams.pieces(length)
    pieces = token_pieces + teams.pieces(scale_length)
    arguments = (
        *(*pairs[0], length, width, *scales, scale_length, scale_width),
        *(teams.span, token_pieces, pieces, num_sources, num_rows),
        *(rows, jobs, rows.shape[1], index, labels, padding_jobs),
    )
    device.launch(_SCATTER_ROWS, blocks_for(jobs * pieces, teams.block[1]), teams.block, *arguments)


def gather_rows(
    device: CudaBase, source: DeviceArray, index: DeviceArray, out: DeviceArray
) -> None:
    length, width = _vectors(source, out)
    teams = form_teams(len(out), length, MOVE_DEPTH)
    pieces = teams.pieces(length)
    arguments = (source, out, length, width, teams.span, pieces, len(source), index, len(out))
    blocks = blocks_for(len(out) * pieces, teams.block[1])
    device.launch(_GATHER_ROWS, blocks, teams.block, *arguments)


def reduce_rows(
    device: CudaBase,
    source: DeviceArray,
    rows: DeviceArray,
    weights: DeviceArray | None,
    out: DeviceArray,
) -> None:
    length, width = _vectors(source, out)
    teams = form_teams(len(out), length, REDUCE_DEPTH)
    pieces = teams.pieces(length)
    tiling = (source, out, length, width, teams.span, pieces)
    blocks = blocks_for(len(out) * pieces, teams.block[1])
    arguments = (*tiling, len(source), rows, *rows.shape, weights)
    device.launch(_REDUCE_ROWS[source.dtype], blocks, teams.block, *arguments)


def reduce_twice(
    device: CudaBase,
    source: DeviceArray,
    rows: DeviceArray,
    weights: DeviceArray | None,
    partials: DeviceArray,
    span: slice,
    index: DeviceArray,
    out: DeviceArray,
) -> None:
    length, width = _vectors(source, partials, out)
    teams = form_teams(len(out), length, REDUCE_DEPTH)
    pieces = teams.pieces(length)
    arguments = (
        *(source, out, length, width, teams.span, pieces),
        *(len(source), rows, len(rows), rows.shape[1], weights),
        *(partials, len(partials), span.start, index, len(index), index.shape[1]),
    )
    blocks = blocks_for(len(out) * pieces, teams.block[1])
    device.launch(_REDUCE_TWICE[source.dtype], blocks, teams.block, *arguments)


def scatter_gradient(
    device: CudaBase,
    source: DeviceArray,
    rows: DeviceArray,
    index: DeviceArray | None,
    labels: DeviceArray | None,
    weights: DeviceArray,
    y: DeviceArray,
    out: DeviceArray,
    dots: DeviceArray,
) -> None:
    num_rows = len(out)
    if not num_rows:
        return
    length, width = _vectors(source, y, out)
    lanes = WARP * source.dtype.itemsize // width
    block = (lanes, ROW_THREADS // lanes)
    blocks = blocks_for(rows.size if labels is None else max(rows.size, num_rows), block[1])
    arguments = (
        *(source, y, out, length, width, len(source), num_rows),
        *(rows, rows.size, rows.shape[1], index, labels, weights, dots),
    )
    device.launch(_SCATTER_GRADIENT[source.dtype], blocks, block, *arguments)


def _vectors(first: DeviceArray, *others: DeviceArray) -> tuple[int, int]:
    """How many vectors fill a row of some 2-D buffers, and the bytes in each."""
    row_bytes = first.shape[1] * first.dtype.itemsize
    width = vector_width(row_bytes, first.address, *[other.address for other in others])
    return row_bytes // width, width
