"""Read a router's output from a file, as people save it."""

import math
import os
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moempi.cli._array_files import SAVE, Stored, open_arrays
from moempi.cli._job import CommandError
from moempi.cli._resources import check_memory
from moempi.devices._dtypes import BFLOAT16, FLOAT32, INT32, HostArray
from moempi.devices._limits import MAX_EXPERTS, MAX_ROWS, MAX_TOPK

DEFAULT_FILE = "granite_layer12.npz"

# In order of preference. Case, underscores and hyphens are ignored.
_ID_NAMES = (
    *("topkidx", "topkids", "topkindices", "topkindex", "expertids", "expertidx", "expertindices"),
    *("selectedexperts", "routedexperts", "gateidx", "experts", "indices", "ids", "idx"),
)
_WEIGHT_NAMES = (
    *("topkweights", "topkweight", "topkprobs", "topkscores", "topkvalues", "routingweights"),
    *("expertweights", "weights", "weight"),
)
_LOOSE_WEIGHT_NAMES = ("probs", "scores", "gates", "values")
"""These are also given to a router's whole ``[T, E]`` output."""
_WORKING_BYTES = 24
"""For each slot, beyond the stored arrays."""


class Routing(NamedTuple):
    """Checked routing for T tokens with K slots each."""

    topk_idx: HostArray
    """``[T, K]`` int32, -1 for an empty slot."""
    topk_weights: HostArray
    """``[T, K]`` finite float32, 0 in an empty slot."""
    num_experts: int
    """The file's ``num_experts``, or else the highest id plus one."""
    source: str
    """The file, and which of its arrays were used."""


