"""Which of a model's parameters are experts', and which other ranks hold each of them."""

from __future__ import annotations

import hashlib
import weakref
from collections import Counter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from moempi.comm.control._diagnosis import shared
from moempi.parallel import ExpertParallel, interface_of
from moempi.torch._grouped import GroupedSwiGLU
from moempi.torch._module import MoE
from moempi.torch._ranks import is_sharded, members_among, state_of_layer
from moempi.torch._wrappers import FSDP_REMEDY, check_ddp

if TYPE_CHECKING:
    from moempi.comm._collective import Collective
    from moempi.comm._state import GroupState

_SAMPLE = 256
"""How many of a weight's values show whether two copies of it are equal."""


def expert_parameters(model: nn.Module) -> dict[nn.Parameter, str]:
    """The parameters that differ between ranks, which DDP and FSDP2 must leave alone.

    They are those of each ``MoE``'s experts and each ``GroupedSwiGLU``, and those whose attribute
    ``allreduce`` is False. One that is also used outside the experts is not among them.

    Returns:
        Their names, by parameter. So it iterates as parameters, for an optimizer or for
        ``fully_shard``'s ``ignored_params``, and its values are the names that DDP takes.
    """
    return {parameter: name for name, parameter, _ in _Survey(model).experts}


class _Layer(NamedTuple):
    name: str
    ep: ExpertParallel
    experts: nn.Module
    prefix: str
    """What the names of the experts' parameters start with."""

    def has_copies(self, state: GroupState) -> bool:
        return state_of_layer(self.ep).size < state.size or interface_of(self.ep).has_copies

    def holders_of(self, name: str) -> list[int]:
        """The ranks of the layer's own group that have one of this rank's parameters."""
        layer = interface_of(self.ep)
        if not layer.has_copies:
            return [state_of_layer(self.ep).rank]
        key = name.removeprefix(self.prefix).partition(".")[0]
        if key not in map(str, self.ep.local_experts):
            raise ValueError(
                f"experts of {self.name} have copies, but {name} belongs to no one expert; use "
                "make_expert or GroupedSwiGLU, or name each expert's parameters after its id"
            )
        return layer.holders[int(key)]


