"""``scripts/gpu_check.sh``, with stand-ins for the commands that need a GPU."""

import json
import os
import signal
import subprocess
import sys
import time
import types
import zipfile

import psutil
import pytest

from tests.jobs import ROOT, environment, mpiexec, run_command

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT / "scripts")
    import gpu_steps
    from gpu import processes, schedule, steps, verdicts
    from gpu.machine import Machine

pytestmark = pytest.mark.job

SCRIPT = ROOT / "scripts/gpu_check.sh"
MPIEXEC = 'export RANKS=$2; shift 2; exec "$@"'
SANITIZER = 'while [ "${1#/}" = "$1" ]; do shift; done; exec "$@"'
# Acts as the test says, and otherwise as if all were well.
PYTHON = r"""
job() {
    printf '{"passed": %s, "checksum": "%s", "device": "%s", "transport": "%s", "ranks": %s}\n' \
        "$@" $RANKS
}
case "$*" in
CASES
*"moempi warmup"*) echo '{"kernels": 40, "target": "sm_90"}' ;;
*"--transport nccl"*) echo NCCL version 2; job true 2a gpu nccl ;;
*"run --json --device gpu"*) job true 4a gpu mpi ;;
*"run --json --device cpu"*) job true 4a cpu shm ;;
*"moempi bench"*) echo '{"rows": [
    {"name": "permute", "over_copy": 1.25}, {"name": "quantize", "over_copy": 2}, {"name": "host"}
]}' ;;
*pytest*) echo 'tests/a.py::test_a[gpu] PASSED    [100%]' ;;
*) echo '{}' ;;
esac
"""


