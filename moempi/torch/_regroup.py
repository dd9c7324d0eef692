"""Exchange experts' parameters in optimizers, and keep the order that new optimizers would have."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from torch import nn
from torch.optim import Optimizer

from moempi.torch._holders import holdings
from moempi.torch._moving import Trained

Groups: TypeAlias = list[tuple[Optimizer, dict[str, Any]]]


def ages_of_experts() -> dict[int, int]:
    """For the id of each parameter of any module's experts, when that module was made."""
    return {id(it): held.age for module, held in holdings.items() for it in module.parameters()}


def find_trained(
    groups: Groups, parameters: Sequence[nn.Parameter], ages: Mapping[int, int]
) -> dict[int, list[Trained]]:
    """What the optimizers have of some parameters, by their ids."""
    found: dict[int, list[Trained]] = {}
    wanted = set(map(id, parameters))
    for index, (optimizer, group) in enumerate(groups):
        ids, names = list(map(id, group["params"])), group.get("param_names", ())
        for place in itertools.compress(itertools.count(), map(wanted.__contains__, ids)):
            # A checkpoint from another placement leaves any number of names.
            name = names[place] if place < len(names) else ""
            dense = place - sum(map(ages.__contains__, ids[:place])) if ages else 0
            state = optimizer.state.get(group["params"][place], {})
            found.setdefault(ids[place], []).append(Trained(index, dense, name, state))
    return found


def regroup(
    groups: Groups,
    old: Sequence[nn.Parameter],
    new: Sequence[nn.Parameter],
    trained: Mapping[int, list[Trained]],
    ages: Mapping[int, int],
    age: int,
) -> None:
    """Put the new parameters where the old ones stood.

    Args:
        ages: ``ages_of_experts()``, if any rank had none of these experts.
        age: That of these.
    """
    were, gone = set(map(id, old)), set(old) - set(new)
    for index, (optimizer, group) in enumerate(groups):
        own = {it: entry for it in new for entry in trained.get(id(it), ()) if entry.group == index}
        ids = list(map(id, group["params"]))
        places = list(itertools.compress(itertools.count(), map(were.__contains__, ids)))
        start = places[0] if places else len(ids)
        if own and ages and not places:  # Go by where the sender had them.
            before = next(iter(own.values())).dense_before
            dense = zip(itertools.accumulate(it not in ages for it in ids), ids, strict=True)
            start = sum((count, ages.get(it, 0) > age) <= (before, False) for count, it in dense)
        lists: list[tuple[list[Any], list[Any]]] = [(group["params"], list(own))]
        if (names := group.get("param_names")) is not None:
            names[:] = (names + [""] * len(ids))[: len(ids)]
            lists.append((names, [it.name for it in own.values()]))
        for entries, coming in lists:
            for place in reversed(places):
                del entries[place]
            entries[start:start] = coming
        for it in gone:
            optimizer.state.pop(it, None)
        optimizer.state.update({it: entry.state for it, entry in own.items() if entry.state})
