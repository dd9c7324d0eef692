"""Read a router's output from a file, as people save it."""

import functools
import math
import os
import re
from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import Path
from typing import IO, NamedTuple, TypeAlias

import numpy as np

from moempi.cli._job import CommandError
from moempi.cli._resources import check_memory
from moempi.cli._text import printable
from moempi.devices._dtypes import BFLOAT16, FLOAT32, INT32, HostArray
from moempi.devices._limits import MAX_EXPERTS, MAX_ROWS, MAX_TOPK

DEFAULT_FILE = "granite_layer12.npz"
_SAVE = "save the arrays with numpy.savez(file, topk_idx=ids, topk_weights=weights)"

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
_A_LOAD = re.compile(r"(?i)(?<!pay)loads?(?![a-z])|count|histogram|freq|per[_-]?expert")
_SOMETHING_ELSE = re.compile(
    rf"{_A_LOAD.pattern}|mask|logit|label|length|position|input|hidden|bias"
    r"|^tokens?[_-]?(id|type|per|$)|^n(um)?[_-]?experts$"
)
"""An array with such a name is used only if ``--keys`` asks for it."""
_NEEDS_ROUTES = "a load, the number of slots of each expert, and not each token's experts"
_MANY_EXPERTS = 1024
"""A table of a few tokens may well name experts past its size, but hardly past this."""
_WORKING_BYTES = 24
"""For each slot, beyond the stored arrays."""

Arrays: TypeAlias = dict[str, Callable[[], HostArray]]
"""A file's arrays by name. Each is read when it is first wanted."""


class _PickleError(CommandError):
    pass


class Routing(NamedTuple):
    """Checked routing for T tokens with K slots each."""

    topk_idx: HostArray
    """``[T, K]`` int32, -1 for an empty slot."""
    topk_weights: HostArray
    """``[T, K]`` finite float32, 0 in an empty slot."""
    num_experts: int
    """The file's ``num_experts``, or else the highest id plus one."""
    source: str
    """The file, and which of its arrays were used, as printable text."""


