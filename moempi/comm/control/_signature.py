"""What all ranks must have in common in a call."""

import functools
import hashlib
from collections.abc import Mapping

import numpy as np


class Signature:
    """Named values that are hashable and compared as text. Keep one to save digesting it again."""

    __slots__ = ("digest", "values")

    def __init__(self, values: Mapping[str, object]) -> None:
        self.values = values
        self.digest = _digest(tuple(values.items()))


@functools.lru_cache(maxsize=1024)
def on_host(operation: str, signature: Signature) -> Signature:
    """A signature joined with that of its operation on host arrays, as a round compares them."""
    kind = operation_signature(operation, True)
    joined = Signature({**kind.values, **signature.values})
    joined.digest = kind.digest ^ signature.digest
    return joined


def as_text(value: object) -> str:
    """Text that is the same for equal values, which ``str`` is not for a record's dtype."""
    if isinstance(value, np.dtype) and value.fields is not None:
        fields = [f"{name}: {as_text(it[0])} at {it[1]}" for name, it in value.fields.items()]
        return f"({', '.join(fields)}; {value.itemsize} bytes)"
    return str(value)


@functools.lru_cache(maxsize=4096)
def _digest(values: tuple[tuple[str, object], ...]) -> int:
    text = repr([(name, as_text(value)) for name, value in values])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)


@functools.cache
def operation_signature(operation: str, on_host: bool | None) -> Signature:
    """What every call has. ``on_host`` is None for one that moves no rows."""
    if on_host is None:
        return Signature({"operation": operation})
    location = "the host" if on_host else "a GPU"
    return Signature({"operation": operation, "array_location": location})
