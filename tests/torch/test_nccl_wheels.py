"""``init_process_group`` where two wheels have installed NCCL's file."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from moempi.torch import init_process_group
from tests.ranks import RANK, SIZE
from tests.wheels import CLASH, install, see_only

pytestmark = pytest.mark.mpi


@pytest.fixture(autouse=True)
def clash_on_the_last_rank(tmp_path, monkeypatch):
    """With a driver that is too old for this torch, which then counts cards but cannot use them."""
    install(tmp_path, *CLASH if RANK == SIZE - 1 else ())
    see_only(monkeypatch, tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with mock.patch.dict(os.environ):
        yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.parametrize("backend", [None, "nccl", "cpu:gloo,cuda:nccl"])
def test_all_ranks_raise_and_may_go_on_with_gloo(backend, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(dist, "is_backend_available", lambda name: True)
        with pytest.raises(RuntimeError, match=r"both own libnccl.so.2.*pip uninstall.*'gloo'"):
            init_process_group(backend)
    assert not dist.is_initialized()
    assert init_process_group("gloo") is init_process_group()


def test_a_machine_with_no_card_needs_no_nccl(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert init_process_group().size == dist.get_world_size() == SIZE
