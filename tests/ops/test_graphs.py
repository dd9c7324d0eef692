"""Each operator that does not wait for the GPU is captured, and replays on new inputs.

The emulator refuses pinned memory in a capture, as CUDA does in the global mode that torch uses.
"""

import gc

import numpy as np
import pytest

import moempi
from moempi.devices.cuda._arrays import INLINE_WORDS
from tests import reference, samples
from tests.parallel.test_graphs import Stream
from tests.reference import assert_same

pytestmark = pytest.mark.parametrize(
    "backend", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
TOKENS, WIDTH, EXPERTS = 9, 136, 5


def inputs(seed, experts=EXPERTS):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((TOKENS, WIDTH), "f4"), *samples.routing(rng, TOKENS, 2, experts)


def replayed(backend, call, captured_on, replayed_on, between=gc.collect):
    """The results of a call that is captured on some arrays, which are then refilled."""
    with Stream(backend) as stream:
        given = [backend.put(array) for array in captured_on]
        call(*given)
        results, replay = stream.capture(lambda: call(*given))
        between()
        for array, values in zip(given, replayed_on, strict=True):
            stream.fill(array, values)
        replay()
        return [backend.get(result) for result in results]


def there_and_back(x, ids, weights):
    options = {"override_buffer_size": 24, "check": False}
    y, rowmap, probs, _ = moempi.moe_permute(x, None, ids, weights, EXPERTS, **options)
    return y, *moempi.moe_unpermute(y, rowmap, ids, probs, TOKENS, EXPERTS, True, True, check=False)


CALLS = {
    "permute_and_unpermute": there_and_back,
    "gate": lambda x, ids, weights: moempi.topk_gate(x[:, 1:], 3)[:2],
    "fp8": lambda x, ids, weights: [moempi.dequantize_fp8(*moempi.quantize_fp8(x), "float32")],
    "number_count": lambda x, ids, weights: [moempi.number_count(ids, EXPERTS)],
}


@pytest.mark.parametrize("name", CALLS)
def test_a_replay_gives_the_hosts_bits(backend, name):
    got = replayed(backend, CALLS[name], inputs(0), inputs(1))
    for result, wanted in zip(got, CALLS[name](*inputs(1)), strict=True):
        assert_same(result, wanted)


def test_random_routing_replays(backend):
    def call(*arrays):
        return [moempi.random_routing(*arrays)]

    first, second = ((ids, weights, x[:, 0].copy()) for x, ids, weights in map(inputs, (0, 1)))
    assert_same(*replayed(backend, call, first, second), *call(*second))


@pytest.mark.parametrize("experts", [EXPERTS, 2 * INLINE_WORDS + 300])
def test_a_graph_keeps_the_counts_that_it_was_captured_with(backend, experts):
    x, ids, weights = first = inputs(0, experts)
    counts = np.bincount(ids[ids >= 0], minlength=experts)

    def permute(x, ids, weights):
        return moempi.moe_permute(x, None, ids, weights, experts, counts, 2, check=False)[:3]

    second = x + 1, ids[::-1].copy(), weights
    got = replayed(backend, permute, first, second, between=lambda: counts.fill(0))
    wanted = reference.permute(*second, experts, 2)
    for result, field in zip(got, ("tokens", "rowmap", "probs"), strict=True):
        assert_same(result, getattr(wanted, field))
