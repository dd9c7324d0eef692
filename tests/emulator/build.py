"""Compile the emulator's core and kernels with g++, through a cache that processes share."""

import ctypes
import fcntl
import functools
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

NATIVE = Path(__file__).parent / "native"
CACHE = Path(os.environ.get("MOEMPI_EMULATOR_CACHE") or NATIVE.parents[2] / "build" / "emulator")
SANITIZE = os.environ.get("MOEMPI_EMULATOR_SANITIZE") == "1"

COMMON_FLAGS = (
    "-std=c++17 -shared -fPIC -pipe -gdwarf-4 -g1 -fno-plt -fvisibility=hidden -fcf-protection=none"
)
CORE_FLAGS = "-O2 -Wall" + " -DEMU_SANITIZE" * SANITIZE
KERNEL_FLAGS = (
    "-O1 -ffp-contract=off -fno-strict-aliasing -fno-exceptions -fno-rtti -fno-stack-protector "
    # Only the kernel asked for is compiled, and only its own shared memory is laid out.
    "-fwhole-program -nostdinc -nostdlib "
    # No load is made that the source does not make, and none is folded away for want of a store.
    "-fno-tree-loop-im -fno-ipa-reference-addressable "
    "-Werror=return-type -Werror=frame-larger-than=65536 -Werror=vla "
) + (
    "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
    if SANITIZE
    else "-fsanitize=thread,alignment,bounds,integer-divide-by-zero,unreachable "
    "--param=tsan-instrument-func-entry-exit=0 -Wl,--wrap=memcpy,--wrap=memset"
)


class CompileError(Exception):
    """g++ refused a kernel."""


def compiler():
    """The path of g++, or None."""
    return shutil.which("g++")


def sanitizer_environment():
    """The variables under which a new Python process runs kernels with ASan and UBSan."""
    # ASan must come first in a process, and needs the C++ library there to intercept exceptions.
    libraries = [
        _ask(f"-print-file-name={name}.so") for name in ("libasan", "libubsan", "libstdc++")
    ]
    if not all(map(os.path.isabs, libraries)):
        return None
    return {
        "MOEMPI_EMULATOR_SANITIZE": "1",
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:detect_stack_use_after_return=0"
        ":alloc_dealloc_mismatch=0:malloc_context_size=0",
    }


@functools.cache
def core_library():
    """The path of the core."""
    if SANITIZE and not hasattr(ctypes.CDLL(None), "__asan_init"):
        raise RuntimeError("MOEMPI_EMULATOR_SANITIZE needs the rest of sanitizer_environment()")
    flags = CORE_FLAGS.split()
    texts = [path.read_text() for path in sorted(NATIVE.iterdir())]
    toolchain = [_ask("--version"), os.uname().machine]
    path = _cache_path("core", *toolchain, *flags, *texts)
    # Kernels find the loaded core by this name, wherever the cache has moved.
    return _build(path, [*flags, f"-Wl,-soname,{path.name}", NATIVE / "core.cpp"])


def kernel_library(source, name):
    """The path of a library with one kernel of a translation unit, which lies beside it as .cu."""
    core = core_library()
    path = _cache_path("kernel", core.name, KERNEL_FLAGS, source, name)
    inputs = ["-include", NATIVE / "shim.h", "-include", path.with_suffix(".cu")]
    inputs += [f"-DEMU_KERNEL={name}", "-xc++", NATIVE / "entry.h", "-xnone", core, "-lgcc"]
    return _build(path, [*KERNEL_FLAGS.split(), *inputs], source)


def source_lines(library, offset):
    """The lines of the translation unit at an offset in its library, innermost call first."""
    if not offset or not shutil.which("addr2line"):
        return ""
    places = _run("addr2line", "-i", "-e", library, hex(offset)).stdout.splitlines()
    lines = library.with_suffix(".cu").read_text().splitlines()
    numbers = [place.partition(".cu:")[2].partition(" ")[0] for place in places]
    return "".join(f"\n  line {n}: {lines[int(n) - 1].strip()}" for n in numbers if n.isdigit())


def _run(*command):
    # The tools themselves are not to run under the sanitizers.
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    return subprocess.run(command, capture_output=True, text=True, env=environment, check=False)


def _ask(option):
    return _run(compiler(), option).stdout.strip()


def _cache_path(kind, *parts):
    digest = hashlib.sha256("\0".join([COMMON_FLAGS, *parts]).encode()).hexdigest()
    return CACHE / f"{kind}-{digest[:24]}.so"


def _build(path, arguments, source=None):
    """One process compiles while the others wait, and a library appears whole or not at all."""
    if path.exists():
        return path
    CACHE.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            if source is not None:
                path.with_suffix(".cu").write_text(source)
            partial = path.with_suffix(f".{os.getpid()}.partial")
            result = _run(compiler(), *COMMON_FLAGS.split(), *arguments, "-o", partial)
            if result.returncode:
                raise CompileError(result.stderr)
            partial.replace(path)
    return path
