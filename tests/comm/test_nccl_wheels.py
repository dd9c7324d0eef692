"""Which sets of installed wheels spoil NCCL."""

import pytest

from moempi.comm.transport._nccl_wheels import nccl_clash
from tests.wheels import CLASH, install, see_only

NCCL12, NCCL13 = "nvidia-nccl-cu12", "nvidia-nccl-cu13"


@pytest.mark.parametrize(
    ("wheels", "loser"),
    [
        (CLASH, "PyTorch's build for CUDA 13"),
        (CLASH[::-1], "CuPy's build for CUDA 12"),
        (("torch:12", NCCL12, "cupy-cuda13x", NCCL13), "PyTorch's build for CUDA 12"),
        (
            ("torch:13", "cupy-cuda13x", NCCL13, NCCL12),
            "PyTorch's build for CUDA 13 and CuPy's build for CUDA 13",
        ),
    ],
)
def test_names_whose_library_is_lost(wheels, loser, tmp_path, monkeypatch):
    install(tmp_path, *wheels)
    see_only(monkeypatch, tmp_path)
    assert f"wrong for {loser}; run `pip uninstall {NCCL12} {NCCL13}" in nccl_clash()


@pytest.mark.parametrize(
    "wheels",
    [
        (),
        ("torch:13", "cupy-cuda13x", NCCL13),
        ("torch", "cupy-cuda12x", NCCL12),
        (NCCL12, "torch:13", "cupy-cuda13x", NCCL13),  # An upgrade of torch leaves the old wheel.
    ],
    ids=str,
)
def test_sound_environments(wheels, tmp_path, monkeypatch):
    install(tmp_path, *wheels)
    see_only(monkeypatch, tmp_path)
    assert nccl_clash() is None


def test_wheels_in_different_folders_share_no_file(tmp_path, monkeypatch):
    install(tmp_path / "system", *CLASH[:2])
    install(tmp_path / "own", *CLASH[2:])
    see_only(monkeypatch, tmp_path / "own", tmp_path / "system")
    assert nccl_clash() is None


def test_looks_on_pythons_path(tmp_path, monkeypatch):
    install(tmp_path, *CLASH)
    monkeypatch.syspath_prepend(tmp_path)
    assert "both own libnccl.so.2" in nccl_clash()
