"""Seeded test data, in the awkward layouts that callers pass."""

import ml_dtypes
import numpy as np

from tests.reference import BFLOAT16, SUMMABLE

MOVABLE = [*SUMMABLE, *map(np.dtype, ("?", "i1", "u2", "i8", "c8", "c16"))]
HOST_ONLY = [
    *map(np.dtype, (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ">f4", ">i2", "S3", "M8[s]")),
    np.dtype([("a", "u1"), ("b", "<f4")]),
]
LAYOUTS = ["plain", "columns", "rows", "transposed", "reversed", "shifted", "read-only"]


def values(rng, shape, dtype=BFLOAT16):
    """Floats of mixed magnitude, so that the order of a sum shows; for other dtypes, any bits."""
    dtype = np.dtype(dtype)
    if dtype in SUMMABLE or dtype.kind == "f":
        return np.asarray(rng.standard_normal(shape) * 4.0 ** rng.integers(-3, 4, shape), dtype)
    count = int(np.prod(shape)) * dtype.itemsize
    return rng.integers(0, 2 if dtype.kind == "b" else 256, count, "u1").view(dtype).reshape(shape)


def routing(rng, tokens, topk, experts, *, empty=0.15, skew=1.0, dtype="i4"):
    """Distinct ids in any order, with some slots empty, and weights with ties and zeros."""
    taste = skew * rng.standard_normal(experts) + rng.gumbel(size=(tokens, experts))
    ids = np.full((tokens, max(topk, experts)), -1)
    ids[:, :experts] = np.argsort(-taste, axis=1)
    ids = rng.permuted(ids[:, :topk], axis=1)
    ids[rng.random(ids.shape) < empty] = -1
    weights = np.where(
        rng.random(ids.shape) < 0.3, rng.integers(0, 3, ids.shape) / 4, rng.random(ids.shape)
    )
    return ids.astype(dtype), weights.astype("f4")


def laid_out(array, layout):
    """The same values as a view of another kind."""
    if layout in ("plain", "read-only"):
        view = array.copy()
        view.flags.writeable = layout == "plain"
        return view
    if layout == "transposed":
        return np.asfortranarray(array)
    if layout == "reversed":
        return np.flip(np.flip(array).copy())
    if layout == "columns":
        view = np.ones((*array.shape[:-1], array.shape[-1] + 3), array.dtype)[..., :-3]
    elif layout == "rows":
        view = np.ones((2 * len(array), *array.shape[1:]), array.dtype)[::2]
    elif layout == "shifted":
        view = np.ones(array.size + 1, array.dtype)[1:].reshape(array.shape)
    elif layout == "odd address":
        view = np.ones(array.nbytes + 1, "u1")[1:].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view
