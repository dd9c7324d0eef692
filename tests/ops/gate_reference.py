"""The gate in plain NumPy, one token at a time, as docs/gating.md defines it."""

import math
from decimal import Decimal

import numpy as np

from tests.reference import dot, wide


def exp(x):
    """The gate's ``e ** x`` for ``x <= 0``, in the dtype of ``x``."""
    real = x.dtype.type
    degree, floor, ln2_bits = (7, -87, 9) if real is np.float32 else (13, -708, 32)
    ln2 = Decimal(2).ln()
    ln2_high = Decimal(round(ln2 * 2**ln2_bits)) / 2**ln2_bits
    ln2_low = real(ln2 - Decimal(float(ln2_high)))
    kept = np.maximum(x, real(floor))
    n = np.rint(kept * real(1 / ln2))
    r = kept - n * real(ln2_high) - n * ln2_low
    series = np.zeros_like(x)
    for power in range(degree, -1, -1):
        series = series * r + real(1 / math.factorial(power))
    return np.where(x < floor, real(0), np.ldexp(series, n.astype(int)))


def row_sum(row):
    return dot(row, np.ones_like(row))


def without_nan(x):
    return np.where(np.isnan(x), -np.inf, x).astype(x.dtype)


def scores_of(row, score):
    if score == "sigmoid":
        small = exp(-np.abs(row))
        return np.where(row >= 0, 1, small) / (1 + small)
    terms = exp(np.where(row == row.max(), 0, row - row.max()))
    return terms / row_sum(terms)


def allowed_experts(row, scores, bias, num_groups, topk_groups, group_top):
    members = np.arange(len(row)).reshape(num_groups, -1)
    if topk_groups is None or (bias is None and members.shape[1] == 1):
        return members.ravel()
    keys, terms = (row, scores) if bias is None else [without_nan(scores + bias)] * 2
    ranked = np.take_along_axis(members, np.argsort(-keys[members], 1, stable=True), 1)
    merits = without_nan(terms[ranked[:, :group_top]].cumsum(1)[:, -1])
    tiebreaks = row[members].max(1)
    return np.sort(members[np.lexsort((-tiebreaks, -merits))[:topk_groups]].ravel())


@np.errstate(all="ignore")
def topk_gate(
    logits,
    k,
    score="softmax",
    normalize=True,
    bias=None,
    num_groups=1,
    topk_groups=None,
    group_top=2,
    scaling=1.0,
):
    """Ids, weights and scores for ``[T, E]`` logits."""
    real = wide(logits.dtype).type
    bias = None if bias is None else bias.astype(real)
    ids = np.empty((len(logits), k), np.int32)
    weights, scores = np.empty(ids.shape, real), np.empty(logits.shape, real)
    for token, row in enumerate(without_nan(logits.astype(real))):
        scores[token] = scores_of(row, score)
        keys = row if bias is None else without_nan(scores[token] + bias)
        allowed = allowed_experts(row, scores[token], bias, num_groups, topk_groups, group_top)
        ids[token] = allowed[np.lexsort((-row[allowed], -keys[allowed]))[:k]]
        chosen = scores[token, ids[token]]
        if normalize and row_sum(chosen) < 2.0**-60:
            picked = row[ids[token]]
            chosen = exp(picked - picked.max()) if picked.max() > -np.inf else chosen * np.nan
        weights[token] = (chosen / row_sum(chosen) if normalize else chosen) * real(scaling)
        if np.isnan(logits[token]).any() or (score == "softmax" and np.isinf(row.max())):
            weights[token] = scores[token] = np.nan
        if bias is not None and np.isnan(bias).any():
            weights[token] = np.nan
    return ids, weights, scores
