"""Moving rows as bytes. A thread owns a range of tokens, and no two tokens share a row."""

from collections.abc import Sequence

import numpy as np

from moempi.devices._arrays import Arrays
from moempi.devices._dtypes import INT32, UINT8, HostArray
from moempi.devices._kernels import Kernels
from moempi.devices.cpu._jit import inline, kernel
from moempi.devices.cpu._simd import LINE, copy_bytes, finish_streaming, prefetch, stream_line
from moempi.devices.cpu._threads import cache_share, split

STREAM_BYTES = 8 << 20
"""Results this large would not stay in the cache, so they are written past it."""
SCATTER_STREAM_BYTES = STREAM_BYTES * min(max(cache_share() // (2 * STREAM_BYTES), 1), 4)
"""A scatter reads little, so its result may take up to half of a large cache."""
NO_INDEX = np.empty(0, INT32)

_COPY_PIECE = 1 << 16


@inline
def _copy_row(
    out: HostArray, row: int, source: HostArray, token: int, stream: bool, ahead: int
) -> None:
    """``out[row] = source[token]``, while ``source[ahead]`` starts on its way to the cache."""
    width = out.shape[1]
    if not stream or width < 4 * LINE:
        copy_bytes(out, row, 0, source, token, width)
        return
    head = -(np.int64(out.ctypes.data) + row * width) & (LINE - 1)
    tail = width - (width - head) % LINE
    if head:
        copy_bytes(out, row, 0, source, token, head)
    for column in range(head, tail, LINE):
        prefetch(source, ahead, column)
        stream_line(out, row, column, source, token)
    if tail < width:
        copy_bytes(out, row, tail, source, token, width - tail)


@kernel(writes=("out",))
def _scatter(
    start: int,
    stop: int,
    source: HostArray,
    rows: HostArray,
    index: HostArray,
    out: HostArray,
    stream: bool,
) -> None:
    for i in range(start, stop):
        following = min(i + 1, stop - 1)
        token, ahead = (index[i], index[following]) if len(index) else (i, following)
        if 0 <= token < len(source):
            for k in range(rows.shape[1]):
                if 0 <= rows[i, k] < len(out):
                    _copy_row(out, rows[i, k], source, token, stream, ahead)
    finish_streaming()


@kernel(writes=("out",))
def _clear(start: int, stop: int, labels: HostArray, out: HostArray) -> None:
    for row in range(start, stop):
        if labels[row] < 0:
            out[row] = 0


def clear_rows(labels: HostArray, out: HostArray) -> None:
    """Zero the rows of 2-D ``out`` that have a negative label."""
    nbytes = np.count_nonzero(labels < 0) * out.shape[1] * out.itemsize
    split(_clear, len(out), int(nbytes), labels, out.view(UINT8))


def scatter_rows(
    kernels: Kernels[HostArray],
    pairs: Sequence[tuple[HostArray, HostArray]],
    rows: HostArray,
    index: HostArray | None = None,
    labels: HostArray | None = None,
) -> None:
    index = NO_INDEX if index is None else index
    for source, out in pairs:
        out = out.view(UINT8)
        nbytes = min(rows.size, len(out)) * out.shape[1]
        stream = out.size >= SCATTER_STREAM_BYTES
        split(_scatter, len(rows), nbytes, source.view(UINT8), rows, index, out, stream)
        if labels is not None:
            clear_rows(labels, out)


@kernel(writes=("out",))
def _gather(
    start: int, stop: int, source: HostArray, index: HostArray, out: HostArray, stream: bool
) -> None:
    for row in range(start, stop):
        if 0 <= index[row] < len(source):
            _copy_row(out, row, source, index[row], stream, index[min(row + 1, stop - 1)])
        else:
            out[row] = 0
    finish_streaming()


def gather_rows(
    kernels: Kernels[HostArray], source: HostArray, index: HostArray, out: HostArray
) -> None:
    out = out.view(UINT8)
    split(_gather, len(out), out.size, source.view(UINT8), index, out, out.size >= STREAM_BYTES)


@kernel(writes=("out",))
def _publish(
    start: int,
    stop: int,
    source: HostArray,
    index: HostArray,
    first: int,
    last: int,
    out: HostArray,
    stream: bool,
) -> None:
    for token in range(start, stop):
        wanted = False
        for k in range(index.shape[1]):
            wanted |= first <= index[token, k] < last
        if wanted:
            _copy_row(out, token, source, token, stream, token + 1)
    finish_streaming()


def publish_rows(
    kernels: Kernels[HostArray],
    source: HostArray,
    index: HostArray,
    wanted: slice,
    out: HostArray,
) -> None:
    out = out.view(UINT8)
    stream = out.size >= STREAM_BYTES
    source = source.view(UINT8)
    split(_publish, len(out), out.size, source, index, wanted.start, wanted.stop, out, stream)


def _copy_pieces(start: int, stop: int, source: HostArray, out: HostArray) -> None:
    span = slice(start * _COPY_PIECE, stop * _COPY_PIECE)
    out[span] = source[span]


def copy(arrays: Arrays[HostArray], source: HostArray, out: HostArray) -> None:
    alike = source.dtype is out.dtype and source.shape == out.shape
    # NumPy would leave out the padding between a record's fields.
    if alike and out.nbytes <= _COPY_PIECE and out.dtype.names is None:
        out[...] = source
    else:
        source, out = source.reshape(-1).view(UINT8), out.reshape(-1).view(UINT8)
        split(_copy_pieces, -(-len(out) // _COPY_PIECE), len(out), source, out)
