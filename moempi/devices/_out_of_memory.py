"""Out-of-memory errors that a handler written for torch or CuPy catches. Neither is imported."""

import functools
import sys
from typing import Any

LIBRARIES = {"torch": "torch", "cupy": "cupy.cuda.memory"}
"""The module that has each one's ``OutOfMemoryError``."""


def out_of_memory(library: str, message: str) -> MemoryError:
    """A ``MemoryError`` that is also the ``OutOfMemoryError`` of ``"torch"`` or ``"cupy"``.

    It is a plain one in a process that has not imported the library, where nothing could catch
    the other.
    """
    base = _error_class(library)
    return MemoryError(message) if base is None else _subclass(library, base)(message)


def library_of(error: BaseException) -> str | None:
    """The library whose ``OutOfMemoryError`` this is, if any."""
    return next((it for it in LIBRARIES if isinstance(error, _error_class(it) or ())), None)


def _error_class(library: str) -> Any:
    return getattr(sys.modules.get(LIBRARIES[library]), "OutOfMemoryError", None)


@functools.cache
def _subclass(library: str, base: Any) -> type[MemoryError]:
    class OutOfMemoryError(base, MemoryError):  # type: ignore[misc]
        __qualname__ = "OutOfMemoryError"

        def __init__(self, message: str) -> None:
            MemoryError.__init__(self, message)  # CuPy's takes sizes, and words its own message.

        def __reduce__(self) -> tuple[Any, ...]:
            return out_of_memory, (library, str(self)), self.__dict__

    return OutOfMemoryError
