"""Judge the ranks' facts. Every rank has them all, and so comes to the same findings."""

import difflib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeVar

from moempi.cli._text import counted, runs, size_text
from moempi.cli.doctor._facts import SETTINGS, Rank
from moempi.comm.control._diagnosis import name_ranks

SHM_A_RANK = 128 << 20
"""Room for the windows of a batch of a few thousand tokens, beside the MPI library's own."""
_MUST_MATCH = ("moempi", "MPI")

K = TypeVar("K", bound=Hashable)


class Finding(NamedTuple):
    level: Literal["error", "warning"]
    topic: str
    message: str
    """The problem, and then its remedy."""


def parties(ranks: Iterable[Rank], key: Callable[[Rank], K]) -> dict[K, list[Rank]]:
    """The ranks that have each value of ``key``."""
    found: dict[K, list[Rank]] = {}
    for rank in ranks:
        found.setdefault(key(rank), []).append(rank)
    return found


def who(ranks: Iterable[Rank]) -> str:
    return name_ranks(it["rank"] for it in ranks)


def nodes(ranks: Iterable[Rank]) -> list[list[Rank]]:
    return list(parties(ranks, lambda it: it["node"]).values())


def gpu_users(ranks: Iterable[Rank]) -> dict[str, list[Rank]]:
    """The ranks on each GPU, by its identity."""
    users = parties(ranks, lambda it: it["gpu"]["identity"] if it["gpu"] else "")
    return {identity: its for identity, its in users.items() if identity}


def hidden_from(node: Sequence[Rank]) -> list[Rank]:
    """The ranks of a node that cannot see all the GPUs that it uses."""
    return [it for it in node if it["gpu"] and it["visible_gpus"] < len(gpu_users(node))]


def examine(ranks: Sequence[Rank], device: str) -> list[Finding]:
    """Findings that hold on several ranks, or nodes, are given once."""
    found: dict[Finding, list[Rank]] = {}
    for rank in ranks:
        for finding in _of_rank(rank, device, any(it["visible_gpus"] for it in ranks)):
            found.setdefault(finding, []).append(rank)
    for node in nodes(ranks):
        for finding, concerned in _of_node(node):
            found.setdefault(finding, []).extend(concerned)
    local = [
        it if len(its) == len(ranks) else it._replace(message=f"{who(its)}: {it.message}")
        for it, its in found.items()
    ]
    return [*_differences(ranks), *local]


def _of_rank(rank: Rank, device: str, others_have_gpus: bool) -> Iterator[Finding]:
    for message in rank["bad_settings"]:
        yield Finding("error", "settings", message)
    for name in sorted(rank["settings"].keys() - SETTINGS.keys()):
        for meant in difflib.get_close_matches(name.upper(), SETTINGS, 1, cutoff=0.85):
            yield Finding("warning", "settings", f"{name} has no effect; rename it {meant}")
    for variable, folder in rank["unwritable_caches"].items():
        message = (
            f"cannot write to {folder}, so jobs may compile their kernels anew; set {variable} to "
            "a writable folder"
        )
        yield Finding("warning", "cache", message)
    if rank["nccl_clash"]:
        harmless = device == "cpu" or not (rank["has_card"] or rank["visible_gpus"])
        yield Finding("warning" if harmless else "error", "nccl", rank["nccl_clash"])
    if rank["no_gpu"] and device != "cpu":
        if device == "gpu" or rank["visible_gpus"]:
            yield Finding("error", "gpu", rank["no_gpu"])
        elif rank["cupy"] or rank["has_card"] or others_have_gpus:
            yield Finding("warning", "gpu", rank["no_gpu"])


def _of_node(node: Sequence[Rank]) -> Iterator[tuple[Finding, Sequence[Rank]]]:
    masks = {frozenset(it["cores"]) for it in node}
    for cores in [frozenset().union(*masks), *sorted(masks, key=sorted)]:
        inside = [it for it in node if cores.issuperset(it["cores"])]
        threads = sum(it["threads"] for it in inside)
        if threads > len(cores):
            few = len(inside) > len(cores)
            remedy = (
                "start fewer ranks, or give them more cores" if few else "lower OMP_NUM_THREADS"
            )
            crowd = counted(len(inside), "rank") if few else counted(threads, "thread")
            message = f"{crowd} share {counted(len(cores), 'core')}, which is slow; {remedy}"
            yield Finding("warning", "cores", message), inside
            break

    free = node[0]["shm_free"]
    if len(node) > 1 and free is not None and free < SHM_A_RANK * len(node):
        message = (
            f"/dev/shm has only {size_text(free)} free, so large host arrays will go by MPI, which "
            "is slower; clear it or enlarge it (`docker run --shm-size=8g`)"
        )
        yield Finding("warning", "shm", message), node

    sharing = [it for users in gpu_users(node).values() if len(users) > 1 for it in users]
    if sharing:
        message = "ranks share a GPU, which is slow; start one rank for each GPU"
        yield Finding("warning", "gpu", message), sharing
    if hidden_from(node):
        message = (
            "peers' GPUs are hidden, which can break direct copies between them; use "
            "--gpus-per-node with `srun --gpu-bind=none`"
        )
        yield Finding("warning", "gpu", message), hidden_from(node)


def _differences(ranks: Sequence[Rank]) -> Iterator[Finding]:
    def split(key: Callable[[Rank], str | None]) -> str:
        sides = {value: its for value, its in parties(ranks, key).items() if value is not None}
        listed = (f"{value} on {runs(it['rank'] for it in its)}" for value, its in sides.items())
        return f"differs by rank ({', '.join(listed)})" if len(sides) > 1 else ""

    for name in dict.fromkeys(name for it in ranks for name in it["versions"]):

        def version(rank: Rank, name: str = name) -> str | None:
            return rank["versions"].get(name)

        if text := split(version):
            message = f"{name} {text}; start every rank from one environment"
            yield Finding("error" if name in _MUST_MATCH else "warning", "versions", message)
    if text := split(lambda it: it["settings"].get("MOEMPI_TRANSPORT") or "auto"):
        message = f"MOEMPI_TRANSPORT {text}; export it to all (`mpiexec -x`, `srun --export`)"
        yield Finding("error", "settings", message)
