"""Import the last release beside the working tree's moempi, so that one process can compare them.

The release is taken from git and kept under ``build/`` as the package ``moempi_released``.
"""

import importlib.util
import io
import re
import subprocess
import sys
import tarfile
import tempfile
import zlib
from pathlib import Path
from types import ModuleType

COMMIT = "6f8f68e4d87bb8860a8ced462cc37dafeb580f9c"
NAME = "moempi_released"
ROOT = Path(__file__).resolve().parent.parent

# Every way in which the release names its own modules. Messages keep the name that users know.
_RENAMES = (
    (r"(?m)^( *from )moempi\b", rf"\1{NAME}"),
    (r"(?m)^( *import )moempi$", rf"\1{NAME} as moempi"),
    (r'(resources\.files\("|sys\.modules\.get\(")moempi\b', rf"\1{NAME}"),
)


def import_released() -> ModuleType:
    """The released package. Its parts, such as ``moempi_released.torch``, then import as usual.

    Raises:
        LookupError: git is missing, or this is no checkout that has the commit.
    """
    if NAME in sys.modules:
        return sys.modules[NAME]
    spec = importlib.util.spec_from_file_location(NAME, extract(ROOT / "build") / "__init__.py")
    if spec is None or spec.loader is None:
        raise ImportError(f"Python has no loader for {NAME}")
    package = sys.modules[NAME] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(package)
    except BaseException:
        del sys.modules[NAME]
        raise
    return package


def extract(cache: Path) -> Path:
    """The renamed package's folder in ``cache``. Any number of processes may ask at once."""
    rules = zlib.crc32(repr(_RENAMES).encode())
    package = cache / f"released-{COMMIT[:7]}-{rules:08x}" / NAME
    # Numba's cache goes by each file's path and time, so a finished copy is never written again.
    if package.is_dir():
        return package
    files = _released_files()
    package.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=package.parent) as scratch:
        draft = Path(scratch, NAME)
        for name, content in files.items():
            path = draft / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(_renamed(content) if path.suffix == ".py" else content)
        try:
            draft.rename(package)
        except OSError:
            if not package.is_dir():  # Otherwise another process was first.
                raise
    return package


def _released_files() -> dict[str, bytes]:
    command = ["git", "-C", str(ROOT), "archive", "--format=tar", f"{COMMIT}:moempi"]
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    except OSError as error:
        raise LookupError(f"the released code needs git, which did not start ({error})") from error
    if result.returncode:
        said = " ".join(result.stderr.decode(errors="replace").split())
        raise LookupError(
            f"git cannot give the released commit {COMMIT[:7]} ({said}); use a clone with the "
            "full history"
        )
    with tarfile.open(fileobj=io.BytesIO(result.stdout)) as archive:
        return {it.name: file.read() for it in archive if (file := archive.extractfile(it))}


def _renamed(source: bytes) -> bytes:
    text = source.decode()
    for pattern, replacement in _RENAMES:
        text = re.sub(pattern, replacement, text)
    return text.encode()
