"""Ranks that take different numbers of steps."""

import numpy as np
import pytest

import moempi
from tests.ranks import RANK, SIZE, on

pytestmark = [pytest.mark.mpi, on("cpu/shm", "cpu/mpi")]


def test_ranks_that_have_finished_keep_serving(backend, group):
    ep, sizes = moempi.ExpertParallel(SIZE, group), []
    fixed = ep.fixed(np.ones(4), SIZE, 1)

    def layer(tokens):
        ids = np.tile(np.arange(SIZE), (tokens, 1))
        batch = fixed.dispatch(np.ones((tokens, 4)), ids, np.ones(ids.shape))
        rows = batch.offsets[-1]
        batch.x[:rows] *= RANK + 1
        return fixed.combine(batch.x, batch.handle)

    def idle(size):
        sizes.append(size)
        layer(0)

    with moempi.join(idle, group) as step:
        for _ in range(2 * RANK):
            sizes.append(step(RANK))
            assert (layer(1) == SIZE * (SIZE + 1) / 2).all()
    assert sizes == [SIZE - 1] * 2 * (SIZE - 1)


def test_bad_arguments_raise_on_all_ranks(backend, group):
    with pytest.raises(ValueError, match="rank 0: size is -1"), moempi.join(print, group) as step:
        step(RANK - 1)
    with (
        pytest.raises(TypeError, match="rank 0: idle is of type NoneType"),
        moempi.join(print if RANK else None, group),
    ):
        pass
