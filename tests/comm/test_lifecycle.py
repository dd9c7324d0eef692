"""Interrupts, forks, suspension and exit, each in a job of its own."""

import pytest

from tests.comm.test_faults import check, job
from tests.jobs import describe

pytestmark = pytest.mark.job


def test_an_exit_handler_may_talk_to_ranks_that_wait_for_it():
    result = job(
        """
        import atexit
        if rank == 0:
            atexit.register(MPI.COMM_WORLD.bcast, "stop")
        group, step = layer("auto", 600)
        if rank:
            say(MPI.COMM_WORLD.bcast(None))
        """,
        3,
    )
    check(result, {1: ["stop"], 2: ["stop"]}, succeeds=True)


@pytest.mark.parametrize(("transport", "emulated"), [("auto", False), ("nccl", True)])
def test_time_for_which_the_job_is_suspended_does_not_count(transport, emulated):
    result = job(
        f"""
        import subprocess
        group, step = layer({transport!r}, 2, {emulated})
        pids = " ".join(map(str, MPI.COMM_WORLD.allgather(os.getpid())))
        if rank == 1:
            script = f"sleep 0.2; kill -STOP {{pids}}; sleep 3; kill -CONT {{pids}}; sleep 0.3"
            subprocess.run(["sh", "-c", script], check=True)
        attempt(step)
        group.close()
        """,
        2,
    )
    check(result, {0: ["returned"], 1: ["returned"]}, succeeds=True)


@pytest.mark.parametrize("call", ["permute", "dispatch", "start_dispatch"])
def test_every_ctrl_c_is_raised_and_the_next_call_works(call):
    result = job(
        f"""
        from moempi.devices.cpu import _threads
        _threads.BYTES_PER_THREAD, _threads.thread_count = 1 << 15, lambda: 3
        ep, rng = moempi.ExpertParallel(4), np.random.default_rng(0)
        x, ids = rng.random((32, 1024)), np.tile([0, 2], (32, 1))
        step = {{
            "permute": lambda: moempi.moe_permute(x, None, ids, ids + 1.0, 4).tokens,
            "dispatch": lambda: ep.dispatch(x, ids, ids + 1.0).x,
            "start_dispatch": lambda: ep.start_dispatch(x, ids, ids + 1.0).wait().x,
        }}[{call!r}]
        step()
        fired, raised = [], 0
        def interrupt(*_):
            fired.append(None)
            raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        for delay in rng.uniform(1e-5, 1e-3, 1500):
            fired.clear()
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                while not fired:
                    step()
            except KeyboardInterrupt:
                raised += 1
            assert (step() == np.tile(x, (2, 1))).all()
        say(raised)
        """,
        None,
    )
    check(result, {0: ["1500"]}, succeeds=True)


def test_a_forked_child_cannot_use_or_harm_the_group():
    result = job(
        """
        group, step = layer("auto", 60)
        work = moempi.ExpertParallel(2, group).start_combine(None, None)
        if rank == 0 and not os.fork():
            attempt(step)
            attempt(group.close)
            os._exit(0)
        if rank == 0:
            os.wait()
        attempt(work.wait)
        say(step().sum() == 2 * 64 * 4096)
        """,
        2,
    )
    child = ["RuntimeError: dispatch: .* forked", "returned"]
    check(result, {0: [*child, "TypeError", "True"], 1: ["TypeError", "True"]}, succeeds=True)


def test_leaving_the_group_while_a_peer_dispatches_raises_on_both_at_once():
    result = job(
        """
        def work():
            group, step = layer("auto", 600)
            with group:
                rank and step()
        attempt(work)
        """,
        2,
    )
    line = ["ValueError: rank 1: the operation is dispatch, but close"]
    check(result, {0: line, 1: line}, succeeds=True)


def test_leaving_on_an_error_gives_up_a_started_call():
    result = job(
        """
        def work():
            with moempi.Group(timeout=600) as group:
                ep = moempi.ExpertParallel(2, group)
                if rank == 0:
                    works.append(ep.start_dispatch(np.ones(3), np.zeros(1, int), np.ones(1)))
                    raise KeyError
                MPI.COMM_WORLD.Barrier()
                ep.load()
        works = []
        attempt(work)
        if rank == 0:
            MPI.COMM_WORLD.Barrier()
            attempt(works[0].wait)
        """,
        2,
    )
    lines = {0: ["KeyError", "RuntimeError: dispatch was given up"], 1: ["(Runtime|Value)Error"]}
    check(result, lines, succeeds=True)


def test_a_started_call_times_out_like_any_other():
    result = job(
        """
        ep = moempi.ExpertParallel(2, group := moempi.Group())
        group._state.channel.timeout = 0.5
        if rank == 0:
            attempt(ep.start_dispatch(np.ones(3), np.zeros(1, int), np.ones(1)).wait)
            attempt(ep.start_dispatch(np.ones(3), np.zeros(1, int), np.ones(1)).wait)
        MPI.COMM_WORLD.Barrier()
        """,
        2,
    )
    lines = ["TimeoutError: dispatch timed out .* for rank 1", "RuntimeError: .* cannot be used"]
    check(result, {0: lines}, succeeds=True)


def test_at_exit_started_calls_complete_and_lost_errors_are_shown():
    result = job(
        """
        ep = moempi.ExpertParallel(2)
        given = np.ones(3), np.zeros(1, int), np.ones(1)
        if rank == 0:
            works = [ep.start_dispatch(*given), ep.start_dispatch("text", *given[1:])]
        else:
            time.sleep(1)
            attempt(ep.dispatch, *given)
            attempt(ep.dispatch, *given)
        """,
        2,
    )
    check(result, {1: ["returned", "TypeError: rank 0: x is of type str"]}, succeeds=False)
    assert "start_dispatch failed, and nothing waited for it" in result.stderr, describe(result)


def test_a_lost_error_outlives_its_group():
    body = """
        import gc
        moempi.ExpertParallel(2, moempi.Group()).start_combine(None, None)
        time.sleep(0.5)
        gc.collect()
        """
    result = job(body, 2)
    assert "start_combine failed, and nothing waited for it" in result.stderr, describe(result)
    assert result.returncode == 1, describe(result)


def test_a_group_counts_the_calls_that_have_raised():
    body = """
        ep = moempi.ExpertParallel(2, group := moempi.Group())
        attempt(ep.load, None if rank else False)
        attempt(ep.start_combine(None, None).wait)
        ep.load()
        say(group._state.failures)
        """
    lines = ["TypeError", "TypeError", "2$"]
    check(job(body, 2), {0: lines, 1: lines}, succeeds=True)


def test_starting_needs_mpi_to_allow_a_thread():
    body = "attempt(moempi.ExpertParallel(2).start_combine, None, None)"
    result = job(body, 2, env={"MPI4PY_RC_THREAD_LEVEL": "serialized"})
    check(result, {0: ["RuntimeError: start_combine needs .*MPI_THREAD_MULTIPLE"]}, succeeds=True)
