"""The top-k gate. A thread takes ``LANES`` tokens at a time, and gives each a lane.

A tile is ``[n, LANES]``: a row for each expert, group or slot, and a column for each token. So no
step crosses lanes or branches on one token's values, and few experts fill the vectors as well as
many do. Ids ride in the tiles as floats, which hold them exactly. Choices compare keys, and a NaN
key, which loses every comparison, marks what may not be chosen.
"""

from typing import Any

import numpy as np

from moempi.devices._dtypes import FLOAT32, FLOAT64, INT32, HostArray, wide_float
from moempi.devices._kernels import GateOptions, Kernels
from moempi.devices.cpu._float_mode import IEEE, swap_mode
from moempi.devices.cpu._jit import as_lanes, inline, kernel
from moempi.devices.cpu._simd import LANES, LINE, load, prefetch, store, zeros
from moempi.devices.cpu._simd_math import any_lane, exp, interleave, where
from moempi.devices.cpu._threads import split

_NO_BIAS = {dtype: np.empty(0, dtype) for dtype in (FLOAT32, FLOAT64)}
_NO_SCORES = {dtype: np.empty((0, 0), dtype) for dtype in (FLOAT32, FLOAT64)}
FAINT = 2.0**-60
"""Chosen scores that add up to less may have lost bits. ``gate.cu`` mirrors it."""


@inline
def _new_tile(rows: int, like: HostArray) -> HostArray:
    """Memory that starts on a cache line, so that no vector straddles two."""
    memory = np.empty((rows + 1) * LANES, like.dtype)
    skip = -np.int64(memory.ctypes.data) % LINE // memory.itemsize
    return memory[skip : skip + rows * LANES].reshape((rows, LANES))


@inline
def _get(tile: HostArray, row: int) -> Any:
    return load(tile, row, 0, LANES)


@inline
def _put(tile: HostArray, row: int, value: Any) -> None:
    store(tile, row, 0, LANES, value, False)


@inline
def _fill(tile: HostArray, value: float) -> None:
    for row in range(len(tile)):
        _put(tile, row, zeros(tile) + value)


@inline
def _accumulate(sums: HostArray, index: int, term: Any) -> None:
    _put(sums, index % LANES, _get(sums, index % LANES) + term)


@inline
def _fold(sums: HostArray) -> Any:
    """Add up the 32 accumulators as a fixed pairwise tree, like ``fold``."""
    step = LANES // 2
    while step:
        for row in range(step):
            _accumulate(sums, row, _get(sums, row + step))
        step //= 2
    return _get(sums, 0)


