"""Find out whether compiled kernels can be kept on disk."""

import os
import tempfile
from pathlib import Path

from moempi.devices import cpu


def unwritable_caches(gpu: bool) -> dict[str, str]:
    """The folder of each such cache, under the variable that moves it."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    # Numba takes the first of these that it can write to.
    usual = {"NUMBA_CACHE_DIR": [f"{cpu.__path__[0]}/__pycache__", f"{user_cache}/numba"]}
    if gpu and os.environ.get("CUPY_CACHE_IN_MEMORY") != "1":
        usual["CUPY_CACHE_DIR"] = ["~/.cupy/kernel_cache"]
    unwritable = {}
    for variable, folders in usual.items():
        if os.environ.get(variable):
            folders = [os.environ[variable]]
        if not any(map(_writable, folders)):
            unwritable[variable] = folders[-1]
    return unwritable


def _writable(folder: str) -> bool:
    try:
        path = Path(os.path.expanduser(folder))
        path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=path, buffering=0) as file:
            file.write(b"\0")  # A full quota allows an empty file.
    except OSError:
        return False
    return True
