"""What a step's commands show. Seeing something wrong counts for more than running out of time."""

import re
from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from gpu.processes import Ended

TARGET_SHARE = 0.9
"""Of a copy's bandwidth, for the ``COPY_BOUND`` rows."""
COPY_BOUND = ("permute", "unpermute", "quantize", "dequantize")

_NO_TESTS = 5
_TEST_LINE = re.compile(r"(?m)^(?:\S+::.* )?(PASSED|FAILED|ERROR|SKIPPED)\b.*\[ *\d+%\]$")
_SANITIZER_ERROR = re.compile(
    r"(?m)^=========\s+((?:Invalid |Error: |Barrier error|ERROR SUMMARY: [1-9]).*)"
)


class Verdict(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    OUT_OF_TIME = "out of time"
    NOT_RUN = "not run"


class Finding(NamedTuple):
    verdict: Verdict
    reason: str = ""
    output: Any = None


def by_status(ended: Sequence[Ended], output: Any = None) -> Finding:
    for it in ended:
        if it.status:
            reason = f"exit status {it.status}: {it.last_words()}".removesuffix(": ")
            return Finding(Verdict.FAILED, reason, output)
    if any(it.status is None for it in ended):
        return Finding(Verdict.OUT_OF_TIME, "stopped; --seconds or --steps allows more", output)
    return Finding(Verdict.PASSED, "", output)


def reports(ended: Sequence[Ended]) -> Finding:
    """Commands that each print JSON. The output is a list if there are several."""
    outputs = [it.json() for it in ended]
    output = outputs if len(ended) > 1 else outputs[0]
    if any(it.status == 0 and data is None for it, data in zip(ended, outputs, strict=True)):
        return Finding(Verdict.FAILED, "printed no JSON", output)
    return by_status(ended, output)


def compilation(ended: Sequence[Ended]) -> Finding:
    """The compiler, and then any jobs that only warm a cache."""
    found = by_status(ended, data := ended[0].json())
    if data and found.verdict is Verdict.PASSED:
        return found._replace(reason=f"{data['kernels']} kernels for {data['target']}")
    return found


def job(ended: Ended, **wanted: Any) -> Finding:
    """``moempi run``, which must pass its check and have run as asked."""
    found = reports([ended])
    if found.output is not None and found.verdict is not Verdict.FAILED:
        for key, value in {"passed": True, **wanted}.items():
            if (got := found.output.get(key)) != value:
                return Finding(Verdict.FAILED, f"{key} is {got!r}, not {value!r}", found.output)
    return found


def main_job(ended: Sequence[Ended]) -> Finding:
    """The job on the GPU, and then on the CPU."""
    gpu, cpu = job(ended[0], device="gpu", ranks=4), job(ended[1], device="cpu", ranks=4)
    output = {"gpu": gpu.output, "cpu": cpu.output}
    for verdict in (Verdict.FAILED, Verdict.OUT_OF_TIME):
        for device, found in (("GPU", gpu), ("CPU", cpu)):
            if found.verdict is verdict:
                return Finding(verdict, f"on the {device}: {found.reason}", output)
    ours, theirs = gpu.output["checksum"], cpu.output["checksum"]
    if ours != theirs:
        return Finding(Verdict.FAILED, f"checksum {ours}, but {theirs} on the CPU", output)
    return Finding(Verdict.PASSED, f"checksum {ours}, as on the CPU", output)


def nccl_job(ended: Sequence[Ended]) -> Finding:
    return job(ended[0], device="gpu", ranks=2, transport="nccl")


def benchmark(ended: Sequence[Ended]) -> Finding:
    """Missing the target is a figure, and no failure."""
    found = reports(ended)
    if found.verdict is not Verdict.PASSED:
        return found
    rows = found.output["rows"]
    shares = {row["name"]: 1 / row["over_copy"] for row in rows if row["name"] in COPY_BOUND}
    listed = ", ".join(f"{name} {share:.0%}" for name, share in shares.items())
    reason = f"{listed} of copy bandwidth (target {TARGET_SHARE:.0%})"
    output = found.output | {"share_of_copy": shares, "target_share": TARGET_SHARE}
    return Finding(Verdict.PASSED, reason, output)


def tests(ended: Sequence[Ended]) -> Finding:
    """Verbose pytest, whose lines tell of a failure even if it never gets to its summary."""
    counts = Counter(word.lower() for it in ended for word in _TEST_LINE.findall(it.stdout))
    listed = ", ".join(f"{count} {word}" for word, count in sorted(counts.items()))
    found = by_status([it for it in ended if it.status != _NO_TESTS], dict(counts))
    if counts["failed"] or counts["error"]:
        return Finding(Verdict.FAILED, listed, found.output)
    if found.verdict is Verdict.PASSED and not counts["passed"]:
        return Finding(Verdict.FAILED, f"no test ran: {listed or 'none found'}", found.output)
    return found._replace(reason="; ".join(filter(None, [listed, found.reason])))


def sanitized_tests(ended: Sequence[Ended]) -> Finding:
    """A trivial program under compute-sanitizer, and then the tests under each of its tools."""
    trial, *tools = ended
    if trial.status:
        return Finding(Verdict.NOT_RUN, "compute-sanitizer fails on a trivial program here")
    found = tests(tools)
    for it in tools:
        if error := _SANITIZER_ERROR.search(f"{it.stdout}\n{it.stderr}"):
            return Finding(Verdict.FAILED, error[1], found.output)
    return found
