"""NVIDIA's NCCL wheels for CUDA 12 and 13 install the same file, and pip lets the later one win."""

import re
from importlib import metadata
from pathlib import Path

_LIBRARY = "nvidia/nccl/lib/libnccl.so.2"
_CUDA_VERSIONS = ("12", "13")


def nccl_clash() -> str | None:
    """The problem and its remedy, if one wheel has overwritten the NCCL that torch or CuPy needs.

    A wheel that nothing needs does no harm once it is overwritten, as after an upgrade of torch.
    """
    wheels = {cuda: it for cuda in _CUDA_VERSIONS if (it := _installed(f"nvidia-nccl-cu{cuda}"))}
    paths = {Path(str(it.locate_file(_LIBRARY))) for it in wheels.values()}
    if len(wheels) < 2 or len(paths) > 1:
        return None
    (path,) = paths
    lost = [
        f"{user}'s build for CUDA {cuda}"
        for user, cuda in _users()
        if not _wrote(wheels[cuda], path)
    ]
    if not lost:
        return None
    return (
        "nvidia-nccl-cu12 and nvidia-nccl-cu13 both own libnccl.so.2, and the file is now wrong "
        f"for {' and '.join(lost)}; run `pip uninstall nvidia-nccl-cu12 nvidia-nccl-cu13 "
        "cupy-cuda12x cupy-cuda13x`, then install PyTorch and moempi's extras for one CUDA version "
        "in one command: cuda13,nccl13 with PyPI's torch, or, for a driver older than 580, "
        "cuda12,nccl12 with a torch that is built for CUDA 12"
    )


def _installed(name: str) -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name=name)), None)


def _users() -> list[tuple[str, str]]:
    """The packages that load NCCL, each with the CUDA version that it was built for."""
    torch = _installed("torch")
    needs = re.findall(r"nvidia-nccl-cu(\d+)", " ".join(torch.requires or ())) if torch else []
    users = [("PyTorch", cuda) for cuda in _CUDA_VERSIONS if cuda in needs]
    return users + [("CuPy", cuda) for cuda in _CUDA_VERSIONS if _installed(f"cupy-cuda{cuda}x")]


def _wrote(wheel: metadata.Distribution, path: Path) -> bool:
    """The size tells the builds apart. A hash would have every rank read hundreds of megabytes."""
    sizes = [it.size for it in wheel.files or () if it.as_posix() == _LIBRARY]
    return path.exists() and path.stat().st_size in sizes
