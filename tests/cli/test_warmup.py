"""The first run on an empty cache, and ``moempi warmup``."""

import json
import re
import sys

import pytest

from tests.backends import missing
from tests.jobs import ROOT, describe, run_job
from tests.launchers import TWO_NODES, is_mpich

pytestmark = pytest.mark.job

MOEMPI = [sys.executable, "-m", "moempi"]
RUN = [*MOEMPI, "run", "--width=64", "--tokens=2048", "--device=cpu"]


def compiled(result):
    """The files that Numba wrote, which it names under ``NUMBA_DEBUG_CACHE``."""
    assert result.returncode == 0, describe(result)
    return re.findall(r"data saved to '(.*?)'", result.stdout)


def test_a_node_compiles_each_kernel_once_and_says_so_in_one_line(tmp_path):
    env = {"NUMBA_CACHE_DIR": tmp_path, "NUMBA_DEBUG_CACHE": 1}
    first, second = (run_job(RUN, 3, env=env, timeout=600) for _ in range(2))
    assert sorted(compiled(first)) == sorted(map(str, tmp_path.rglob("*.nbc"))) != []
    assert compiled(second) == []
    assert (first.notices, first.stderr, second.notices) == (1, "", 0)


@pytest.mark.long
def test_after_warming_up_alone_a_job_compiles_nothing(tmp_path):
    env = {"NUMBA_CACHE_DIR": tmp_path, "NUMBA_DEBUG_CACHE": 1}
    result = run_job([*MOEMPI, "warmup", "--dtype=bfloat16"], None, env=env, timeout=900)
    assert len(compiled(result)) > 20
    assert "the host's kernels for bfloat16" in result.stdout
    nodes = TWO_NODES | {"MPIR_CVAR_NUM_CLIQUES": 2} if is_mpich() else {}
    copies = "--balance", "--spare-slots=1"
    for options, where in [
        ((), {}),
        ((*copies, "--capacity-factor=1", "--drop=weight", "--alignment=8"), nodes),
        ((*copies, "--fixed", "--rank-invariant"), {}),
    ]:
        assert compiled(run_job(RUN, 4, *options, env=env | where)) == []
    bench = [*MOEMPI, "bench", "--tokens=300", "--width=128", "--repeats=1", "--device=cpu"]
    assert (
        compiled(run_job(bench, 2, "--rows=permute,unpermute,dispatch_fp8,backward", env=env)) == []
    )


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("NUMBA_CACHE_DIR", "/dev/null/cache", ["--device=cpu"]),
        ("CUPY_CACHE_DIR", "/dev/null/cache", ["--device=gpu", "--capability=90"]),
        ("CUPY_CACHE_IN_MEMORY", "1", ["--device=gpu", "--capability=90"]),
    ],
)
def test_warming_up_with_no_cache_is_refused(refusal, monkeypatch, variable, value, words):
    monkeypatch.delenv("CUPY_CACHE_IN_MEMORY", raising=False)
    monkeypatch.setenv(variable, value)
    assert variable in refusal("warmup", *words)


def test_a_capability_needs_a_gpu_device(refusal):
    assert "pass it or --capability" in refusal("warmup", "--device=cpu", "--capability=90")


ONE_GOOD_KERNEL = """
import sys
from moempi.cli._main import main
from moempi.devices.cuda import _ahead, _nvrtc
if __name__ == "__main__":
    everything = _ahead.all_variants()
    good = min(everything, key=lambda it: len(_ahead.translation_unit(it.file)))
    print(*{it.file for it in everything})
    for variants in [good._replace(name="absent"), good], [good]:
        _ahead.all_variants = lambda: variants
        print(main(["warmup", "--device=gpu", "--capability=90", "--json"]))
        _nvrtc.compile_kernel = None
        source = _ahead.translation_unit(good.file)
        print(_nvrtc.cached_kernel(source, good.name, "sm_90").image[1:4])
"""


def test_cuda_kernels_fill_the_cache_past_a_bad_one(tmp_path):
    env = {"CUPY_CACHE_DIR": tmp_path, "CUPY_CACHE_IN_MEMORY": None}
    result = run_job(ONE_GOOD_KERNEL, None, env=env)
    if "cannot compile for a GPU" in result.stderr:
        missing("CuPy with NVRTC is not installed")
    assert "NVRTC cannot compile absent for sm_90" in result.stderr, describe(result)
    files, failed, cached, summary, passed, _ = result.stdout.splitlines()
    assert set(files.split()) == {it.name for it in ROOT.glob("moempi/devices/cuda/*.cu")}
    assert (failed, cached, passed) == ("1", "b'ELF'", "0")
    assert json.loads(summary).items() >= {"target": "sm_90", "kernels": 1}.items()
