"""``moempi bench`` as a user runs it, at tiny sizes."""

import json
import sys

import pytest

from moempi.cli.bench._command import ROWS
from tests.jobs import describe, run_job

pytestmark = pytest.mark.job

TINY = ("--device", "cpu", "--tokens", 24, "--width", 130, "--repeats", 2)
QUICK = """
import sys
import moempi
from moempi.cli._main import main
from moempi.cli.bench import _rig
_rig.SAMPLE_SECONDS = 0.001
{}
sys.exit(main(["bench", *sys.argv[1:]]))
"""


def bench(ranks, *args, before=""):
    return run_job(QUICK.format(before), ranks, *TINY, *args, timeout=240)


def rows_of(result):
    assert result.returncode == 0, describe(result)
    return json.loads(result.stdout)["rows"]


@pytest.fixture(scope="module", params=[1, 2])
def run(request):
    result = bench(request.param, "--json")
    rows = {row["name"]: row for row in rows_of(result)}
    assert json.loads(result.stdout)["ranks"] == request.param
    assert result.stderr == ""
    return request.param, rows


def test_every_row_has_a_time_a_bandwidth_and_a_copy(run):
    _, rows = run
    assert list(rows) == list(ROWS)
    for row in rows.values():
        assert 0 < row["fastest"] <= row["seconds"] <= row["slowest"]
        assert row["gb_per_s"] == pytest.approx(row["bytes"] / row["seconds"] / 1e9)
        assert row["over_copy"] == pytest.approx(row["seconds"] / row["copy_seconds"])


def test_bytes_are_those_read_once_and_written(run):
    ranks, rows = run
    tokens = 24 * 130 * 2
    assert rows["permute"]["bytes"] == rows["unpermute"]["bytes"] == tokens + 8 * tokens
    assert rows["dispatch_backward"]["bytes"] == tokens + 8 * tokens
    assert rows["combine_backward"]["bytes"] == tokens + 2 * 8 * tokens
    assert rows["round_trip"]["bytes"] == 2 * rows["dispatch"]["bytes"]
    if ranks == 1:
        assert rows["dispatch"]["bytes"] == tokens + 8 * tokens
        assert rows["backward"]["bytes"] == 2 * tokens + 3 * 8 * tokens


def test_bandwidths_are_those_of_nccl_tests(run):
    ranks, rows = run
    tokens, leaving = 24 * 130 * 2, (ranks - 1) / ranks
    expected = {
        "global_scatter": (8 * tokens, leaving),
        "global_gather": (8 * tokens, leaving),
        "all_gather": (tokens, leaving),
        "partial_allgather": (tokens, leaving),
        "partial_sendrecv": (tokens, 1),
        "exchange_counts": (32 * 8, leaving),
    }
    for name, (size, factor) in expected.items():
        row = rows[name]
        assert row["message_bytes"] == size
        assert row["algbw"] == pytest.approx(size / row["seconds"] / 1e9)
        assert row["busbw"] == pytest.approx(row["algbw"] * factor)
    assert tokens <= rows["dispatch"]["message_bytes"] <= ranks * tokens
    assert "algbw" not in rows["permute"]


def test_some_rows_have_a_yardstick_of_their_own(run):
    _, rows = run
    assert rows["dispatch_fp8"]["bytes_of_bfloat16"] == pytest.approx((130 + 8 + 104) / (260 + 104))
    for name, rival in (
        ("backward", "forward"),
        ("overhead", "alltoall"),
        ("overhead_fixed", "alltoall"),
    ):
        row = rows[name]
        assert row[f"over_{rival}"] == pytest.approx(row["seconds"] / row[f"{rival}_seconds"])
    shape = [rows["overhead"][name] for name in ("tokens", "width", "topk", "experts")]
    assert shape == [1, 7168, 8, 256]


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_uneven_ranks_and_other_dtypes(dtype):
    flags = ("--experts", 4, "--topk", 2, "--skew", 9, "--transport", "mpi", "--dtype", dtype)
    assert len(rows_of(bench(3, *flags, "--json"))) == len(ROWS)


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
def test_a_sweep_gives_growth_and_peaks_that_recycling_does_not_hide(tmp_path):
    picture = tmp_path / "sweep.png"
    flags = ("--tokens", "512,256", "--width", 2048, "--rows", "round_trip", "--plot", picture)
    large, small = rows_of(bench(2, *flags, "--json"))
    for row in (large, small):
        # The rows, the sums, and a window that holds a partial sum from each of the two ranks.
        assert row["peak_bytes"] >= row["bytes"] / 2 + 2 * row["tokens"] * 2048 * 2
    assert small["time_growth"] == pytest.approx(small["seconds"] / large["seconds"])
    assert small["peak_growth"] == pytest.approx(small["peak_bytes"] / large["peak_bytes"])
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_the_table_and_its_picture(tmp_path):
    result = bench(None, "--rows", "permute,collectives", "--plot", tmp_path / "bars.svg")
    assert result.returncode == 0, describe(result)
    _, _, workload, titles, *lines = result.stdout.splitlines()
    assert workload == "24 x 130 bfloat16 a rank, top-8 of 32, the shipped routing"
    assert titles.split()[:8] == ["row", "time", "spread", "GB/s", "x", "copy", "algbw", "busbw"]
    assert [line.split()[0] for line in lines[:2]] == ["permute", "exchange_counts"]
    assert "global_scatter" in (tmp_path / "bars.svg").read_text()


def test_one_wrong_bit_on_one_rank_stops_the_benchmark():
    damage = """
right = moempi.ExpertParallel.combine
def combine(self, *args):
    out = right(self, *args)
    out.view("uint16")[-1, -1] ^= self.local_experts[0] > 0
    return out
moempi.ExpertParallel.combine = combine
"""
    result = bench(2, "--rows", "round_trip", before=damage)
    assert (result.returncode, result.stdout) == (1, ""), describe(result)
    assert result.stderr.count("moempi:") == 1  # Open MPI adds lines of its own.
    assert result.stderr.startswith(
        "moempi: error: rank 1: round_trip gave a wrong result: "
        "the sums differ from the reference in row 23\n"
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--tokens", "4,0"), "--tokens: got '0'; pass a whole number from 1 up"),
        (("--rows", "permit"), "--rows: got 'permit'; pass any of local, "),
        (("--rows", "graph"), "the graph rows replay CUDA graphs; pass --device gpu"),
        (("--skew", "nan"), "--skew: got 'nan'"),
        (("--experts", "4"), "--topk is 8, but --experts is 4"),
        (("--plot", "no/such/folder.png"), "there is no folder no/such"),
        (("--plot", "speed.txt"), "pass a name that ends in .png"),
        (("--tokens", 10**12), "lower --tokens or --width"),
    ],
)
def test_bad_flags_are_refused_before_any_work(flags, message):
    result = bench(None, *flags)
    assert result.returncode in (1, 2), describe(result)
    assert message in result.stderr
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)


def test_the_hosts_rows_say_that_they_are_no_gpu_figures():
    result = bench(1, "--rows", "host")
    lines = [line for line in result.stdout.splitlines() if line.startswith("host_")]
    assert len(lines) == 5, describe(result)
    assert all(line.endswith("host side only, no GPU figure") for line in lines)
