"""Choose the transport for device arrays. All members see the same facts, so all choose alike."""

import os
from collections.abc import Mapping, Sequence
from typing import TypedDict

from moempi.comm import _library, _nccl
from moempi.comm._direct import CudaMpiTransport
from moempi.comm._link import Link
from moempi.comm._staged import StagedTransport
from moempi.comm._transport import Transport
from moempi.comm._verdict import judge, make_report, name_ranks, shared
from moempi.devices.cuda._runtime import Runtime


class Facts(TypedDict):
    """What one rank can do."""

    nccl: bool
    cuda_aware: bool
    cuda_checked: bool
    gpu: str


def local_facts(runtime: Runtime, requested: str) -> Facts:
    return Facts(
        nccl=requested in ("auto", "nccl") and _nccl.load_nccl() is not None,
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
    if name == "nccl":
        lacking = [rank for rank, it in facts.items() if not it["nccl"]]
        if lacking:
            return (
                f"CuPy cannot load NCCL on {name_ranks(lacking)}; run `pip install "
                "nvidia-nccl-cu13` (or -cu12, to match CuPy), or use 'mpi'"
            )
        users: dict[str, list[int]] = {}
        for rank, it in facts.items():
            users.setdefault(it["gpu"], []).append(rank)
        for first, *others in users.values():
            if others:
                return (
                    f"rank {first} shares its GPU with {name_ranks(others)}, which NCCL refuses; "
                    "give each rank a GPU and call moempi.select_device(), or use 'mpi'"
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
    *fallible, last = candidates(requested, link.share(local_facts(runtime, requested), members))
    for name in fallible:
        transport = _set_up(link, runtime, name, members, made)
        if isinstance(transport, Transport):
            return name, transport
    transport = _set_up(link, runtime, last, members, made)
    if isinstance(transport, Exception):
        raise transport
    return last, transport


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
