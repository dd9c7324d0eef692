"""Show and save each step's result as soon as it ends."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpu.machine import Machine
from gpu.processes import Ended
from gpu.verdicts import Finding, Verdict

FAILED_STATUS = 1
OUT_OF_TIME_STATUS = 3
"""2 is argparse's."""
_LINES_SHOWN = 40


class Results:
    def __init__(self, machine: Machine, folder: Path | None) -> None:
        self._machine, self._folder = machine, folder
        self._records: list[dict[str, Any]] = []

    def add(self, step: str, found: Finding, seconds: float, ended: Sequence[Ended]) -> None:
        record = {
            "step": step,
            "verdict": found.verdict,
            "reason": found.reason,
            "seconds": round(seconds, 1),
            "card": self._machine.card,
            "commands": [it.command for it in ended],
            "output": found.output,
        }
        self._records.append(record)
        self._save(f"{step}.log", "".join(map(_log, ended)))
        self._save(f"{step}.json", json.dumps(record, indent=2) + "\n")
        summary = {"machine": self._machine._asdict(), "steps": self._records}
        self._save("summary.json", json.dumps(summary, indent=2) + "\n")
        if found.verdict in (Verdict.FAILED, Verdict.OUT_OF_TIME):
            for it in [it for it in ended if it.status != 0] or ended:
                print(_log(it, _LINES_SHOWN if self._folder else None), end="")
        elif found.output and not self._folder:  # Figures must not be lost for want of --out.
            print(json.dumps(found.output))
        print(_line(record), flush=True)

    def table(self) -> str:
        return "\n".join(map(_line, self._records))

    def status(self) -> int:
        seen = {record["verdict"] for record in self._records}
        if Verdict.FAILED in seen or seen == {Verdict.NOT_RUN}:
            return FAILED_STATUS
        return OUT_OF_TIME_STATUS if Verdict.OUT_OF_TIME in seen else 0

    def _save(self, name: str, text: str) -> None:
        """The file appears whole, even if this process is killed."""
        if self._folder:
            draft = self._folder / f".{name}"
            draft.write_text(text, encoding="utf-8")
            draft.replace(self._folder / name)


def _log(ended: Ended, last: int | None = None) -> str:
    lines = [
        line for text in (ended.stdout, ended.stderr, ended.late) for line in text.splitlines()
    ]
    ending = "out of time" if ended.status is None else f"exit status {ended.status}"
    return "\n".join([f"$ {ended.command}", *lines[-(last or 0) :], f"[{ending}]\n"])


def _line(record: dict[str, Any]) -> str:
    return "{step:<14} {verdict:<11} {seconds:4.0f} s  {reason}".format(**record).rstrip()