class _Survey:
    """A model's parts, each under its first name. It is made in every step, so in one pass."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is of type {type(model).__name__}; pass a torch.nn.Module")
        self.layers: list[_Layer] = []
        self.modules: list[MoE] = []
        self.wrappers: list[DistributedDataParallel] = []
        self._dense: dict[int, tuple[str, nn.Parameter]] = {}
        self._experts: dict[int, tuple[str, nn.Parameter, _Layer | None]] = {}
        self._visit(model, "", None)
        self.dense = list(self._dense.values())
        self.experts = [it for key, it in self._experts.items() if key not in self._dense]

    def _visit(self, module: nn.Module, prefix: str, inside: _Layer | None) -> None:
        layer = None
        if isinstance(module, MoE):
            layer = _Layer(prefix[:-1] or "model", module.ep, module.experts, f"{prefix}experts.")
            self.layers.append(layer)
            self.modules.append(module)
        elif isinstance(module, GroupedSwiGLU) and inside is None:
            self.layers.append(inside := _Layer(prefix[:-1] or "model", module.ep, module, prefix))
        elif isinstance(module, DistributedDataParallel):
            self.wrappers.append(module)
        for name, parameter in module._parameters.items():
            if parameter is None:
                continue
            if inside is None and getattr(parameter, "allreduce", True):
                self._dense.setdefault(id(parameter), (prefix + name, parameter))
            else:
                self._experts.setdefault(id(parameter), (prefix + name, parameter, inside))
        for name, child in module._modules.items():
            if child is not None:
                own = layer if layer is not None and child is layer.experts else inside
                self._visit(child, f"{prefix}{name}.", own)


class Copies(NamedTuple):
    """What the ranks have told each other of their experts."""

    serial: int
    layout: object
    """What was true of this rank then."""
    holders: dict[str, tuple[int, ...]]
    """By name, the ranks that hold a parameter. All ranks list them in one order."""


_copies: weakref.WeakKeyDictionary[nn.Module, Copies] = weakref.WeakKeyDictionary()


class Parameters:
    """A model's parameters, by how the ranks of a group hold them."""

    def __init__(self, model: nn.Module, state: GroupState) -> None:
        survey = _Survey(model)
        layers, dense, experts = survey.layers, survey.dense, survey.experts
        self._model, self._state = model, state
        self._members = {
            it.name: members_among(state_of_layer(it.ep), state, it.name) for it in layers
        }
        self.replicated = {name: it for name, it in dense if not is_sharded(it)}
        self.sharded = {name: it for name, it in dense if is_sharded(it)}
        self.experts = {name: it for name, it, _ in experts}
        self.modules = survey.modules
        self._copied: dict[str, tuple[str, bool]] = {}
        """The experts' parameters that other ranks hold too: the layer of each, and whether this
        rank is the first in the layer's own group to hold it."""
        for name, _, within in experts:
            if within is not None and within.has_copies(state):
                ranks, own = within.holders_of(name), state_of_layer(within.ep)
                if len(ranks) > 1 or own.size < state.size:
                    self._copied[name] = within.name, ranks[0] == own.rank
        self.has_copies = any(layer.has_copies(state) for layer in layers)
        self.averaged: set[nn.Parameter] = set()
        """Those whose gradients DDP has averaged over these ranks."""

        if any(map(is_sharded, self.experts.values())):
            raise RuntimeError(FSDP_REMEDY)
        for name, parameter in self.sharded.items():
            _check_mesh(name, parameter, state)
        for ddp in survey.wrappers:
            for layer in layers:
                if state_of_layer(layer.ep).size > 1:
                    check_ddp(ddp, layer.experts)
            if ddp.require_forward_param_sync and ddp.process_group.size() == state.size:
                self.averaged.update(ddp._module_parameters)
        for name, parameter, _ in experts if self.averaged else ():
            if parameter in self.averaged:  # Round a group of one rank, DDP may manage experts.
                self.replicated[name] = self.experts.pop(name)
                self._copied.pop(name, None)
        self._layout = state._number, self._members, list(self._copied)

    @property
    def serial(self) -> int:
        """Equal on all ranks, and not 0, if what they know of each other's experts still holds."""
        known = _copies.get(self._model)
        return known.serial if known is not None and known.layout == self._layout else 0

    def holders(self, call: Collective, serials: list[int]) -> dict[str, tuple[int, ...]]:
        """``Copies.holders``, straight after a round that has swapped every rank's ``serial``."""
        if not self.has_copies:
            return {}
        if 0 in serials or len(set(serials)) > 1:
            mine = {name: (*it, _sample(self.experts[name])) for name, it in self._copied.items()}
            leads = [name for name, ranks in self._members.items() if ranks[0] == self._state.rank]
            holders = _match(call.channel.allgather((leads, mine)))
            _copies[self._model] = Copies(call.channel.begun, self._layout, holders)
        return _copies[self._model].holders


def _check_mesh(name: str, parameter: Any, state: GroupState) -> None:
    if (size := parameter.device_mesh.size()) != state.size:
        raise ValueError(
            f"{name} is sharded over {size} ranks, but group has {state.size}; pass all ranks that "
            "train the model to both fully_shard and this call"
        )


def _sample(parameter: nn.Parameter) -> str:
    values = parameter.detach().reshape(-1)[:_SAMPLE].cpu()
    digest = hashlib.blake2b(bytes(values.view(torch.uint8).tolist()), digest_size=8).hexdigest()
    return f"{tuple(parameter.shape)} {parameter.dtype} {digest}"


def _match(reports: list[Any]) -> dict[str, tuple[int, ...]]:
    """Every rank has the same reports, and so raises the same error."""
    copies = Counter(layer for leads, _ in reports for layer in leads)
    holders: dict[str, list[int]] = {}
    for rank, (_, experts) in enumerate(reports):
        for name in experts:
            holders.setdefault(name, []).append(rank)
    for name, ranks in holders.items():
        layer, _, sample = reports[ranks[0]][1][name]
        if (groups := sum(reports[rank][1][name][1] for rank in ranks)) != copies[layer]:
            raise shared(
                ValueError(
                    f"group holds {copies[layer]} copies of {layer}, but {name} is in "
                    f"{groups} of them; give each copy the same experts"
                )
            )
        if any(reports[rank][1][name][2] != sample for rank in ranks):
            raise shared(
                ValueError(
                    f"the copies of {name} on ranks {ranks} differ; seed all ranks alike before "
                    "making the model, or pass a group with only one model's ranks"
                )
            )
    return {name: tuple(ranks) for name, ranks in holders.items()}
