"""A ``MoE``'s *followers*: its copies that no optimizer trains, such as a weight average.

Their parameters are paired with its own by position, so they must move when it does. A copy knows
its source from ``deepcopy``, from the ``state_dict()`` that it has loaded, or by its router.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any, TypeAlias

from torch import Tensor, nn
from torch.optim import Optimizer

from moempi.parallel import interface_of
from moempi.torch._fingerprint import samples
from moempi.torch._holders import holdings
from moempi.torch._optimizers import optimizers_of, trained_parameters

MoE: TypeAlias = Any
_LIKENESS = 0.5
"""The least cosine of a copy's router and its source's. That of strangers is 0 ± 0.09."""


def _modules() -> list[MoE]:
    return list(filter(None, (it.owner() for it in holdings.values())))


def owner_of(tensor: object, besides: MoE) -> MoE | None:
    """The live module whose router has this very memory, as its ``state_dict()`` hands it out."""
    if type(tensor) is Tensor and not tensor.is_meta:
        for module in (it for it in _modules() if it is not besides):
            own = [it for it in module.router.parameters() if type(it) is nn.Parameter]
            if any(it.data_ptr() == tensor.data_ptr() for it in own):
                return module
    return None


def find_sources(module: MoE) -> None:
    """For the modules of this one's form that were built anew, and perhaps filled by position."""

    def form(other: MoE) -> tuple[object, ...]:
        shapes = [it.shape for it in other.router.parameters()]
        return interface_of(other.ep).state, type(other.experts), shapes

    def is_trained(other: MoE) -> bool:
        parts = other.router.parameters(recurse=False), other.parameters()  # The quick one first.
        return any(not trained.isdisjoint(map(id, it)) for it in parts)

    trained, modules, wanted = trained_parameters(), _modules(), form(module)
    untrained = [it for it in modules if it._source() is None and not is_trained(it)]
    strays = [it for it in untrained if form(it) == wanted]
    if not strays or not list(module.router.parameters()):
        return
    if sources := [it for it in modules if is_trained(it) and form(it) == wanted]:
        values = samples([next(it.router.parameters()) for it in (*strays, *sources)])
        units = nn.functional.normalize(values.cpu())
        for stray, cosines in zip(strays, units @ units[len(strays) :].T, strict=False):
            if cosines.max() > _LIKENESS:
                stray._source = weakref.ref(sources[cosines.argmax()])


def related(module: MoE, given: list[Optimizer]) -> tuple[list[Optimizer], list[MoE], bool]:
    """The module's optimizers and followers, and whether it is itself one, which stays as it is."""

    def alike(other: MoE) -> bool:
        ours, theirs = interface_of(module.ep), interface_of(other.ep)
        return ours.state is theirs.state and ours.holders == theirs.holders

    def copies_of(source: MoE) -> Iterator[MoE]:
        for it in _modules():
            if it._source() is source and it is not module and alike(it) and not optimizers_of(it):
                yield from (it, *copies_of(it))

    found = [*given, *(it for it in module._optimizers if it not in given)]
    found += [it for it in optimizers_of(module) if it not in found]
    trainable, source = any(it.requires_grad for it in module.parameters()), module._source()
    follows = not found and source is not None and alike(source) and bool(optimizers_of(source))
    return found, list(copies_of(module)) if trainable else [], follows
