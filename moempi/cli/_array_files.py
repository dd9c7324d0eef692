"""Open ``.npy`` and ``.npz`` files that nobody vouches for: headers first, and never a pickle."""

import contextlib
import functools
import io
import math
import stat
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from numpy.lib import format as npy

from moempi.cli._job import CommandError
from moempi.devices._dtypes import DType, HostArray

SAVE = "save the arrays with numpy.savez(file, topk_idx=ids, topk_weights=weights)"

_HEADER_BYTES = 1 << 14
_MOST_ARRAYS = 10_000
_DEFLATE_RATIO = 1032
"""No deflate stream grows by more than this."""
_TORCH = "it is a PyTorch file, and so a pickle; torch.load it, take each .cpu().numpy(), and"
_SIGNATURES = {
    b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46": _TORCH,
    b"\x80": "it is a pickle, which could run code if loaded; if you trust it, load it and",
    b"\x1f\x8b": "it is compressed with gzip; gunzip it, or",
    b"\x89HDF": "it is an HDF5 file; read it with h5py and",
    b"PAR1": "it is a Parquet file; read it and",
    b"MATLAB": "it is a MATLAB file; read it with scipy.io.loadmat and",
    b"version https://git-lfs": "it is a Git LFS pointer; run `git lfs pull`, or",
}
# NumPy parses a header as Python source, so a damaged one can raise any of these.
_DAMAGE = (
    *(ValueError, TypeError, IndexError, SyntaxError, OverflowError, tokenize.TokenError),
    *(EOFError, RuntimeError, zipfile.BadZipFile, zlib.error),
)


class Stored(NamedTuple):
    """An array that has not been read yet."""

    shape: tuple[int, ...]
    dtype: DType
    data_bytes: int
    """What the file holds after the header."""
    open: Callable[[], IO[bytes]]

    def check(self, name: str) -> None:
        """Raise unless the header describes plain data, of the size that the file holds."""
        if self.dtype.hasobject:
            raise CommandError(
                f"{name} holds pickled Python objects (a dict, or rows of unequal length), which "
                f"are never loaded; fill short rows with -1, and {SAVE}"
            )
        claimed = math.prod(self.shape) * self.dtype.itemsize
        if min(self.shape, default=0) < 0 or claimed > self.data_bytes:
            raise CommandError(
                f"it is truncated or corrupt: {name} claims the shape {self.shape}, but only "
                f"{self.data_bytes:,} bytes follow"
            )
        if claimed < self.data_bytes:
            raise CommandError(
                f"{self.data_bytes - claimed:,} more bytes follow {name}, as when numpy.save is "
                f"called twice on one file; {SAVE}"
            )

    def read(self) -> HostArray:
        with _damage_explained(), self.open() as file:
            values: HostArray = npy.read_array(file, allow_pickle=False)
            return values


@contextlib.contextmanager
def _damage_explained() -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        detail = " ".join(str(error).split())[:120] or type(error).__name__
        raise CommandError(f"it is truncated or corrupt ({detail})") from error


@contextlib.contextmanager
def open_arrays(path: Path) -> Iterator[dict[str, Stored]]:
    """A file's arrays by name, whatever its suffix. The one in a ``.npy`` file is "the array"."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if path.is_dir() else "a pipe or a device, which ranks cannot each read"
        raise CommandError(f"it is {kind}; pass a .npz or .npy file")
    with path.open("rb") as file:
        start = file.read(512)
    if start.startswith(npy.MAGIC_PREFIX):
        yield {"the array": _inspect(lambda: path.open("rb"), status.st_size)}
    elif start.startswith(b"PK"):
        with _damage_explained():
            archive = zipfile.ZipFile(path)
        with archive:
            yield _members(archive, status.st_size)
    else:
        raise CommandError(f"{_other_format(start)} {SAVE}")


def _other_format(start: bytes) -> str:
    if not start:
        return "it is empty;"
    if start[4:10] == b'\0\0\0\0{"':
        return "it is a safetensors file; read it with safetensors.numpy and"
    for signature, cause in _SIGNATURES.items():
        if start.startswith(signature):
            return cause
    if start.startswith((b"\xff\xfe", b"\xfe\xff")) or min(start) >= ord("\t"):
        return "it is text, such as CSV or JSON; read it with numpy.loadtxt or json, and"
    return "it is neither .npy nor .npz (ndarray.tofile, for one, writes no shape);"


def _members(archive: zipfile.ZipFile, file_bytes: int) -> dict[str, Stored]:
    if any(name.endswith("data.pkl") for name in archive.namelist()):
        raise CommandError(f"{_TORCH} {SAVE}")
    members = [
        member
        for member in archive.infolist()
        if member.filename.endswith(".npy") and not member.filename.startswith("__MACOSX/")
    ]
    if not 0 < len(members) <= _MOST_ARRAYS:
        raise CommandError(f"it is a zip archive with {len(members):,} .npy files in it; {SAVE}")
    arrays = {}
    for member in members:
        # zipfile inflates the other methods with no bound on a single step.
        ratio = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: _DEFLATE_RATIO}.get(
            member.compress_type
        )
        if ratio is None or member.flag_bits & 1:
            raise CommandError(f"it is encrypted, or not compressed as NumPy does it; {SAVE}")
        size = min(member.file_size, ratio * min(member.compress_size, file_bytes))
        name = member.filename.removesuffix(".npy")
        arrays[name] = _inspect(functools.partial(archive.open, member), size)
    return arrays


def _inspect(opener: Callable[[], IO[bytes]], size: int) -> Stored:
    with _damage_explained(), opener() as file:
        # From a bounded copy, since a header also claims its own length.
        header = io.BytesIO(file.read(_HEADER_BYTES))
        first_version = npy.read_magic(header) == (1, 0)
        parse = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        shape, _, dtype = parse(header)
    return Stored(shape, dtype, size - header.tell(), opener)