def command(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def alive(pid):
    """Whether a process goes on, once a signal has had ample time to arrive."""
    for _ in range(3000):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return False
        except psutil.NoSuchProcess:
            return False
        time.sleep(0.01)
    return True


@pytest.fixture
def machine(tmp_path):
    tools = command(tmp_path / "mpiexec", MPIEXEC), command(tmp_path / "sanitizer", SANITIZER)
    return Machine("H100", 1, 90, "MPICH", False, 23007, 4, str(tmp_path / "python"), *tools)


@pytest.fixture
def hang(tmp_path, monkeypatch):
    """Shell code that hangs. The clock then jumps 200 s, so that no test depends on real time."""
    mark = tmp_path / "hung"
    clock = types.SimpleNamespace(
        monotonic=lambda: time.monotonic() + 200 * mark.exists(), sleep=time.sleep
    )
    for module in (processes, schedule):
        monkeypatch.setattr(module, "time", clock)
    return f"touch {mark}; exec sleep 600"


@pytest.fixture
def check(machine, tmp_path, monkeypatch):
    """Runs the steps, and gives the exit status and each step's JSON."""

    def run(*args, cases=(), **facts):
        command(tmp_path / "python", PYTHON.replace("CASES", "\n".join(cases)))
        monkeypatch.setattr(gpu_steps, "look_around", lambda _: machine._replace(**facts))
        status = gpu_steps.main([*args, "--out", str(tmp_path / "out")])
        records = json.loads((tmp_path / "out/summary.json").read_text())["steps"]
        for record in records:
            assert json.loads((tmp_path / f"out/{record['step']}.json").read_text()) == record
        return status, {record["step"]: record for record in records}

    monkeypatch.setattr(steps, "lacks", lambda *_: "")
    monkeypatch.setattr(steps, "ROOT", tmp_path)  # With no git history.
    return run


def test_runs_every_step_in_order_of_value(check, tmp_path):
    status, records = check()
    assert status == 0
    assert list(records)[:6] == ["compile", "main", "bench", "tests", "nccl", "graphs"]
    others = {
        k: (v["verdict"], v["reason"]) for k, v in records.items() if v["verdict"] != "passed"
    }
    assert others == {
        "over-cuda-mpi": ("not run", "this MPI is not CUDA-aware"),
    }
    assert records["main"]["card"] == "H100"
    assert records["main"]["output"]["gpu"]["checksum"] == "4a"
    assert records["bench"]["reason"] == "permute 80%, quantize 50% of copy bandwidth (target 90%)"
    log = (tmp_path / "out/nccl.log").read_text()
    assert log.startswith(f"$ {records['nccl']['commands'][0]}\nNCCL version 2\n")


def test_the_named_tests_exist():
    named = [*steps.SMALL_TESTS, *steps.LARGE_TESTS, *steps.TORCH_TESTS, *steps.RANK_TESTS]
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_a_result_is_saved_before_the_next_step_starts(check, tmp_path):
    cases = [f"*doctor*) cat {tmp_path}/out/peers.json ;;"]
    _, records = check("--steps", "peers,doctor", cases=cases)
    assert list(records) == ["peers", "doctor"]
    assert records["doctor"]["output"] == records["peers"]


@pytest.mark.parametrize(
    ("step", "case", "reason"),
    [
        ("main", "*cpu) job true 4b cpu shm", "checksum 4a, but 4b on the CPU"),
        ("main", "*gpu) job false 4a gpu mpi", "on the GPU: passed is False, not True"),
        ("main", "*gpu) job true 4a cpu shm", "on the GPU: device is 'cpu', not 'gpu'"),
        ("main", "*gpu) RANKS=1; job true 4a gpu mpi", "on the GPU: ranks is 1, not 4"),
        ("main", "*gpu) echo oops >&2; exit 124", "on the GPU: exit status 124: oops"),
        ("nccl", "*nccl) job true 2a gpu mpi", "transport is 'mpi', not 'nccl'"),
        ("nccl", "*nccl) echo '{}'", "passed is None, not True"),
        ("bench", "*bench*) echo '{'", "printed no JSON"),
        ("bench", "*bench*) echo '{}'", "its JSON is not as expected: KeyError('rows')"),
        ("over-mpi", "*pytest*) echo 'a::b SKIPPED (no GPU) [100%]'", "no test ran: 1 skipped"),
        ("sanitizer", "*pytest*) echo '========= Invalid read'; exit 1", "Invalid read"),
    ],
)
def test_a_wrong_answer_fails_its_step_alone(check, step, case, reason):
    status, records = check("--steps", f"{step},peers", cases=[f"{case} ;;"])
    assert (status, records[step]["verdict"], records[step]["reason"]) == (1, "failed", reason)
    assert records["peers"]["verdict"] == "passed"


@pytest.mark.parametrize(("doctor", "expected"), [("echo '{}'", 3), ("exit 1", 1)])
def test_a_hang_is_out_of_time_and_later_steps_run(check, hang, doctor, expected):
    cases = [f"*granite) {hang} ;;", f"*doctor*) {doctor} ;;"]
    status, records = check("--steps", "sweep,main,doctor", cases=cases)
    assert status == expected
    assert (records["sweep"]["verdict"], records["main"]["verdict"]) == ("out of time", "passed")
    assert records["sweep"]["output"] == [{}, None, None]


def test_what_the_interrupt_causes_is_logged_and_is_no_failure(check, hang, tmp_path):
    complain = "trap 'echo ========= Error: interrupted; exit 1' INT"
    cases = [f"*pytest*) {complain}; {hang.partition(';')[0]}; while :; do sleep 0.01; done ;;"]
    status, records = check("--steps", "sanitizer,peers,doctor", cases=cases, cores=1)
    assert (status, records["sanitizer"]["verdict"]) == (3, "out of time")
    assert "\n========= Error: interrupted\n" in (tmp_path / "out/sanitizer.log").read_text()


def test_a_step_with_no_time_left_is_not_started(check):
    status, records = check("--steps", "main", "--seconds", "10", "--spent", "10")
    assert (status, records["main"]["verdict"], records["main"]["commands"]) == (
        3,
        "out of time",
        [],
    )


def test_checking_nothing_is_no_success(check):
    status, records = check("--steps", "nccl,sanitizer", nccl=0, cases=["*zeros*) exit 1 ;;"])
    assert status == 1
    assert {record["verdict"] for record in records.values()} == {"not run"}


@pytest.mark.parametrize(
    ("left", "steps_left", "allowed"), [(450, 16, 150), (90, 9, 45), (20, 9, 20), (400, 1, 400)]
)
def test_time_is_shared(left, steps_left, allowed):
    assert schedule.allowance(left, 450, steps_left) == allowed


@pytest.mark.parametrize(("right", "verdict"), [(True, "out of time"), (False, "failed")])
def test_a_test_that_failed_before_a_hang_counts(tmp_path, hang, right, verdict):
    source = f"import os\ndef test_a(): assert {right}\ndef test_b(): os.system({hang!r})\n"
    (tmp_path / "test_it.py").write_text(source)
    words = ["env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", sys.executable, "-m", "pytest", "--verbose"]
    ended = processes.run_all([[*words, str(tmp_path)]], time.monotonic() + 150)
    assert verdicts.tests(ended).verdict == verdict


def test_an_overrun_ends_stubborn_ranks_and_nothing_else(tmp_path, hang, monkeypatch):
    monkeypatch.setattr(processes, "GRACE", 0.1)
    pids = tmp_path / "pids"
    rank = f"trap '' INT TERM; setsid sleep 600 & echo $$ $! >>{pids}\n"
    rank += f'until [ "$(wc -l <{pids})" = 2 ]; do sleep 0.01; done; {hang}'
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        words = [mpiexec(), "-n", "2", command(tmp_path / "rank", rank)]
        (ended,) = processes.run_all([words], time.monotonic() + 150)
        assert bystander.poll() is None
    assert ended.status is None
    assert [alive(int(pid)) for pid in pids.read_text().split()] == [False] * 4


def test_commands_run_side_by_side(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    commands = [["cat", str(pipe)], ["sh", "-c", f"echo met >{pipe}"], [str(tmp_path / "absent")]]
    ended = processes.run_all(commands, time.monotonic() + 100, width=2)
    assert [(it.status, it.stdout) for it in ended] == [(0, "met\n"), (0, ""), (127, "")]


@pytest.mark.parametrize(
    ("cards", "nccl", "shared", "hosts"), [(1, 23007, "1", 1), (1, 22809, "", 2), (2, 22809, "", 1)]
)
def test_nccl_is_told_how_to_share_a_card(machine, cards, nccl, shared, hosts):
    start = machine._replace(cards=cards, nccl=nccl, mpiexec=mpiexec(), python="sh").nccl_pair()
    show = 'echo "$NCCL_SOCKET_IFNAME,$NCCL_MULTI_RANK_GPU_ENABLE,$NCCL_HOSTID"'
    unset = dict.fromkeys(["NCCL_MULTI_RANK_GPU_ENABLE", "NCCL_HOSTID"])
    ranks = [it.split(",") for it in run_command([*start, "-c", show], env=unset).stdout.split()]
    assert [rank[:2] for rank in ranks] == [["lo", shared]] * 2
    assert len({rank[2] for rank in ranks}) == hosts


def script(*args, **options):
    env = {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    return run_command([SCRIPT, *args], env=env, **options)


def test_lists_its_steps_with_no_gpu():
    listed = [line.split()[0] for line in script("--list").stdout.splitlines()]
    manual = (ROOT / "docs/testing.md").read_text()
    assert "main" in listed
    assert [name for name in listed if f"`{name}`" not in manual] == []


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ((), 1, "nothing was checked: no GPU"),
        (("--steps", "main,mian"), 2, "got 'mian'; pass any of compile, main"),
        (("--seconds", "0"), 2, "pass a whole number from 1 up"),
        (("--out", "README.md"), 2, "cannot make the folder README.md"),
    ],
)
def test_refusals(words, status, cause):
    result = script(*words)
    assert result.returncode == status
    assert cause in result.stderr


def test_wheels_come_before_what_python_has(tmp_path):
    with zipfile.ZipFile(tmp_path / "cupy-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("cupy.py", "raise ImportError('from the wheel')")
        wheel.writestr("cupy-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: cupy\nVersion: 1")
        wheel.writestr("cupy-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("cupy-1.dist-info/RECORD", "")
    result = script("--out", "results", "--wheels", ".", cwd=tmp_path)
    assert "can use: from the wheel" in result.stderr
    assert (tmp_path / "results").is_dir()


def test_ending_the_script_ends_its_command(tmp_path):
    pid = tmp_path / "pid"
    hangs = f"import os, time\nprint(os.getpid(), file=open({str(pid)!r}, 'w'), flush=True)\n"
    (tmp_path / "cupy.py").write_text(hangs + "time.sleep(600)")
    env = environment({"PYTHON": sys.executable, "PYTHONPATH": tmp_path})
    with subprocess.Popen([SCRIPT], env=env) as process:
        while process.poll() is None and not (pid.exists() and pid.read_text()):
            time.sleep(0.01)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert not alive(int(pid.read_text()))
