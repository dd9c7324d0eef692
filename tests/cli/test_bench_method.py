"""The benchmark's statistics, inputs, checks and clocks."""

import argparse
import contextlib
import inspect
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import moempi
from moempi.cli._routing import load_routing
from moempi.cli.bench._clock import GpuClock
from moempi.cli.bench._command import ROWS
from moempi.cli.bench._inputs import Inputs, make_routing
from moempi.cli.bench._rig import Rig, WrongResultError, summarise
from moempi.cli.bench._workload import PRESETS, Workload, add_common_arguments, workloads
from moempi.comm._library import load_mpi
from moempi.parallel._batch import Batch
from tests.backends import missing


@pytest.fixture(scope="module")
def rig():
    with moempi.Group(load_mpi().COMM_SELF) as group:
        yield Rig(group, "cpu")


def test_the_time_is_the_median_of_each_sample_s_slowest_rank():
    timing = summarise(np.array([[1, 9, 1, 4, 1], [2, 1, 3, 1, 50]]), calls=7)
    assert timing == (4, 2, 50, (9 - 3) / 4, 7)


def test_a_copy_reads_and_writes_the_row_s_bytes_between_two_buffers(rig):
    with mock.patch.object(np, "copyto") as copyto:
        rig.copy_of(1000)()
    out, source = copyto.call_args.args
    assert (out.nbytes, source.nbytes, np.shares_memory(out, source)) == (500, 500, False)


def test_tasks_are_warmed_up_and_then_take_turns(rig, monkeypatch):
    order = []
    monkeypatch.setattr(rig.clock, "seconds", lambda task, calls: task() or 1.0)
    rig.race({name: lambda name=name: order.append(name) for name in "abc"}, repeats=5)
    untimed, timed = order[::2], order[1::2]
    assert untimed == timed
    turns = ["".join(timed[start : start + 3]) for start in range(0, len(timed), 3)]
    assert [sorted(turn) for turn in turns] == [list("abc")] * (1 + 5)
    assert len(set(turns)) > 1


def test_lists_sweep_and_other_experts_replace_the_shipped_routing():
    parser = argparse.ArgumentParser()
    add_common_arguments(parser)
    assert workloads(parser.parse_args([])) == [PRESETS["granite"]]
    sweep = workloads(parser.parse_args(["--tokens", "1,2", "--experts", "32,1024"]))
    assert sweep == [Workload(t, 1024, e, 8, "bfloat16", 0) for t in (1, 2) for e in (32, 1024)]


def test_ranks_take_the_shipped_routing_in_turn():
    shipped = load_routing(None)
    assert (shipped.num_experts, shipped.topk_idx.shape[1]) == PRESETS["granite"][2:4]
    for rank, part in enumerate([*np.split(shipped.topk_idx, 2), shipped.topk_idx[:4096]]):
        assert np.array_equal(make_routing(PRESETS["granite"], rank)[0], part)


@pytest.mark.parametrize("skew", [0, 1])
def test_skew_sets_the_experts_popularity(skew):
    ids, _ = make_routing(Workload(20000, 1, 8, 1, skew=skew), 0)
    popularity = 1 / np.arange(1, 9) ** skew
    shares = np.sort(np.bincount(ids.ravel()))[::-1] / len(ids)
    assert shares == pytest.approx(popularity / popularity.sum(), abs=0.01)


def arrays_in(result):
    if isinstance(result, Batch):
        return [result.x]
    if isinstance(result, tuple):
        return [array for part in result for array in arrays_in(part)]
    return [result] if result.size else []


@pytest.mark.parametrize("name", ROWS)
def test_each_row_s_check_sees_a_change_in_any_result(rig, name):
    case = ROWS[name](Inputs(rig, Workload(9, 130, 6, 2)), rig.group)
    case.check(case.run())
    for index in range(len(arrays_in(case.run()))):
        result = case.run()
        last = arrays_in(result)[index].reshape(-1)[-1:]
        if last.dtype.kind == "i":
            last += 1
        else:
            last.view(np.uint8)[-1] ^= 0x80  # the sign
        with pytest.raises(WrongResultError, match="differ from the reference"):
            case.check(result)


def test_the_gpu_clock_flushes_l2_and_times_between_events():
    gpu = mock.MagicMock()
    gpu.cuda.Device.return_value.attributes = {"L2CacheSize": 10}
    gpu.cuda.Event.side_effect = [gpu.start, gpu.stop]
    gpu.cuda.get_elapsed_time.return_value = 6.0
    clock = GpuClock(gpu)
    gpu.empty.assert_called_once_with(40, "uint8")
    gpu.reset_mock()
    clock.prepare()
    assert clock.seconds(gpu.task, 2) == pytest.approx(0.003)
    steps = ["empty().fill", "cuda.get_current_stream().synchronize", "start.record"]
    steps += ["task", "task", "stop.record", "stop.synchronize"]
    assert [name for name, _, _ in gpu.mock_calls if name in steps] == steps
    gpu.cuda.get_elapsed_time.assert_called_once_with(gpu.start, gpu.stop)


def test_the_gpu_clock_uses_only_what_cupy_has():
    try:
        import cupy
    except ImportError:
        missing("CuPy is not installed")

    def like(kind, **results):
        return mock.Mock(spec=kind, **{f"{name}.return_value": it for name, it in results.items()})

    cuda = like(cupy.cuda, get_elapsed_time=1.0, using_allocator=contextlib.nullcontext())
    cuda.Device.return_value = like(cupy.cuda.Device)
    cuda.Device.return_value.attributes = {"L2CacheSize": 1}
    cuda.Event.return_value = like(cupy.cuda.Event)
    cuda.get_current_stream.return_value = like(cupy.cuda.Stream)
    cuda.MemoryPool.return_value = pool = like(cupy.cuda.MemoryPool, total_bytes=512)
    gpu = SimpleNamespace(cuda=cuda, empty=np.empty, get_default_memory_pool=lambda: pool)
    assert all(hasattr(cupy, name) for name in vars(gpu))
    clock = GpuClock(gpu)
    clock.prepare()
    assert (clock.seconds(list, 1), clock.peak_bytes(list, 0), clock.held_bytes()) == (
        1e-3,
        512,
        508,
    )
    assert "get_elapsed_time(start_event, end_event)" in cupy.cuda.get_elapsed_time.__doc__
    assert "kind" in inspect.signature(cupy.argsort).parameters