def load_routing(path: str | os.PathLike[str] | None = None, keys: Sequence[str] = ()) -> Routing:
    """Read a ``.npz`` or ``.npy`` file, by default the shipped one. It is not collective.

    Args:
        path: The file.
        keys: The name of the ids and perhaps of the weights, where they cannot be guessed.

    Raises:
        CommandError: With the file's name, the cause and a remedy.
    """
    if path is None:
        with resources.as_file(resources.files("moempi") / "data" / DEFAULT_FILE) as shipped:
            return load_routing(shipped, keys)._replace(source="Granite 3.1 1B-A400M, layer 12")
    try:
        with open_arrays(Path(path).expanduser()) as arrays:
            return _read(arrays, keys, os.fspath(path))
    except (CommandError, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        raise CommandError(f"cannot use {os.fspath(path)}: {cause}") from error


def _read(arrays: Mapping[str, Stored], keys: Sequence[str], file: str) -> Routing:
    for key in keys:
        if key not in arrays:
            raise CommandError(f"it has no array {key!r}, only {_listing(arrays)}")
    ids_name = keys[0] if keys else _find_ids(arrays)
    weights_name = next(iter(keys[1:]), None) if keys else _find_weights(arrays, ids_name)
    stored = {name: arrays[name] for name in (ids_name, weights_name) if name is not None}
    for name, array in stored.items():
        array.check(name)
    shape = _check_ids_header(ids_name, arrays[ids_name])
    if weights_name is not None:
        _check_weights_header(weights_name, arrays[weights_name], arrays[ids_name].shape)
    nbytes = math.prod(shape) * _WORKING_BYTES + sum(it.data_bytes for it in stored.values())
    check_memory(nbytes, "reading it on each rank", "save fewer tokens")

    ids = _as_ids(ids_name, arrays[ids_name].read().reshape(shape))
    if weights_name is None:
        filled = ids >= 0
        weights = np.divide(filled, filled.sum(axis=1, keepdims=True).clip(1), dtype=FLOAT32)
    else:
        weights = _as_weights(weights_name, arrays[weights_name].read().reshape(shape), ids)
    used = f"{ids_name}, {weights_name or 'equal weights'}"
    return Routing(ids, weights, _count_experts(arrays, ids), f"{file} ({used})")


def _listing(arrays: Mapping[str, Stored]) -> str:
    shown = [f"{name[:60]!r} {list(it.shape)} {it.dtype}" for name, it in list(arrays.items())[:8]]
    return ", ".join(shown) + (f" and {len(arrays) - 8} more" if len(arrays) > 8 else "")


def _named(arrays: Mapping[str, Stored], names: Sequence[str]) -> str | None:
    plain = {name.lower().replace("_", "").replace("-", ""): name for name in arrays}
    return next((plain[name] for name in names if name in plain), None)


def _ambiguous(what: str, arrays: Mapping[str, Stored]) -> CommandError:
    return CommandError(
        f"it is not clear which array holds the {what}: {_listing(arrays)}; name them topk_idx "
        "and topk_weights, or choose with `moempi run --keys IDS,WEIGHTS`"
    )


def _find_ids(arrays: Mapping[str, Stored]) -> str:
    tables = {name: it for name, it in arrays.items() if it.shape} or arrays
    integers = [name for name, it in tables.items() if it.dtype.kind in "iu"]
    found = _named(tables, _ID_NAMES)
    if found is None and (len(integers) == 1 or len(tables) == 1):
        return next(iter(integers or tables))
    if found is None and not integers and tables.keys() == {"arr_0", "arr_1"}:
        return "arr_0"
    if found is None:
        raise _ambiguous("expert ids", arrays)
    return found


def _find_weights(arrays: Mapping[str, Stored], ids_name: str) -> str | None:
    others = {name: it for name, it in arrays.items() if name != ids_name and it.shape}
    found = _named(others, _WEIGHT_NAMES)
    if found is not None:
        return found
    if len(others) == 1 and others.keys() <= {"arr_0", "arr_1"}:
        return next(iter(others))
    alike = {
        name: it
        for name, it in others.items()
        if it.dtype.kind in "fV" and _as_table(it.shape) == _as_table(arrays[ids_name].shape)
    }
    found = _named(alike, _LOOSE_WEIGHT_NAMES)
    if found is None and len(alike) > 1:
        raise _ambiguous("weights", alike)
    return found or next(iter(alike), None)


def _as_table(shape: tuple[int, ...]) -> tuple[int, int]:
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (math.prod(shape), 1)


def _check_ids_header(name: str, stored: Stored) -> tuple[int, int]:
    if stored.dtype.kind not in "iuf":
        mask = " (numpy.nonzero finds those of a mask)" if stored.dtype.kind == "b" else ""
        raise CommandError(f"{name} has dtype {stored.dtype}; pass integer expert ids{mask}")
    tokens, k = _as_table(stored.shape)
    if not stored.shape or not 1 <= k <= MAX_TOPK:
        raise CommandError(
            f"{name} has shape {stored.shape}; pass [tokens, k] ids, with k from 1 to {MAX_TOPK} "
            "on the last axis"
        )
    if tokens * k > MAX_ROWS:
        raise CommandError(f"{name} has shape {stored.shape}; pass {MAX_ROWS:,} slots at most")
    return tokens, k


def _check_weights_header(name: str, stored: Stored, ids_shape: tuple[int, ...]) -> None:
    if stored.dtype.kind not in "iuf" and stored.dtype != np.dtype("V2"):
        raise CommandError(f"{name} has dtype {stored.dtype}; pass floating-point weights")
    flat = min(len(stored.shape), len(ids_shape)) <= 2
    if stored.shape != ids_shape and not (flat and _as_table(stored.shape) == _as_table(ids_shape)):
        raise CommandError(
            f"{name} has shape {stored.shape}, but the ids have {ids_shape}; pass one weight for "
            "each id"
        )


def _refuse(name: str, values: HostArray, wrong: HostArray, remedy: str) -> None:
    if wrong.any():
        token, slot = divmod(int(wrong.argmax()), wrong.shape[1])
        raise CommandError(f"{name} has {values[token, slot]!s} for token {token}; {remedy}")


def _as_ids(name: str, values: HostArray) -> HostArray:
    if values.dtype.kind == "f":
        remedy = (
            f"ids are whole numbers. If these are scores, choose with moempi.topk_gate and {SAVE}"
        )
        _refuse(name, values, ~np.isfinite(values) | (values != np.floor(values)), remedy)
    remedy = f"pass ids from 0 to {MAX_EXPERTS - 1:,}, or -1 (in a signed dtype) for an empty slot"
    _refuse(name, values, (values < -1) | (values >= np.int32(MAX_EXPERTS)), remedy)
    ids = np.ascontiguousarray(values, INT32)
    ordered = np.sort(ids, axis=1)
    repeated = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)
    if repeated.any():
        token, slot = divmod(int(repeated.argmax()), repeated.shape[1])
        raise CommandError(
            f"token {token} of {name} names expert {ordered[token, slot]} twice; the last axis "
            "holds one token's experts, with -1 in unused slots (save top-1 ids as [..., 1])"
        )
    return ids


def _as_weights(name: str, values: HostArray, ids: HostArray) -> HostArray:
    if values.dtype.kind == "V":  # How NumPy saves bfloat16.
        values = values.view(BFLOAT16)
    with np.errstate(over="ignore", invalid="ignore"):
        weights = values.astype(FLOAT32, order="C")
    weights[ids < 0] = 0
    _refuse(name, values, ~np.isfinite(weights), "pass weights that are finite in float32")
    return weights


def _count_experts(arrays: Mapping[str, Stored], ids: HostArray) -> int:
    needed = int(ids.max(initial=0)) + 1
    name = _named(arrays, ("numexperts", "nexperts"))
    if name is None or math.prod(arrays[name].shape) != 1 or arrays[name].dtype.kind not in "iu":
        return needed
    stated = int(arrays[name].read().item())
    if not needed <= stated <= MAX_EXPERTS:
        raise CommandError(
            f"{name} is {stated:,}; with ids up to {needed - 1}, pass {needed} to {MAX_EXPERTS:,}"
        )
    return stated
