"""Fingerprints, and reading them late."""

from types import SimpleNamespace

import pytest
import torch

from moempi.torch._fingerprint import LAG, SAMPLE, Late, fingerprint
from tests.torch.dense import normal


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.complex64, torch.int64]
)
def test_sees_any_one_value_of_a_small_tensor_whatever_its_strides(dtype, device):
    whole = (4 * normal(0, SAMPLE // 8, 4, device=device)).round()
    steps = torch.eye(whole.numel(), device=device).view(-1, *whole.shape)
    changed = [(whole + 64 * it).to(dtype) for it in steps]
    tensors = [whole.to(dtype), whole.T.contiguous().T.to(dtype), *changed, whole[:0]]
    first, *others = fingerprint(tensors).tolist()
    assert first == others[0] == fingerprint([whole.to(dtype).cpu()]).item()
    assert len(set(others)) == len(others)


def test_sees_the_last_bit_of_a_large_tensor():
    weight = normal(0, 1024, 1024).float()
    assert len(fingerprint([weight, weight.nextafter(weight + 1)]).unique()) == 2


def test_a_gpus_numbers_are_read_some_calls_late(monkeypatch):
    def on_gpu(number):
        return SimpleNamespace(is_cuda=True, device=number, to=lambda *_, non_blocking: number)

    def stream(number):
        event = SimpleNamespace(synchronize=lambda: waited.append(number))
        return SimpleNamespace(record_event=lambda: event)

    monkeypatch.setattr(torch.cuda, "current_stream", stream)
    late, waited = Late(), []
    assert [late.swap(on_gpu(it)) for it in range(LAG + 2)] == [None] * LAG + [0, 1]
    assert waited == [0, 1]


def test_a_series_comes_back_in_order(device):
    late = Late()
    found = [late.swap(torch.tensor(it, device=device)) for it in range(5)]
    assert found == ([None] * LAG + list(range(5 - LAG)) if device.type == "cuda" else [*range(5)])
