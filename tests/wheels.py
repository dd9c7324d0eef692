"""Stand-ins for installed wheels: their metadata, and NCCL's one file."""

from importlib import metadata

from moempi.comm.transport import _nccl_wheels

LIBRARY = "nvidia/nccl/lib/libnccl.so.2"
CLASH = ("torch:13", "nvidia-nccl-cu13", "cupy-cuda12x", "nvidia-nccl-cu12")
"""PyPI's torch, and then the ``cuda12`` and ``nccl12`` extras."""


def install(folder, *names):
    """In order, as pip would. ``torch:13`` is a torch that is built for CUDA 13."""
    for name, _, cuda in (it.partition(":") for it in names):
        info = folder / f"{name.replace('-', '_')}-1.0.dist-info"
        info.mkdir(parents=True)
        needs = f'Requires-Dist: nvidia-nccl-cu{cuda}==2.28.9; platform_system == "Linux"\n'
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n{needs if cuda else ''}")
        if name.startswith("nvidia-nccl"):
            (folder / LIBRARY).parent.mkdir(parents=True, exist_ok=True)
            size = (folder / LIBRARY).write_bytes(bytes(int(name[-2:])))
            (info / "RECORD").write_text(f"{LIBRARY},,{size}\n")


def see_only(monkeypatch, *folders):
    """Have moempi look for NCCL's wheels, and for their users, in these folders alone."""

    def installed(name):
        return next(iter(metadata.distributions(name=name, path=list(map(str, folders)))), None)

    monkeypatch.setattr(_nccl_wheels, "_installed", installed)
