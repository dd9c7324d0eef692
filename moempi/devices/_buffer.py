"""The two kinds of array: the caller's, and the form that kernels work on."""

from typing import Any, Protocol, Self, TypeAlias, TypeVar

from moempi.devices._dtypes import DType

Array: TypeAlias = Any
"""A caller's array: NumPy, CuPy or torch."""
Shape: TypeAlias = tuple[int, ...]
Form: TypeAlias = tuple[Shape, DType]


class Buffer(Protocol):
    """C-contiguous memory: ``numpy.ndarray`` on the host, and ``DeviceArray`` on a GPU."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType: ...

    @property
    def size(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> Self: ...

    def reshape(self, shape: Shape, /) -> "Buffer": ...


B = TypeVar("B", bound=Buffer)
"""One device's kind of buffer."""