@inline
def _riffle(source: HostArray, start: int, out: HostArray, at: int) -> None:
    """Interleave the halves of a square. Five times over, that transposes it."""
    for row in range(LANES // 2):
        low, high = interleave(_get(source, start + row), _get(source, start + row + LANES // 2))
        _put(out, at + 2 * row, low)
        _put(out, at + 2 * row + 1, high)


@inline
def _read(logits: HostArray, first: int, count: int, squares: HostArray, tile: HostArray) -> None:
    """Transpose ``count`` tokens into ``tile``, a square at a time."""
    for column in range(0, len(tile), LANES):
        width = min(LANES, len(tile) - column)
        for token in range(LANES):
            prefetch(logits, first + LANES + token, column)
            _put(squares, token, load(logits, first + min(token, count - 1), column, width))
        if width <= LANES // 4:
            for expert in range(width):
                for token in range(LANES):
                    tile[column + expert, token] = squares[token, expert]
            continue
        for turn in range(5):
            _riffle(squares, turn % 2 * LANES, squares, LANES - turn % 2 * LANES)
        for expert in range(width):
            _put(tile, column + expert, _get(squares, LANES + expert))


@inline
def _clear_nans(tile: HostArray) -> Any:
    """Put minus infinity in their place, and count each token's."""
    found = zeros(tile)
    for expert in range(len(tile)):
        logit = _get(tile, expert)
        found = where(logit >= -np.inf, found, found + 1)
        _put(tile, expert, where(logit > -np.inf, logit, -np.inf))
    return found


@inline
def _largest(tile: HostArray, first: int, size: int) -> Any:
    peak = _get(tile, first)
    for row in range(first + 1, first + size):
        peak = where(_get(tile, row) > peak, _get(tile, row), peak)
    return peak


@inline
def _infinite(value: Any) -> Any:
    return (value == np.inf) | (value == -np.inf)


@inline
def _below_peak(logit: Any, peak: Any) -> Any:
    """``exp(logit - peak)``, which is 1 at an infinite peak too."""
    return exp(where(logit == peak, 0, logit - peak))


@inline
def _softmax_terms(tile: HostArray, sums: HostArray) -> tuple[Any, Any]:
    """Each token's largest logit, and softmax's denominator."""
    peak = _largest(tile, 0, len(tile))
    _fill(sums, 0.0)
    for expert in range(len(tile)):
        _accumulate(sums, expert, _below_peak(_get(tile, expert), peak))
    return peak, _fold(sums)


@inline
def _score(logit: Any, sigmoid: bool, peak: Any, total: Any) -> Any:
    if not sigmoid:
        return _below_peak(logit, peak) / total
    small = exp(where(logit > 0, logit * -1, logit))
    return where(logit > 0, 1, small) / (small + 1)


@inline
def _two_best(keys: HostArray, first: int, size: int) -> tuple[Any, Any]:
    best = second = zeros(keys) - np.inf
    for expert in range(first, first + size):
        key = _get(keys, expert)
        second = where(key > best, best, where(key > second, key, second))
        best = where(key > best, key, best)
    return best, second


@inline
def _next_best(keys: HostArray, first: int, size: int, last: Any, taken: int) -> Any:
    """The key that follows the ``taken`` best, of which ``last`` is the least."""
    below, as_good = zeros(keys) - np.inf, zeros(keys)
    for expert in range(first, first + size):
        key = _get(keys, expert)
        as_good = where(key >= last, as_good + 1, as_good)
        below = where((last > key) & (key > below), key, below)
    return where(as_good > taken, last, below)


@inline
def _keep_groups(keys: HostArray, merits: HostArray, tiebreaks: HostArray, count: int) -> None:
    """Bar the experts outside the ``count`` groups of highest merit, then highest tiebreak."""
    for _ in range(count):
        best = best_tiebreak = zeros(keys) - np.inf
        winner = zeros(keys)
        for group in range(len(merits) - 1, -1, -1):
            merit, tiebreak = _get(merits, group), _get(tiebreaks, group)
            wins = (merit > best) | (merit == best) & (tiebreak >= best_tiebreak)
            best, best_tiebreak = where(wins, merit, best), where(wins, tiebreak, best_tiebreak)
            winner = where(wins, group, winner)
        for group in range(len(merits)):
            _put(merits, group, where(winner == group, np.nan, _get(merits, group)))
    size = len(keys) // len(merits)
    for group in range(len(merits)):
        passed_over = _get(merits, group) >= -np.inf
        for expert in range(group * size, (group + 1) * size):
            _put(keys, expert, where(passed_over, np.nan, _get(keys, expert)))


@inline
def _choose(
    keys: HostArray,
    logits: HostArray,
    biased: bool,
    leaders: HostArray,
    leader_logits: HostArray,
    leader_ids: HostArray,
) -> None:
    """Insertion-sort the best keys into ``leaders``. If ``biased``, the logits break their ties.

    The experts come from the last to the first, and each goes ahead of its equals. So ties go to
    the lower id, and even a key of minus infinity displaces the initial filling.
    """
    _fill(leaders, -np.inf)
    _fill(leader_logits, -np.inf)
    _fill(leader_ids, 0.0)
    for expert in range(len(keys) - 1, -1, -1):
        key, logit = _get(keys, expert), _get(logits, expert)
        if not any_lane(key >= _get(leaders, len(leaders) - 1)):
            continue
        moving, moving_logit, moving_id = key, logit, zeros(keys) + expert
        for slot in range(min(len(leaders), len(keys) - expert)):
            wins = key >= _get(leaders, slot)
            if biased:
                wins = (key > _get(leaders, slot)) | wins & (logit >= _get(leader_logits, slot))
                moving_logit = _swap(leader_logits, slot, wins, moving_logit)
            moving = _swap(leaders, slot, wins, moving)
            moving_id = _swap(leader_ids, slot, wins, moving_id)


@inline
def _swap(tile: HostArray, row: int, lanes: Any, value: Any) -> Any:
    """Exchange some lanes of a row with those of ``value``."""
    held = _get(tile, row)
    _put(tile, row, where(lanes, value, held))
    return where(lanes, held, value)


@inline
def _add_up(tile: HostArray, sums: HostArray) -> Any:
    _fill(sums, 0.0)
    for row in range(len(tile)):
        _accumulate(sums, row, _get(tile, row))
    return _fold(sums)


@kernel(writes=("ids", "weights", "scores"))
def _gate(
    start: int,
    stop: int,
    logits: HostArray,
    bias: HostArray,
    ids: HostArray,
    weights: HostArray,
    scores: HostArray,
    k: int,
    sigmoid: bool,
    normalize: bool,
    num_groups: int,
    topk_groups: int,
    group_top: int,
    scaling: float,
) -> None:
    """Gate tiles ``start`` to ``stop``. ``bias`` and ``scores`` are empty if there are none."""
    mode = swap_mode(IEEE)
    num_experts, group_size = logits.shape[1], logits.shape[1] // num_groups
    tile = _new_tile(num_experts, weights)
    keys = _new_tile(num_experts, weights) if len(bias) else tile
    squares, sums = _new_tile(2 * LANES, weights), _new_tile(LANES, weights)
    merits, tiebreaks = _new_tile(num_groups, weights), _new_tile(num_groups, weights)
    chosen, chosen_ids = _new_tile(k, weights), _new_tile(k, weights)
    chosen_logits, nans_in_bias = _new_tile(k, weights), 0
    for shift in bias:
        nans_in_bias += shift != shift

    for first in range(start * LANES, stop * LANES, LANES):
        count = min(LANES, len(logits) - first)
        _read(logits, first, count, squares, tile)
        faults = _clear_nans(tile)  # With any, a token's scores serve only to choose valid ids.
        peak = total = zeros(tile)
        if not sigmoid:
            peak, total = _softmax_terms(tile, sums)
            faults = where(_infinite(peak), 1, faults)

        for expert in range(num_experts if len(bias) or len(scores) else 0):
            score = _score(_get(tile, expert), sigmoid, peak, total)
            if len(bias):
                key = score + bias[expert]
                _put(keys, expert, where(key > -np.inf, key, -np.inf))
            if len(scores):
                _put(sums, 0, where(faults > 0, np.nan, score))
                for token in range(count):
                    scores[first + token, expert] = sums[0, token]

        if num_groups > 1:
            for group in range(num_groups):
                best, key = _two_best(keys, group * group_size, group_size)
                _put(tiebreaks, group, _largest(tile, group * group_size, group_size))
                merit = best if len(bias) else _score(best, sigmoid, peak, total)
                for taken in range(1, group_top):
                    if taken > 1:
                        key = _next_best(keys, group * group_size, group_size, key, taken)
                    merit = merit + (key if len(bias) else _score(key, sigmoid, peak, total))
                _put(merits, group, where(merit > -np.inf, merit, -np.inf))
            _keep_groups(keys, merits, tiebreaks, topk_groups)
        _choose(keys, tile, len(bias) > 0, chosen, chosen_logits, chosen_ids)

        for slot in range(k):
            for token in range(count):
                ids[first + token, slot] = int(chosen_ids[slot, token])
            if not len(bias):
                _put(chosen_logits, slot, _get(chosen, slot))
            _put(chosen, slot, _score(_get(chosen_logits, slot), sigmoid, peak, total))
        divisor = _add_up(chosen, sums) if normalize else zeros(tile) + 1
        faint = zeros(tile) + FAINT > divisor
        if any_lane(faint):
            # Such scores are as e^x, so their ratios come from the distances to the best logit.
            best = _largest(chosen_logits, 0, k)
            faults = where(faint & _infinite(best), 1, faults)
            for slot in range(k):
                _swap(chosen, slot, faint, _below_peak(_get(chosen_logits, slot), best))
            divisor = _add_up(chosen, sums)
        for slot in range(k):
            weight = _get(chosen, slot) / divisor * scaling
            _put(chosen, slot, where(faults + nans_in_bias > 0, np.nan, weight))
            for token in range(count):
                weights[first + token, slot] = chosen[slot, token]
    swap_mode(mode)


def topk_gate(
    kernels: Kernels[HostArray],
    logits: HostArray,
    bias: HostArray | None,
    options: GateOptions,
    scaling: float,
    scores: HostArray | None = None,
) -> tuple[HostArray, HostArray]:
    shape, wide = (len(logits), options.k), wide_float(logits.dtype)
    ids, weights = kernels.arrays.result(shape, INT32), kernels.arrays.result(shape, wide)
    if len(logits):
        split(
            _gate[logits.dtype],
            -(-len(logits) // LANES),
            logits.size * (8 + options.k),  # It computes for as long as moving this would take.
            as_lanes(logits),
            _NO_BIAS[wide] if bias is None else bias,
            ids,
            weights,
            _NO_SCORES[wide] if scores is None else scores,
            *options,
            scaling,
        )
    return ids, weights
