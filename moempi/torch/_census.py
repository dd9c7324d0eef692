"""Who holds each of a model's tensors, and whether the holders' values agree.

A census tells every rank about all others, which takes a round of its own and waits for a GPU. So
it is taken when the model's layout has changed. In between, each averaging carries a checksum
that adds up to zero over the ranks while they agree, and a new census finds the culprit if not.

The round also compares one replicated gradient, as the optimizer has used it. Clipping by one
rank's norm shows there at once, and in the weights only after many steps.
"""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from moempi.comm.control._diagnosis import name_ranks, shared
from moempi.torch._fingerprint import TOLERANCE, Late, measure
from moempi.torch._own_layers import unmarked
from moempi.torch._parameters import DRIFT_REMEDY, Parameters

if TYPE_CHECKING:
    from moempi.comm._collective import Collective

TURNS = 4
"""A checksum covers one tensor in so many, in turn."""

_taken: weakref.WeakKeyDictionary[nn.Module, _Taken] = weakref.WeakKeyDictionary()


class _Taken:
    def __init__(self, serial: int, layout: object, holders: dict[str, tuple[int, ...]]) -> None:
        self.serial, self.layout, self.holders = serial, layout, holders
        self.turn, self.late = 0, Late()
        self.watched: Callable[[], Tensor | None] = lambda: None
        self.used: Tensor | None = None
        """The measure of its gradient, once an optimizer has used that."""


def note_step(parameters: Iterable[Tensor]) -> None:
    """Before an optimizer updates them."""
    watched = {id(it.watched()): it for it in _taken.values()}
    for parameter in parameters:
        if id(parameter) in watched and parameter.grad is not None:
            watched[id(parameter)].used = measure([parameter.grad])[0]


class Census:
    """One call's use of it."""

    def __init__(self, held: Parameters, replicated: dict[str, nn.Parameter]) -> None:
        """``replicated`` are those of ``held``'s to compare."""
        self._held, self._common = held, replicated | held.biases()
        self._suspects = {
            name: state.members_in(held.state) for name, state in unmarked(replicated).items()
        }
        names = list(self._common), list(held.copied)
        self._layout = id(held.state), held.members, names, self._suspects
        known = _taken.get(held.model)
        self._known = known if known is not None and known.layout == self._layout else None

    def numbers(self, place: torch.device) -> list[int]:
        """The last census's serial number, this rank's part of the checksum, and ``used`` or 0."""
        known, held = self._known, self._held
        if known is None:
            return [0, 0, 0]
        everyone, rank = tuple(range(held.state.size)), held.state.rank
        names = [*self._common, *known.holders][known.turn % TURNS :: TURNS]
        tensors, factors = [], []
        for name in names:
            if rank in (ranks := known.holders.get(name, everyone)):
                tensors.append(self._common[name] if name in self._common else held.experts[name])
                factors.append(1 - len(ranks) if rank == ranks[0] else 1)
        weights = torch.tensor(factors, dtype=torch.int64, device="cpu")
        total = (measure(tensors).to(place) * weights.to(place, non_blocking=True)).sum()
        used = torch.zeros_like(total) if known.used is None else known.used.to(place)
        known.used, known.turn = None, known.turn + 1
        both = known.late.swap(torch.stack([total, used]))
        return [known.serial, *([0, 0] if both is None else both.tolist())]

    def watch_a_gradient(self) -> None:
        """When all are averaged."""
        trained = [it for it in self._common.values() if it.grad is not None]
        if trained and (known := _taken.get(self._held.model)) is not None:
            known.watched = weakref.ref(trained[known.turn % len(trained)])

    def holders(self, call: Collective, numbers: list[list[int]]) -> dict[str, tuple[int, ...]]:
        """By name, the ranks that hold each copied parameter, in one order on all ranks.

        Call it straight after a round that has swapped the ``numbers``.
        """
        (serials, checksums, used), known, held = numbers, self._known, self._held
        if held.state.size == 1:
            return {}
        if any(used) and np.ptp([it for it in used if it]) > TOLERANCE:
            raise shared(ValueError(f"ranks have stepped with different gradients. {DRIFT_REMEDY}"))
        if known is not None and len(set(serials)) == 1:
            count = 1 + (len(self._common) + len(known.holders)) // TURNS
            if abs(sum(checksums)) <= TOLERANCE * math.sqrt(count):
                return known.holders
        _taken.pop(held.model, None)
        reports = call.channel.allgather(self._report())
        _check_marks(reports)
        holders = _holders_of_copies(reports)
        everyone = tuple(range(len(reports)))
        for name, ranks in (dict.fromkeys(self._common, everyone) | holders).items():
            _compare(name, {rank: reports[rank]["values"].get(name) for rank in ranks})
        _taken[held.model] = _Taken(call.channel.begun, self._layout, holders)
        return holders

    def _report(self) -> dict[str, Any]:
        held = self._held
        tensors: dict[str, Tensor] = self._common | {it: held.experts[it] for it in held.copied}
        forms = [f"{tuple(it.shape)} {it.dtype}" for it in tensors.values()]
        values = zip(forms, measure(list(tensors.values())).tolist(), strict=True)
        return {
            "leads": [name for name, ranks in held.members.items() if ranks[0] == held.state.rank],
            "copied": held.copied,
            "values": dict(zip(tensors, values, strict=True)),
            "suspects": self._suspects,
        }


# Every rank has the same reports, and so raises the same error.


def _check_marks(reports: list[Any]) -> None:
    users = Counter((name, str(ranks)) for it in reports for name, ranks in it["suspects"].items())
    for (name, _), count in users.items():
        if count > 1:
            raise shared(
                ValueError(
                    f"{name} is used between dispatch and combine on {count} ranks, but counts as "
                    "replicated. If it is each rank's own expert's, set its attribute allreduce to "
                    "False; if all experts share it, set that to True"
                )
            )


def _holders_of_copies(reports: list[Any]) -> dict[str, tuple[int, ...]]:
    copies = Counter(layer for it in reports for layer in it["leads"])
    holders: dict[str, list[int]] = {}
    for rank, report in enumerate(reports):
        for name in report["copied"]:
            holders.setdefault(name, []).append(rank)
    for name, ranks in holders.items():
        layers, firsts = zip(*(reports[rank]["copied"][name] for rank in ranks), strict=True)
        if sum(firsts) != copies[layers[0]]:
            raise shared(
                ValueError(
                    f"group holds {copies[layers[0]]} copies of {layers[0]}, but {name} is in "
                    f"{sum(firsts)} of them; give each copy the same experts"
                )
            )
    return {name: tuple(ranks) for name, ranks in holders.items()}


def _compare(name: str, values: dict[int, Any]) -> None:
    first = min(values)
    form, value = values[first] or ("", 0)
    odd = [
        rank
        for rank, it in values.items()
        if it is None or it[0] != form or abs(it[1] - value) > TOLERANCE
    ]
    if odd:
        raise shared(
            ValueError(
                f"the copies of {name} on rank {first} and {name_ranks(odd)} differ. "
                f"{DRIFT_REMEDY}. If it is each rank's own, set its attribute allreduce to False"
            )
        )
