"""Whole models' state dicts. A rank's own ``state_dict()`` has only its own experts."""

from __future__ import annotations

import io
import re
from collections import OrderedDict
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from moempi.comm._group import state_of
from moempi.devices._dtypes import INT64, UINT8
from moempi.devices._lookup import device_of
from moempi.parallel import ExpertParallel
from moempi.torch._parameters import Survey
from moempi.torch._ranks import eager, errors_shared, is_sharded, members_among, state_of_layer

if TYPE_CHECKING:
    from moempi.comm._collective import Collective
    from moempi.comm._state import GroupState

IN_MOE = re.compile(r"experts(\.\d+|_[\dto_]*)\.")
"""What the keys of one expert start with, or those of one rank's that are not named by id."""
IN_GROUPED = re.compile(r"\d+\.")
_PARTIAL = (
    "a rank's state_dict() has only the experts that it held at the time; save "
    "moempi.torch.full_state_dict(model), or use torch.distributed.checkpoint"
)
_BLOCK_BYTES = 1 << 30


@eager
def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Collective: a copy of ``model.state_dict()`` with all ranks' experts, on rank 0's host.

    It is for ``torch.save``, and ``model.load_state_dict`` takes it on any number of ranks and
    under any placement. FSDP's shards are gathered too.

    Returns:
        That on rank 0 of the layers' group, and an empty dict on its other ranks.
    """
    survey, operation = Survey(model), "full_state_dict"
    states = [state_of_layer(it.ep) for it in survey.layers]
    state = max(states, key=lambda it: it.size) if states else state_of(None)
    with errors_shared(state, operation):
        for layer, own in zip(survey.layers, states, strict=True):
            members_among(own, state, layer.name)
        local = model.state_dict()
        marked = [it.name for it in survey.experts if it.layer is None]
        told = _tell(state, operation, [list(local), marked])
        sources = _sources(told)
        mine: dict[str, Any] = OrderedDict()
        for key, value in local.items():
            if isinstance(value, Tensor) and is_sharded(value):
                value = value.full_tensor()  # type: ignore[attr-defined]
            if sources[key] == state.rank:
                mine[key] = value.to("cpu", copy=True) if isinstance(value, Tensor) else value
        vars(mine).update(vars(local))  # The modules' versions.
        for source in sorted(set(sources.values()) - {0}):
            if (part := _send_to_first(state, operation, source, mine)) is not None:
                mine.update(part)
                for name, versions in vars(part).items():
                    vars(mine)[name] = versions | vars(mine).get(name, {})
        _tell(state, operation, None)
    return mine if state.rank == 0 else {}


def _tell(state: GroupState, operation: str, message: object) -> list[Any]:
    def run(call: Collective) -> list[Any]:
        call.agree(last=True)
        return list(call.channel.allgather(message))

    return state.run(operation, run)


def _sources(told: list[Any]) -> dict[str, int]:
    """The first rank that has each key."""
    sources: dict[str, int] = {}
    for rank, (keys, marked) in enumerate(told):
        for key in set(marked) & sources.keys():
            raise ValueError(
                f"{key} is another expert's on rank {sources[key]} than on rank {rank}; name "
                "experts by their global ids, as in a ModuleDict"
            )
        sources = dict.fromkeys(keys, rank) | sources
    return sources


def _send_to_first(state: GroupState, operation: str, source: int, part: object) -> Any:
    """One rank's ``part``, on rank 0. Only tensors and plain data are taken from its bytes."""

    def run(call: Collective) -> Any:
        stream, sizes = io.BytesIO(), np.zeros((state.size, 1), INT64)
        if state.rank == source:
            torch.save(part, stream)
            sizes[0] = stream.tell()
        data = np.frombuffer(stream.getbuffer(), UINT8)
        size = call.agree(device := device_of(x=data), sizes)[source, 0]
        data = np.empty(size, UINT8) if state.rank == 0 else data
        call.commit()
        pieces = np.split(data, range(_BLOCK_BYTES, len(data), _BLOCK_BYTES))
        blocks = [(source - state.rank, device.arrays.take(it)) for it in pieces]
        if state.rank in (0, source):
            call.transfer(*((blocks, []) if state.rank else ([], blocks)))()
        return data

    data = state.run(operation, run)
    return torch.load(io.BytesIO(data), weights_only=True) if state.rank == 0 else None


def keep_own_experts(
    module: nn.Module,
    ep: ExpertParallel,
    unit: re.Pattern[str],
    state_dict: dict[str, Any],
    prefix: str,
    missing_keys: list[str],
) -> None:
    """Collective, before a module loads: drop others' experts, and see that no rank lacks its own.

    Args:
        unit: ``IN_MOE`` or ``IN_GROUPED``.
    """
    state, operation = state_of_layer(ep), "load_state_dict"

    def unit_of(key: str) -> str | None:
        found = unit.match(key, len(prefix)) if key.startswith(prefix) else None
        number = found and found[0].rstrip(".").rpartition(".")[2]
        beyond = number and number.isdecimal() and int(number) >= ep.num_experts
        return None if found is None or beyond else found[0]

    with errors_shared(state, operation):
        own = module.state_dict(prefix=prefix, keep_vars=True)
        # torch's set_model_state_dict fills in what a full dict lacks with the module's tensors.
        new = [key for key, it in state_dict.items() if it is not own.get(key)] or state_dict
        held, given = ({it for it in map(unit_of, keys) if it} for keys in (own, new))
        told = [[sorted(held), sorted(given)]]
        if state.size > 1 and state.life.usable:
            told = _tell(state, operation, told[0])
    # All ranks come to the same verdict.
    helds, givens = zip(*told, strict=True)
    lacking = (
        f"{prefix}{it}* on rank {rank}"
        for rank, (wanted, has) in enumerate(told)
        for it in sorted({*wanted} - {*has})
    )
    if any(givens) and (first := next(lacking, None)):
        if any(it and it in helds for it in givens):
            raise RuntimeError(f"the state dict lacks {first}: {_PARTIAL}")
        missing_keys.append(f"{first} ({_PARTIAL})")
    for key in [it for it in state_dict if unit_of(it) not in (None, *held)]:
        del state_dict[key]
