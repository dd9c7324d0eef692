"""Launches, waits and memory, as the emulator counts them."""

import dataclasses

import numpy as np
import pytest

from moempi.devices._dtypes import BFLOAT16, INT32
from moempi.devices._limits import MAX_ROWS
from moempi.devices.cuda import _arrays, _device, _fp8, _launch, _rows, _sort
from moempi.devices.cuda._streams import MOST_HELD
from tests.devices.rig import assert_same, routing
from tests.emulator.backend import Emulated


@pytest.fixture
def backend():
    emulated = Emulated()
    emulated.runtime.drain()
    return emulated


@pytest.fixture
def cost(backend):
    """``cost(function, *arguments)`` gives the counters for one call."""

    def measure(function, *arguments):
        counters = backend.runtime.counters
        counters.reset()
        before = counters.live_bytes
        function(*arguments)
        spent = dataclasses.replace(counters, peak_bytes=counters.peak_bytes - before)
        backend.runtime.drain()
        return spent

    return measure


@pytest.mark.parametrize(("num_tokens", "launches"), [(0, 1), (1, 1), (128, 1), (4096, 2)])
def test_routing_takes_two_launches_at_most(rig, rng, cost, num_tokens, launches):
    ids, owner = rig.put(routing(rng, num_tokens, 8, 256)), rig.put(np.arange(256) // 32, INT32)
    spent = cost(rig.device.kernels.route, ids, 256, owner, 8)
    assert (spent.launches, spent.waits, spent.copies, spent.fills) == (launches, 0, 0, 0)


@pytest.mark.parametrize("num_keys", [8, 2000, 30_000, 200_000])
def test_sorting_needs_memory_for_slots_plus_keys(rig, rng, cost, num_keys):
    spent = cost(
        rig.device.kernels.rank_slots, rig.put(rng.integers(0, num_keys, 70_000)), num_keys
    )
    assert spent.peak_bytes <= 32 * (70_000 + num_keys)


@pytest.mark.parametrize(("num_rows", "launches"), [(0, 0), (6, 1)])
def test_tokens_scales_and_padding_share_a_launch(rig, cost, num_rows, launches):
    def pair(width, dtype):
        return rig.put(np.ones((2, width), dtype)), rig.device.arrays.empty(
            (num_rows, width), dtype
        )

    maps = rig.put([[0, 1], [2, 3]], INT32), None, rig.put([0, 0, 1, 1, -1, -1][:num_rows], INT32)
    spent = cost(rig.device.kernels.scatter_rows, [pair(256, BFLOAT16), pair(2, INT32)], *maps)
    assert (spent.launches, spent.fills, spent.allocations, spent.waits) == (launches, 0, 0, 0)


def test_taking_a_contiguous_array_costs_nothing(rig, cost):
    array = rig.backend.put(np.ones((4, 6), BFLOAT16)[1:])
    spent = cost(lambda: rig.device.arrays.put_back(rig.device.arrays.take(array), array))
    assert spent.launches == spent.copies == spent.allocations == 0


def test_only_a_download_waits(rig, cost):
    assert cost(rig.device.arrays.upload, np.arange(5)).waits == 0
    assert cost(rig.device.arrays.download, rig.put(np.arange(5))).waits == 1


def test_an_upload_keeps_its_staging_until_the_copy_has_run(rig):
    runtime, values = rig.backend.runtime, [np.full(100, i) for i in range(3)]
    _device.release_memory()
    before = runtime.counters.pinned_bytes
    buffers = [rig.device.arrays.upload(part) for part in values]
    assert runtime.counters.pinned_bytes > before
    for buffer, part in zip(buffers, values, strict=True):
        assert_same(rig.get(buffer), part)
    _device.release_memory()
    assert runtime.counters.pinned_bytes == before


def test_staging_does_not_pile_up(rig):
    for _ in range(50):
        rig.get(rig.device.arrays.upload(np.zeros(1000, np.uint8)))
    held = rig.backend.runtime.counters.pinned_bytes
    _device.release_memory()
    assert 0 < held - rig.backend.runtime.counters.pinned_bytes <= 1000 * MOST_HELD


@pytest.mark.parametrize("num_tokens", [1, 128, 4096, 65_536, MAX_ROWS])
@pytest.mark.parametrize("row_length", [1, 3, 31, 128, 896, 2**32])
def test_teams_fill_the_chip_and_waste_few_threads(num_tokens, row_length):
    teams = _rows.form_teams(num_tokens, row_length, False)
    lanes, pieces = teams.block[0], num_tokens * -(-row_length // teams.span)
    assert lanes * teams.block[1] == _rows.ROW_THREADS
    assert lanes < 2 * row_length
    assert pieces >= _launch.Tuning().busy_teams or teams.span == lanes
    assert 1 <= _launch.blocks_for(pieces, teams.block[1]) < 2**31


@pytest.mark.parametrize(
    ("module", "file", "names"),
    [
        (_sort, "route.cu", ["SORT_THREADS", "SHARED_KEYS", "SORT_FAULTS"]),
        (_rows, "move_rows.cu", ["ROW_THREADS", "MOVE_DEPTH", "PADDING_ROWS"]),
        (_rows, "reduce_rows.cu", ["REDUCE_DEPTH"]),
        (_rows, "scatter_gradient.cu", ["GRADIENT_SLOTS"]),
        (_fp8, "fp8.cu", ["FP8_THREADS", "STRETCH"]),
        (_arrays, "arrays.cu", ["MAX_AXES", "INLINE_WORDS"]),
    ],
)
def test_launch_code_and_kernels_agree_on_their_constants(module, file, names):
    for name in names:
        assert f"constexpr int {name} = {getattr(module, name)};" in _launch.translation_unit(file)
