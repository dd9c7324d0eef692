"""Choose the transport for device arrays. All members see the same facts, so all choose alike."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import TypedDict

from moempi.comm import _library, _nccl
from moempi.comm._direct import CudaMpiTransport
from moempi.comm._link import Link
from moempi.comm._staged import StagedTransport
from moempi.comm._transport import Transport
from moempi.comm._verdict import judge, make_report, name_ranks, shared
from moempi.devices.cuda._runtime import Runtime

_SHARING_VARIABLE = "NCCL_MULTI_RANK_GPU_ENABLE"
_SHARING_SINCE = 2_30_00


class Facts(TypedDict):
    """What one rank can do."""

    nccl: bool
    nccl_problem: str
    """Why NCCL's library did not load."""
    nccl_shares_gpus: bool
    cuda_aware: bool
    cuda_checked: bool
    gpu: str


def local_facts(runtime: Runtime, requested: str) -> Facts:
    wanted = requested in ("auto", "nccl")
    nccl = _nccl.load_nccl() if wanted else None
    return Facts(
        nccl=nccl is not None,
        nccl_problem=_nccl.load_problem() if wanted and nccl is None else "",
        nccl_shares_gpus=nccl is not None
        and nccl.get_version() >= _SHARING_SINCE
        and os.environ.get(_SHARING_VARIABLE) == "1",
        cuda_aware=_library.is_cuda_aware(),
        cuda_checked=_library.checks_cuda_at_run_time(),
        # NCCL takes ranks with different host ids to be on different machines.
        gpu=f"{runtime.identity()} {os.environ.get('NCCL_HOSTID', '')}".strip(),
    )


def obstacle(name: str, facts: Mapping[int, Facts]) -> str | None:
    """Why the ranks cannot use a device transport, with the remedy; None if they can."""
    if name == "cuda-mpi":
        lacking = [rank for rank, it in facts.items() if not it["cuda_aware"]]
        if lacking:
            return (
                f"the MPI library of {name_ranks(lacking)} does not say that it is CUDA-aware; "
                "load one that is (on Cray, set MPICH_GPU_SUPPORT_ENABLED=1), or use 'mpi'"
            )
    return _nccl_obstacle(facts) if name == "nccl" else None


def _nccl_obstacle(facts: Mapping[int, Facts]) -> str | None:
    lacking = [rank for rank, it in facts.items() if not it["nccl"]]
    if lacking:
        reason = facts[lacking[0]]["nccl_problem"] or "it is missing"
        return (
            f"CuPy cannot load libnccl.so.2 on {name_ranks(lacking)} ({reason}); repair it, run "
            "`pip install nvidia-nccl-cu13` (or -cu12, to match CuPy), or use 'mpi'"
        )
    if all(it["nccl_shares_gpus"] for it in facts.values()):
        return None
    users: dict[str, list[int]] = {}
    for rank, it in facts.items():
        users.setdefault(it["gpu"], []).append(rank)
    for first, *others in users.values():
        if others:
            return (
                f"rank {first} shares its GPU with {name_ranks(others)}, which NCCL refuses; give "
                "each rank a GPU and call moempi.select_device(), or give every rank NCCL 2.30 or "
                f"later and {_SHARING_VARIABLE}=1, or use 'mpi'"
            )
    return None


def candidates(requested: str, facts: Mapping[int, Facts]) -> list[str]:
    """The device transports to try, best first. Raises if the one asked for cannot be used."""
    if requested == "auto":
        safe = (
            ["nccl", "cuda-mpi"] if all(it["cuda_checked"] for it in facts.values()) else ["nccl"]
        )
        return [*(name for name in safe if len(facts) > 1 and not obstacle(name, facts)), "mpi"]
    problem = obstacle(requested, facts)
    if problem:
        raise shared(RuntimeError(f"transport {requested!r} is not available: {problem}"))
    return ["mpi" if requested == "shm" else requested]


def settle(
    link: Link, runtime: Runtime, requested: str, members: Sequence[int], made: dict[str, Transport]
) -> tuple[str, Transport]:
    """Choose and set up a transport among ``members``, who all call this together.

    ``made`` holds the group's MPI-based transports, which serve any set of members.
    """
    failures: list[Exception] = []
    for name in candidates(requested, link.share(local_facts(runtime, requested), members)):
        transport = _set_up(link, runtime, name, members, made)
        if isinstance(transport, Transport):
            if failures:
                _warn_of_fallback(link, members, name, failures[0])
            return name, transport
        failures.append(transport)
    raise failures[-1]


def _warn_of_fallback(link: Link, members: Sequence[int], name: str, cause: Exception) -> None:
    """Warn on the first member. If its filters make that an error, every member raises it."""
    message = (
        f"transport 'auto' falls back from 'nccl' to {name!r}, which may be slower "
        f"(MOEMPI_TRANSPORT={name} skips NCCL). The cause: {cause}"
    )
    raised = None
    if link.rank == members[0]:
        try:
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        except Exception as error:
            raised = error
    if link.share(raised is not None, members)[members[0]]:
        raise shared(raised or RuntimeWarning(message))


def _set_up(
    link: Link, runtime: Runtime, name: str, members: Sequence[int], made: dict[str, Transport]
) -> Transport | Exception:
    """The transport, or on every member the error that one of them met."""
    if name == "cuda-mpi" or (
        name == "mpi" and link.size == 1
    ):  # Alone, there is nothing to stage.
        return made.setdefault(name, CudaMpiTransport(link))
    unique_id, problem = "", None
    try:
        if name == "mpi" and name not in made:
            made[name] = StagedTransport(link, runtime)
        elif name == "nccl" and link.rank == members[0]:
            unique_id = _nccl.new_id()
    except Exception as error:
        problem = error
    answers = link.share([unique_id, make_report({}, problem)], members)
    verdict = judge({rank: report for rank, (_, report) in answers.items()})
    if verdict or name == "mpi":
        return verdict or made[name]

    transport: Transport | Exception
    try:
        transport = _nccl.NcclTransport(link, runtime, members, answers[members[0]][0])
    except Exception as error:
        transport = problem = RuntimeError(f"NCCL did not start ({error}); set NCCL_DEBUG=WARN")
    verdict = judge(link.share(make_report({}, problem), members))
    if verdict and isinstance(transport, Transport):
        transport.close(abort=True)
    return verdict or transport