def load_routing(path: str | os.PathLike[str] | None = None, keys: Sequence[str] = ()) -> Routing:
    """Read a ``.npz`` or ``.npy`` file, by default the shipped one. It is not collective.

    Args:
        path: The file.
        keys: The name of the ids and perhaps of the weights, where those are not usual ones.

    Raises:
        CommandError: With the file's name, the cause and a remedy.
    """
    if path is None:
        with resources.as_file(resources.files("moempi") / "data" / DEFAULT_FILE) as shipped:
            return load_routing(shipped, keys)._replace(source="Granite 3.1 1B-A400M, layer 12")
    try:
        if (full := Path(path).expanduser()).is_fifo():
            raise CommandError("it is a pipe, which ranks cannot each read; pass a file")
        with full.open("rb") as file:
            return _read(_open(file), keys, os.fspath(path))
    except (CommandError, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        raise CommandError(printable(f"cannot use {os.fspath(path)}: {cause}")) from error


def _open(file: IO[bytes]) -> Arrays:
    check_memory(os.fstat(file.fileno()).st_size, "reading it on each rank", "save fewer tokens")
    try:
        stored = np.load(file, allow_pickle=False)
    except Exception as error:  # NumPy has many for a damaged file, and none that is for users.
        raise CommandError(f"it is not a whole .npy or .npz file of numbers; {_SAVE}") from error
    if isinstance(stored, np.ndarray):
        if file.read(1):
            raise CommandError(f"more follows its array, as after a second numpy.save; {_SAVE}")
        return {"the array": lambda: stored}

    @functools.cache
    def read(name: str, nbytes: int) -> HostArray:
        check_memory(nbytes, "reading it on each rank", "save fewer tokens")
        try:
            return np.asarray(stored[name])
        except Exception as error:
            kind = _PickleError if "allow_pickle" in str(error) else CommandError
            raise kind(f"NumPy cannot read {name} ({error}); {_SAVE}") from error

    arrays: Arrays = {
        it.filename.removesuffix(".npy"): functools.partial(read, it.filename, it.file_size)
        for it in stored.zip.infolist()
        if it.filename.endswith(".npy") and not it.filename.startswith("__MACOSX/")
    }
    if not arrays:
        raise CommandError(f"it is an archive with no NumPy array, as torch.save makes; {_SAVE}")
    return arrays


def _read(arrays: Arrays, keys: Sequence[str], file: str) -> Routing:
    for key in keys:
        if key not in arrays:
            raise CommandError(f"it has no array {key!r}, only {_listing(arrays)}")
    named = keys[0] if keys else _named(arrays, _ID_NAMES)
    ids_name = named or _only_ids(arrays)
    stored, stated = arrays[ids_name](), _stated_experts(arrays)
    ids = _as_ids(ids_name, stored, stated)
    weights_name = next(iter(keys[1:]), None) if keys else _find_weights(arrays, ids_name)
    if named is None and weights_name is None and stated is None:
        _check_not_a_load(ids_name, stored)
    if weights_name is None:
        filled = ids >= 0
        weights = np.divide(filled, filled.sum(axis=1, keepdims=True).clip(1), dtype=FLOAT32)
    else:
        weights = _as_weights(weights_name, arrays[weights_name](), stored.shape, ids)
    needed = int(ids.max(initial=0)) + 1
    if stated is not None and not needed <= stated <= MAX_EXPERTS:
        raise CommandError(
            f"num_experts is {stated:,}; with ids up to {needed - 1}, pass {needed} to "
            f"{MAX_EXPERTS:,}"
        )
    used = f"{ids_name}, {weights_name or 'equal weights'}"
    return Routing(ids, weights, stated or needed, printable(f"{file} ({used})"))


def _listing(arrays: Arrays) -> str:
    shown = ", ".join(repr(name[:60]) for name in list(arrays)[:8])
    return shown + (f" and {len(arrays) - 8} more" if len(arrays) > 8 else "")


def _named(arrays: Sequence[str] | Arrays, names: Sequence[str]) -> str | None:
    plain = {name.lower().replace("_", "").replace("-", ""): name for name in arrays}
    return next((plain[name] for name in names if name in plain), None)


def _unclear(what: str, arrays: Arrays) -> CommandError:
    return CommandError(
        f"it is not clear which array holds the {what}: {_listing(arrays)}; name them topk_idx "
        "and topk_weights, or choose with `moempi run --keys IDS,WEIGHTS`"
    )


def _tables(arrays: Arrays) -> dict[str, HostArray]:
    """The arrays that could be ids or weights."""
    tables = {}
    for name in (it for it in arrays if not _SOMETHING_ELSE.search(it)):
        try:
            tables[name] = arrays[name]()
        except _PickleError:  # Such as a configuration, which is in nobody's way.
            if len(arrays) == 1:
                raise
    return {name: it for name, it in tables.items() if it.ndim} or tables


def _only_ids(arrays: Arrays) -> str:
    tables = _tables(arrays)
    load = next(filter(_A_LOAD.search, arrays), None)
    if load and not any(it.ndim for it in tables.values()):
        raise CommandError(f"{load!r} is {_NEEDS_ROUTES}; {_SAVE}")
    found = [name for name, it in tables.items() if it.dtype.kind in "iu"] or list(tables)
    if len(found) == 1 or (found == ["arr_0", "arr_1"] and tables["arr_0"].dtype.kind == "f"):
        return found[0]
    if not found:
        remedy = f"to route by a router's logits, choose with topk_gate and {_SAVE}"
        raise CommandError(f"no array's name suits expert ids: {_listing(arrays)}; {remedy}")
    raise _unclear("expert ids", arrays)


def _check_not_a_load(name: str, stored: HostArray) -> None:
    """Where only the values can tell: a load would make ids of more experts than it has entries."""
    most = stored.size if stored.ndim == 1 else max(stored.size, _MANY_EXPERTS)
    if stored.size and (highest := int(stored.max())) >= most:
        raise CommandError(
            f"{name} has only {stored.size:,} entries but values up to {highest:,}, so it looks "
            f"like {_NEEDS_ROUTES}; if they are ids, {_SAVE}"
        )


def _find_weights(arrays: Arrays, ids_name: str) -> str | None:
    if found := _named([it for it in arrays if it != ids_name], _WEIGHT_NAMES):
        return found
    others = {name: it for name, it in _tables(arrays).items() if name != ids_name and it.ndim}
    if list(others) in (["arr_0"], ["arr_1"]):
        return next(iter(others))
    shape = _as_table(arrays[ids_name]().shape)
    alike = [
        n for n, it in others.items() if it.dtype.kind in "fV" and _as_table(it.shape) == shape
    ]
    found = _named(alike, _LOOSE_WEIGHT_NAMES)
    if found is None and len(alike) > 1:
        raise _unclear("weights", arrays)
    return found or next(iter(alike), None)


def _as_table(shape: tuple[int, ...]) -> tuple[int, int]:
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (math.prod(shape), 1)


def _refuse(name: str, values: HostArray, wrong: HostArray, remedy: str) -> None:
    if wrong.any():
        token, slot = divmod(int(wrong.argmax()), wrong.shape[1])
        raise CommandError(f"{name} has {values[token, slot]!s} for token {token}; {remedy}")


def _as_ids(name: str, stored: HostArray, num_experts: int | None) -> HostArray:
    if stored.dtype.kind not in "iuf":
        mask = " (numpy.nonzero finds those of a mask)" if stored.dtype.kind == "b" else ""
        raise CommandError(f"{name} has dtype {stored.dtype}; pass integer expert ids{mask}")
    shape = _as_table(stored.shape)
    if not stored.ndim or not 1 <= shape[1] <= MAX_TOPK or stored.size > MAX_ROWS:
        raise CommandError(
            f"{name} has shape {stored.shape}; pass [tokens, k] ids, with k from 1 to {MAX_TOPK} "
            f"on the last axis, and {MAX_ROWS:,} slots at most"
        )
    check_memory(stored.size * _WORKING_BYTES, "reading it on each rank", "save fewer tokens")
    values = stored.reshape(shape)
    if values.dtype.kind == "f":
        remedy = f"ids are whole numbers. If these are scores, choose with topk_gate and {_SAVE}"
        _refuse(name, values, ~np.isfinite(values) | (values != np.floor(values)), remedy)
    if values.dtype.kind == "u" and (top := np.iinfo(values.dtype).max) >= (num_experts or 0):
        # Of so many real experts, some in the upper half would have been named too.
        alone = num_experts is not None or values[values != top].max(initial=0) <= top // 2
        remedy = (
            f"that is -1 saved as {values.dtype.name}. Save the ids in a signed dtype; or if it is "
            "an expert, save num_experts too"
        )
        _refuse(name, values, (values == top) & alone, remedy)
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


def _as_weights(name: str, stored: HostArray, shape: tuple[int, ...], ids: HostArray) -> HostArray:
    if stored.dtype == np.dtype("V2"):  # How NumPy saves bfloat16.
        stored = stored.view(BFLOAT16)
    elif stored.dtype.kind not in "iuf":
        raise CommandError(f"{name} has dtype {stored.dtype}; pass floating-point weights")
    flat = min(stored.ndim, len(shape)) <= 2
    if stored.shape != shape and not (flat and _as_table(stored.shape) == ids.shape):
        raise CommandError(
            f"{name} has shape {stored.shape}, but the ids have {shape}; pass one weight for "
            "each id"
        )
    values = stored.reshape(ids.shape)
    with np.errstate(over="ignore", invalid="ignore"):
        weights = values.astype(FLOAT32, order="C")
    weights[ids < 0] = 0
    _refuse(name, values, ~np.isfinite(weights), "pass weights that are finite in float32")
    return weights


def _stated_experts(arrays: Arrays) -> int | None:
    name = _named(arrays, ("numexperts", "nexperts"))
    if name is None:
        return None
    values = np.unique(arrays[name]())
    if len(values) != 1 or values.dtype.kind not in "iuf" or not float(values[0]).is_integer():
        raise CommandError(f"{name} is {values.tolist()!s:.40}; pass one whole number")
    return int(values[0])
