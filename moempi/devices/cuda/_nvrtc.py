"""Compile kernels with NVRTC, through a disk cache that ranks may share.

CuPy's own compiler appends ``-ftz=true``, which overrides any option before it and would flush
subnormal floats to zero. So its NVRTC bindings are called directly, with exactly our options.
"""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from moempi.devices._compiling import compiling
from moempi.devices.cuda._runtime import COMPILE_OPTIONS


class Binary(NamedTuple):
    symbol: str
    """The kernel's mangled name."""
    image: bytes
    """A cubin, or PTX for a virtual architecture."""
    log: str = ""


def choose_target(capability: int) -> str:
    """Machine code for a GPU that NVRTC knows; else the newest PTX that its driver can finish."""
    from cupy.cuda import nvrtc

    known = nvrtc.getSupportedArchs()
    if capability in known:
        return f"sm_{capability}"
    if capability < min(known):
        raise RuntimeError(
            f"this GPU has compute capability {capability / 10}, but the installed NVRTC needs "
            f"{min(known) / 10} or more; install the CuPy for an older CUDA"
        )
    return f"compute_{max(arch for arch in known if arch < capability)}"


def compile_kernel(source: str, name: str, target: str, *extra_options: str) -> Binary:
    """Compile one name expression for a target such as ``sm_90``. This needs no GPU."""
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(source, "moempi.cu", (), ())
    try:
        nvrtc.addNameExpression(program, name)
        try:
            nvrtc.compileProgram(program, (*COMPILE_OPTIONS, f"-arch={target}", *extra_options))
        except nvrtc.NVRTCError as error:
            log = nvrtc.getProgramLog(program)
            raise RuntimeError(f"NVRTC cannot compile {name} for {target}:\n{log}") from error
        image = nvrtc.getCUBIN(program) if target.startswith("sm_") else nvrtc.getPTX(program)
        # Both calls cut the last byte off, which in either format is a zero.
        return Binary(
            nvrtc.getLoweredName(program, name), image + b"\0", nvrtc.getProgramLog(program)
        )
    finally:
        nvrtc.destroyProgram(program)


def cached_kernel(source: str, name: str, target: str) -> Binary:
    """As ``compile_kernel``, beside CuPy's cached kernels and under CuPy's settings for them.

    An entry appears whole or not at all, and carries a checksum. One that cannot be read or written
    only costs a compilation.
    """
    from cupy.cuda import nvrtc

    if os.environ.get("CUPY_CACHE_IN_MEMORY") == "1":
        with compiling(None):
            return compile_kernel(source, name, target)
    key = repr((source, name, target, COMPILE_OPTIONS, nvrtc.getVersion())).encode()
    folder = os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache")
    path = Path(folder, f"moempi-{_digest(key).decode()}.bin")
    if binary := _read(path):
        return binary
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
    with compiling(str(path) if os.access(path.parent, os.W_OK) else None):
        if not (binary := _read(path)):
            _write(path, binary := compile_kernel(source, name, target))
    return binary


def _read(path: Path) -> Binary | None:
    with contextlib.suppress(OSError):
        checksum, _, entry = path.read_bytes().partition(b"\n")
        if checksum == _digest(entry):
            symbol, _, image = entry.partition(b"\n")
            return Binary(symbol.decode(), image)
    return None


def _write(path: Path, binary: Binary) -> None:
    entry = binary.symbol.encode() + b"\n" + binary.image
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=path.parent) as private:
        draft = Path(private, path.name)
        draft.write_bytes(_digest(entry) + b"\n" + entry)
        draft.replace(path)


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()
