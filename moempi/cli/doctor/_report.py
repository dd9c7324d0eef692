"""What the doctor found, as data and as text."""

import itertools
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from moempi.cli._text import counted, printable, runs, size_text, table
from moempi.cli.doctor._facts import Rank
from moempi.cli.doctor._findings import Finding, gpu_users, hidden_from, nodes
from moempi.cli.doctor._trials import NAMES, Choice, Verdict

_NOT_TRIED = "not tried, since the ranks could not meet"
_COLUMNS = 100


@dataclass
class Report:
    ranks: Sequence[Rank]
    findings: list[Finding]
    verdicts: dict[str, Verdict] = field(
        default_factory=lambda: dict.fromkeys(NAMES, Verdict(False, _NOT_TRIED, []))
    )
    chosen: dict[str, Choice] = field(
        default_factory=lambda: dict.fromkeys(("host", "gpu"), Choice(None, _NOT_TRIED))
    )

    @property
    def errors(self) -> int:
        return sum(it.level == "error" for it in self.findings)

    def data(self) -> dict[str, Any]:
        return {
            "ok": not self.errors,
            "problems": [it._asdict() for it in sorted(self.findings, key=lambda it: it.level)],
            "transports": {name: it._asdict() for name, it in self.verdicts.items()},
            "chosen": {place: it._asdict() for place, it in self.chosen.items()},
            "ranks": self.ranks,
        }

    def text(self) -> str:
        rows = [*self._software(), *self._hardware(), *self._transports()]
        label = max(len(name) for name, _ in rows) + 2
        lines = [_hang(name.ljust(label), text) for name, text in rows]
        problems = [
            _hang(f"{it.level}: ".ljust(9), it.message)
            for it in sorted(self.findings, key=lambda it: it.level)
        ]
        warnings = len(self.findings) - self.errors
        verdict = f"{counted(self.errors, 'error')}, {counted(warnings, 'warning')}."
        parts = ["\n".join(lines), self._rank_table(), "\n".join(problems), verdict]
        return "\n\n".join(filter(None, parts))

    def _software(self) -> Iterable[tuple[str, str]]:
        first = self.ranks[0]
        versions = dict(first["versions"])
        library = versions.pop("MPI", None)
        aware = "CUDA-aware" if all(it["cuda_aware"] for it in self.ranks) else "not CUDA-aware"
        yield "Software", ", ".join(f"{name} {version}" for name, version in versions.items())
        yield "MPI", f"{library}, {aware}" if library else "none could be loaded"
        if first["settings"]:
            yield "Settings", " ".join(f"{k}={v}" for k, v in sorted(first["settings"].items()))

    def _hardware(self) -> Iterable[tuple[str, str]]:
        ranks = self.ranks
        yield "Ranks", f"{len(ranks)} on {counted(len(nodes(ranks)), 'node')}"
        if gpu_users(ranks):
            yield "GPUs", f"{len(gpu_users(ranks))} in use"
            versions = {it["gpu"]["nccl_version"] or "not loaded" for it in ranks if it["gpu"]}
            yield "NCCL", ", ".join(sorted(versions))
        else:
            yield "GPUs", self._why_no_gpu()
            yield "NCCL", "not needed without GPUs"
        free = [it["shm_free"] for it in ranks if it["shm_free"] is not None]
        if free:
            yield "/dev/shm", f"{size_text(min(free))} free"

    def _why_no_gpu(self) -> str:
        reason = self.ranks[0]["no_gpu"]
        if reason is None or any(it.topic == "gpu" for it in self.findings):
            return "none in use"
        return f"none: {reason}"

    def _transports(self) -> Iterable[tuple[str, str]]:
        for name, verdict in self.verdicts.items():
            yield name, f"{'usable' if verdict.usable else 'not usable'}: {verdict.reason}"
        for name, choice in zip(("Host arrays", "GPU arrays"), self.chosen.values(), strict=True):
            yield (
                name,
                f"{f'go by {choice.transport}' if choice.transport else '-'} ({choice.reason})",
            )

    def _rank_table(self) -> str:
        rows: list[Sequence[str]] = [("Node", "Ranks", "Cores", "Threads", "GPU")]
        for node in nodes(self.ranks):
            cells = [(runs(it["cores"]), str(it["threads"]), _gpu_cell(it, node)) for it in node]
            pairs = zip(cells, node, strict=True)
            for number, (same, run) in enumerate(itertools.groupby(pairs, lambda pair: pair[0])):
                ranks = runs(it["rank"] for _, it in run)
                rows.append(("" if number else node[0]["host"], ranks, *same))
        return table(rows, "<<<><")


def _gpu_cell(rank: Rank, node: Sequence[Rank]) -> str:
    gpu = rank["gpu"]
    if gpu is None:
        return "-"
    shared = ", shared" if len(gpu_users(node)[gpu["identity"]]) > 1 else ""
    hidden = ", peers' GPUs hidden" if rank in hidden_from(node) else ""
    return f"{gpu['index']} of {rank['visible_gpus']} visible: {gpu['model']}{shared}{hidden}"


def _hang(label: str, text: str) -> str:
    return textwrap.fill(
        printable(text),
        _COLUMNS,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_long_words=False,
        break_on_hyphens=False,
    )
