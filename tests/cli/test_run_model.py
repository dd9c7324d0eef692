"""The experts of ``moempi run`` are SwiGLU, and exact; its reference drops as the layer should."""

import numpy as np
import pytest

from moempi.cli._reference import kept_routes
from moempi.cli._routing import Routing
from moempi.cli.run import _model
from moempi.cli.run._model import STEPS, Model

MODEL = Model(seed=3, width=256, hidden=64, dtype=np.dtype(np.float32))


def test_an_expert_is_swiglu_to_within_its_fixed_point():
    x, weights = MODEL.tokens(range(64)), MODEL.weights(5)
    gate, up = np.split(x.astype(float) @ weights.gate_and_up / 32, 2, axis=1)
    expected = (gate / (1 + np.exp(-gate)) * up) @ weights.down / 16
    assert 0.3 < expected.std() < 3
    assert (MODEL.apply(np, weights, x) - expected).std() < 0.1 * expected.std()


def test_an_experts_bits_depend_on_neither_the_batch_nor_the_order_of_its_sums():
    x, (first, second) = MODEL.tokens(range(300)), MODEL.weights(0)
    whole = MODEL.apply(np, MODEL.weights(0), x)
    alone = [MODEL.apply(np, MODEL.weights(0), row[None])[0] for row in x]
    backwards = MODEL.apply(np, _model.Weights(first[::-1].copy(), second), x[:, ::-1].copy())
    wide = MODEL.apply(np, _model.Weights(first.astype(float), second.astype(float)), x)
    for other in (alone, backwards, wide):
        np.testing.assert_array_equal(other, whole)
    assert _model.MAX_WIDTH * _model.MAX_VALUE * _model.MAX_WEIGHT < 2**24


def test_no_activation_is_near_a_tie():
    steps = np.arange(-40 * STEPS, 40 * STEPS)
    exact = steps / (1 + np.exp(-steps / STEPS))
    # Well above what a tanh that is wrong by a few float32 ulps would add.
    assert (np.abs(exact % 1 - 0.5) > 1e-6 * np.abs(steps)).all()
    got = _model.silu_steps(np, (steps / STEPS).astype(np.float32))
    np.testing.assert_array_equal(got, np.rint(exact))


def test_tokens_do_not_depend_on_how_they_are_shared():
    parts = [MODEL.tokens(range(*ends)) for ends in [(0, 3), (3, 3), (3, 300), (300, 700)]]
    np.testing.assert_array_equal(np.concatenate(parts), MODEL.tokens(range(700)))
    assert len(np.unique(np.concatenate(parts), axis=0)) == 700


@pytest.mark.parametrize(
    ("drop", "kept"),
    [
        ("position", [[0, -1], [1, 0], [-1, 1], [-1, -1]]),
        ("weight", [[-1, -1], [1, 0], [0, 1], [-1, -1]]),
    ],
)
def test_the_references_drops(drop, kept):
    ids = np.array([[0, -1], [1, 0], [0, 1], [1, 0]])
    weights = np.array([[1, 0], [5, 2], [3, 5], [5, 2]], np.float32)
    assert kept_routes(Routing(ids, weights, 2, ""), 2, drop).tolist() == kept
