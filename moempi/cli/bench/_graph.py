"""The rows that replay a call's CUDA graph, so that their time holds next to no Python."""

import dataclasses
from functools import partial

import moempi
from moempi.cli.bench import _local
from moempi.cli.bench._case import Builder, Case
from moempi.cli.bench._clock import Replay
from moempi.cli.bench._inputs import Inputs


def _replayed(build: Builder, p: Inputs, group: moempi.Group) -> Case:
    case = build(p, group)
    return dataclasses.replace(case, run=Replay(p.rig.arrays, case.run))


_CAPTURED: dict[str, Builder] = {
    "permute": partial(_local.permute, checked=False),
    "unpermute": partial(_local.unpermute, checked=False),
    "gate": _local.gate,
    "quantize": _local.quantize,
    "dequantize": _local.dequantize,
}
ROWS: dict[str, Builder] = {
    f"{name}_graph": partial(_replayed, build) for name, build in _CAPTURED.items()
}
