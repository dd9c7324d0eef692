"""What a warm call costs the host, as the emulator counts it. Polling an event is a wait."""

import numpy as np
import pytest

import moempi
from tests.costs import cost_of
from tests.emulator.backend import Emulated
from tests.emulator.runtime import EmulatedRuntime

TOKENS, TOPK, EXPERTS = 1024, 8, 256
IDS = np.random.default_rng(0).random((TOKENS, EXPERTS)).argsort(axis=1)[:, :TOPK].astype("i4")
COUNTS = np.bincount(IDS.ravel(), minlength=EXPERTS)


@pytest.fixture(scope="module")
def gpu():
    return Emulated(private=True)


@pytest.fixture(scope="module")
def given(gpu):
    x, weights = np.ones((TOKENS, 16), "bfloat16"), np.ones(IDS.shape, "f4")
    return gpu.put(x), None, gpu.put(IDS), gpu.put(weights), EXPERTS


@pytest.mark.parametrize(
    ("options", "waits", "last"),
    [
        ({}, 1, "wait"),
        ({"padding_alignment": 4}, 1, "wait"),
        ({"padding_alignment": 128, "return_expert_indices": True}, 1, "launch"),
        ({"tokens_per_expert": COUNTS, "padding_alignment": 128}, 1, "wait"),
        ({"override_buffer_size": 9000}, 1, "wait"),
        ({"tokens_per_expert": COUNTS, "check": False}, 0, "launch"),
        ({"override_buffer_size": 9000, "check": False}, 0, "launch"),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else None,
)
def test_permute(gpu, given, options, waits, last):
    cost = cost_of(gpu.runtime, lambda: moempi.moe_permute(*given, **options))
    sends_counts = "tokens_per_expert" in options and not waits
    assert (cost.queued, cost.waits, cost.steps[-1]) == (4 + sends_counts, waits, last)
    assert cost.steps[:3] == ["launch"] * 3


@pytest.mark.parametrize("check", [True, False])
def test_unpermute(gpu, given, check):
    y, rowmap, probs, _ = moempi.moe_permute(*given)
    arguments = y, rowmap, given[2], probs, TOKENS, EXPERTS, True, True
    cost = cost_of(gpu.runtime, lambda: moempi.moe_unpermute(*arguments, check=check))
    assert cost.steps == ["launch", "launch", "wait"][: 2 + check]


def test_the_gate_and_fp8(gpu, given):
    logits, quantized = gpu.put(np.ones((TOKENS, 32), "f4")), moempi.quantize_fp8(given[0])
    for call in [
        lambda: moempi.topk_gate(logits, TOPK),
        lambda: moempi.quantize_fp8(given[0]),
        lambda: moempi.dequantize_fp8(*quantized, "bfloat16"),
    ]:
        assert cost_of(gpu.runtime, call).steps == ["launch"]


def test_a_check_does_not_wait_for_the_rows(gpu, given):
    """The emulator runs nothing past the point that is waited for."""
    y, rowmap, probs, _ = moempi.moe_permute(*given, COUNTS)
    assert not (gpu.peek(y) == 1).any()
    sums = moempi.moe_unpermute(y, rowmap, given[2], probs, TOKENS, EXPERTS).tokens
    assert (gpu.peek(y) == 1).all()
    assert not (gpu.peek(sums) == TOPK).any()
    assert (gpu.get(sums) == TOPK).all()


def test_pinned_memory_outlives_a_call_that_fails_before_it_waits(gpu, given, monkeypatch):
    def refuse(*arguments):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(EmulatedRuntime, "new_array", refuse)
        for _ in range(3):
            with pytest.raises(MemoryError):
                moempi.moe_permute(*given)
    gpu.runtime.drain()
    assert len(moempi.moe_permute(*given).tokens) == IDS.size
    assert not gpu.device.streams.held


def test_a_cached_check_is_not_fooled_by_an_equal_or_a_changed_argument():
    class Changing:
        value = 1

        def __index__(self):
            return self.value

    logits, k = np.ones((1, 4), "f4"), Changing()
    for k.value in 1, 2:
        assert moempi.topk_gate(logits, k).topk_idx.shape == (1, k.value)
    moempi.topk_gate(logits, 1)
    for wrong in True, 1.0, [1]:
        with pytest.raises(TypeError, match="k is of type"):
            moempi.topk_gate(logits, wrong)
    signs = [np.signbit(moempi.topk_gate(logits, 1, scaling=it)[1]).item() for it in (0.0, -0.0)]
    assert signs == [False, True]
