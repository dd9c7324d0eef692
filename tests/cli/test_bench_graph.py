"""The benchmark's rows for a GPU's kernels, on the emulator. Its times mean nothing."""

import pytest

from moempi.cli import _arrays
from moempi.cli.bench import _graph, _rig

TINY = ("bench", "--device", "gpu", "--tokens", 5, "--width", 136, "--repeats", 1, "--json")


@pytest.fixture
def replays(emulated_gpus, monkeypatch):
    """For each graph that is captured, its nodes and how often it has been replayed."""
    runtime, counts = emulated_gpus.runtime, []

    def capture(arrays, step):
        with runtime.use_stream(runtime.new_stream()), runtime.capture() as graph:
            result = step()
        counts.append(count := {"nodes": graph.nodes, "replays": 0})

        def replay():
            count["replays"] += 1
            graph.replay()

        return result, replay

    monkeypatch.setattr(_arrays.Arrays, "capture", capture)
    monkeypatch.setattr(_rig, "SAMPLE_SECONDS", 0)
    return counts


def test_each_graph_row_checks_and_times_a_replay_against_a_replayed_copy(command, replays):
    result = command(*TINY, "--rows", "graph")
    assert result.status == 0, result
    rows = result.data["rows"]
    assert [row["name"] for row in rows] == list(_graph.ROWS)
    for row in rows:
        assert row["over_copy"] == pytest.approx(row["seconds"] / row["copy_seconds"])
    assert [graph["nodes"] for graph in replays[::2]] == [4, 2, 1, 1, 1]
    assert len(replays) == 2 * len(rows)
    assert all(graph["replays"] > 1 for graph in replays)


@pytest.mark.usefixtures("replays")
def test_the_backward_rows_pass_their_checks_on_the_cuda_path(command):
    result = command(*TINY, "--rows", "combine_backward,dispatch_backward")
    assert result.status == 0, result
    assert [row["bytes"] // (5 * 136 * 2) for row in result.data["rows"]] == [17, 9]
