"""The steps, most valuable first."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpu import verdicts
from gpu.machine import Machine, lacks
from gpu.processes import Ended

# Tests are named by file and run side by side: collecting them all imports PyTorch, and most of a
# test's time goes to the host's reference and to Numba.
SMALL_TESTS = (
    "tests/test_same_bits.py",
    "tests/parallel/test_layer.py",
    "tests/ops/test_permute.py",
    "tests/ops/test_unpermute.py",
    "tests/devices/test_cuda_cupy.py",
)
LARGE_TESTS = (
    "tests/ops/test_fp8.py",
    "tests/ops/test_gate.py",
    "tests/devices/test_rows.py",
    "tests/devices/test_maps.py",
    "tests/devices/test_arrays.py",
    "tests/devices/test_slots.py",
    "tests/devices/test_sort.py",
)
TORCH_TESTS = ("tests/torch", "tests/ops/test_gate_models.py")
GRAPH_TESTS = ("tests/parallel/test_graphs.py", "tests/parallel/test_fixed.py")
RANK_TESTS = ("tests/comm", "tests/parallel")

_PYTEST = ["-m", "pytest", "-m", "gpu", "--verbose", "--tb=short", "--color=no", "--maxfail=10"]
_PYTEST += ["--continue-on-collection-errors", "-p", "no:cacheprovider"]
_RUN = ["-m", "moempi", "run", "--json", "--device"]
_DEEPSEEK = ["--device", "gpu", "--preset", "deepseek"]


class Step(NamedTuple):
    name: str
    about: str
    commands: list[list[str]]
    judge: Callable[[Sequence[Ended]], verdicts.Finding]
    obstacle: str = ""
    """Why this machine cannot run it."""
    side_by_side: bool = False
    """Whether its commands may run at once. Those that time anything may not."""


def all_steps(machine: Machine) -> list[Step]:
    python, four, pair = machine.python, machine.ranks(4), machine.nccl_pair()
    no_launcher = "" if machine.mpiexec else "needs mpiexec"
    no_pytest = lacks("pytest", "pytest_mpi", "hypothesis", "psutil")
    no_nccl = "" if machine.nccl else "CuPy cannot load NCCL"
    no_cuda_mpi = "" if machine.cuda_aware else "this MPI is not CUDA-aware"
    no_sanitizer = "" if machine.sanitizer else "needs compute-sanitizer"
    first_card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]

    def tests(name: str, about: str, parts: Sequence[Sequence[str]], obstacle: str = "") -> Step:
        commands = [[python, *_PYTEST, *part] for part in parts]
        return Step(name, about, commands, verdicts.tests, no_pytest or obstacle, True)

    def rank_tests(name: str, about: str, start: list[str], obstacle: str = "") -> Step:
        commands = [["env", *start, *_PYTEST, *RANK_TESTS]]
        return Step(name, about, commands, verdicts.tests, no_launcher or no_pytest or obstacle)

    def over(transport: str, start: list[str], obstacle: str = "") -> Step:
        about = f"the collectives' and the layer's tests over {transport}, on 2 ranks"
        start = [f"MOEMPI_TRANSPORT={transport}", *start]
        return rank_tests(f"over-{transport}", about, start, obstacle)

    nvrtc = [python, "-m", "moempi", "warmup", "--json", "--device", "gpu"]
    nvrtc += ["--capability", str(machine.capability)]
    numba = [[*four, *_RUN, "cpu", "--steps", "1"]] if machine.mpiexec else []
    bench = [
        python,
        "-m",
        "moempi",
        "bench",
        *_DEEPSEEK,
        "--rows",
        "local,round_trip,overhead_fixed,host",
    ]
    sweep = [python, "scripts/sweep_launch.py", "--repeats", "5", "--json", "--preset"]
    sanitize = [machine.sanitizer, "--error-exitcode=1"]
    small_cases = [python, *_PYTEST, "--no-gpu-pool", "tests/test_same_bits.py"]
    others = ["tests", *(f"--ignore={it}" for it in (*SMALL_TESTS, *LARGE_TESTS, *TORCH_TESTS))]
    return [
        Step(
            "compile",
            "every CUDA kernel on all cores, beside the main job's host kernels",
            [nvrtc, *numba],
            verdicts.compilation,
            side_by_side=True,
        ),
        Step(
            "main",
            "moempi run on 4 ranks, with the same checksum as on the CPU",
            [[*four, *_RUN, "gpu"], [*four, *_RUN, "cpu"]],
            verdicts.main_job,
            no_launcher,
        ),
        Step("bench", "moempi bench on deepseek", [[*bench, "--json"]], verdicts.benchmark),
        tests("tests", "a small set of the gpu tests", [[it] for it in SMALL_TESTS]),
        Step(
            "nccl",
            "moempi run over real NCCL on 2 ranks, on one card if need be",
            [[*pair, *_RUN, "gpu", "--transport", "nccl"]],
            verdicts.nccl_job,
            no_launcher or no_nccl,
        ),
        Step(
            "graphs",
            "fixed shapes in CUDA graphs, alone and over real NCCL on 2 ranks",
            [
                [python, *_PYTEST, *GRAPH_TESTS],
                ["env", "MOEMPI_TRANSPORT=nccl", *pair, *_PYTEST, *GRAPH_TESTS],
            ],
            verdicts.tests,
            no_launcher or no_pytest or no_nccl,
        ),
        over("nccl", pair, no_nccl),
        over("mpi", machine.ranks(2)),
        over("cuda-mpi", machine.ranks(2), no_cuda_mpi),
        Step(
            "sweep",
            "the launch parameters, one at a time",
            # A command for each, so that running out of time loses only the last.
            [[*sweep, preset] for preset in ("deepseek", "granite", "decode")],
            verdicts.reports,
        ),
        Step(
            "sanitizer",
            "small cases under compute-sanitizer's memcheck, racecheck and synccheck",
            [[*sanitize, python, "-c", "import cupy; cupy.zeros(1).get()"]]
            + [
                [*sanitize, "--tool", tool, *small_cases]
                for tool in ("memcheck", "racecheck", "synccheck")
            ],
            verdicts.sanitized_tests,
            no_sanitizer or no_pytest,
            side_by_side=True,
        ),
        tests("more-tests", "the other gpu tests", [others, *([it] for it in LARGE_TESTS)]),
        tests("torch", "the gpu tests with PyTorch", [[it] for it in TORCH_TESTS], lacks("torch")),
        rank_tests(
            "four-ranks",
            "the collectives' and the layer's tests on 4 ranks on one card",
            [f"CUDA_VISIBLE_DEVICES={first_card}", *four],
        ),
        Step(
            "doctor",
            "moempi doctor on 2 ranks",
            [[*pair, "-m", "moempi", "doctor", "--device", "gpu", "--json"]],
            verdicts.reports,
            no_launcher,
        ),
        Step(
            "peers",
            "moempi against the usual ways to do the same work",
            [[python, "scripts/compare_peers.py", *_DEEPSEEK, "--repeats", "5", "--json"]],
            verdicts.reports,
        ),
    ]
