"""The specification in plain NumPy and Python loops. It shares no code with the package."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
SUMMABLE = [np.dtype("f2"), BFLOAT16, np.dtype("f4"), np.dtype("f8")]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]


def assert_same(got, wanted):
    """The same shape, dtype and bits, where a NaN matches any NaN."""
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    got, wanted = (np.array(a, order="C", ndmin=1) for a in (got, wanted))
    if got.tobytes() == wanted.tobytes():
        return
    if got.dtype in SUMMABLE or got.dtype.kind == "f":
        both = np.isnan(got) & np.isnan(wanted)
        got[both] = wanted[both] = 0
    if got.tobytes() != wanted.tobytes():
        np.testing.assert_array_equal(got, wanted)
        raise AssertionError("the values are equal, but their bits differ")


def wide(dtype):
    return np.dtype("f8" if dtype.itemsize == 8 else "f4")


class Permuted(NamedTuple):
    tokens: np.ndarray
    rowmap: np.ndarray
    probs: np.ndarray
    expert_indices: np.ndarray
    offsets: np.ndarray


def permute(x, ids, weights, experts, alignment=1, num_rows=None):
    """Rows for the listed experts, or for ``range(experts)``; cut or padded to ``num_rows``."""
    num_experts = experts if isinstance(experts, int) else 1 + max([*experts, ids.max(initial=0)])
    slots, offsets = [], [0]
    for expert in range(experts) if isinstance(experts, int) else experts:
        slots += [(expert, *where) for where in np.argwhere(ids.astype(object) == expert)]
        slots += [None] * (-len(slots) % alignment)
        offsets.append(len(slots))
    if num_rows is not None:
        slots = (slots + [None] * num_rows)[:num_rows]
    out = Permuted(
        np.zeros((len(slots), x.shape[1]), x.dtype),
        np.full((len(x), num_experts), -1, np.int32),
        np.zeros(len(slots), wide(weights.dtype)),
        np.full(len(slots), -1, np.int32),
        np.array(offsets, np.int64),
    )
    for row, slot in enumerate(slots):
        if slot is not None:
            expert, token, column = slot
            out.tokens[row] = x[token]
            out.rowmap[token, expert] = row
            out.probs[row] = weights[token, column]
            out.expert_indices[row] = expert
    return out


def total(terms, width, dtype):
    """The sum of ``(weight or None, row)`` terms in order, rounded once."""
    result = np.zeros(width, wide(dtype))
    with np.errstate(all="ignore"):
        for weight, row in terms:
            row = row.astype(result.dtype)
            result = result + (row if weight is None else result.dtype.type(weight) * row)
        return result.astype(dtype)


def unpermute(rows, rowmap, ids, probs, weighted):
    tokens = np.zeros((len(ids), rows.shape[1]), rows.dtype)
    slot_probs = np.zeros(ids.shape, wide(probs.dtype))
    for token, named in enumerate(ids.tolist()):
        found = [rowmap[token, e] for e in sorted(named) if e >= 0 and rowmap[token, e] >= 0]
        terms = [(probs[row] if weighted else None, rows[row]) for row in found]
        tokens[token] = total(terms, rows.shape[1], rows.dtype)
        for column, expert in enumerate(named):
            if expert >= 0 and rowmap[token, expert] >= 0:
                slot_probs[token, column] = probs[rowmap[token, expert]]
    return tokens, slot_probs


def prune(ids, quota):
    left, kept = list(quota), []
    for expert in ids.ravel().tolist():
        kept.append(expert if expert >= 0 and left[expert] > 0 else -1)
        if expert >= 0:
            left[expert] -= 1
    return np.array(kept, np.int64 if ids.dtype.kind == "u" else ids.dtype).reshape(ids.shape)


def dot(first, second):
    """A sum along a row: 32 strided accumulators, then a pairwise tree."""
    lanes = np.zeros(32, wide(first.dtype))
    with np.errstate(all="ignore"):
        products = first.astype(lanes.dtype) * second.astype(lanes.dtype)
        for start in range(0, len(products), 32):
            part = products[start : start + 32]
            lanes[: len(part)] += part
        while len(lanes) > 1:
            lanes = lanes[: len(lanes) // 2] + lanes[len(lanes) // 2 :]
    return lanes[0]
