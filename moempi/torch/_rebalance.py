"""Give a ``MoE``'s experts a new placement, with their gradients and their optimizer state.

All that can fail is done on the side. The module and the optimizer change after the last round.
"""

import copy
import io
import itertools
import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from moempi.devices._arguments import as_int
from moempi.parallel import ExpertParallel, as_placement, balance_experts, interface_of, move
from moempi.torch._experts import SeparateExperts
from moempi.torch._grouped import GroupedSwiGLU, stack_weights
from moempi.torch._ranks import add_up, errors_shared

Optimizers: TypeAlias = Optimizer | Sequence[Optimizer] | None
Group: TypeAlias = dict[str, Any]
_MARKS = ("allreduce", "_ddp_ignored", "grad_dtype")
"""A parameter's attributes that must go with it."""
_SHARED = "an expert shares a parameter with another module, so it cannot move; give it its own"

_orphaned: weakref.WeakSet[nn.Module] = weakref.WeakSet()
"""Experts' modules for which a gradient has reached a parameter that had left this rank."""
_ages: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
"""Every ``MoE``'s experts, numbered as they were made."""
_counter = itertools.count()


@dataclass
class _Sent:
    """Stands for a tensor, by its place among its expert's."""

    place: int


class _Trained(NamedTuple):
    """What an optimizer has of a parameter."""

    group: int
    """Among all the optimizers' groups."""
    dense_before: int
    """How many parameters that are no expert's precede it there, which all ranks have."""
    name: str
    state: dict[Any, Any]


class _Parameter(NamedTuple):
    data: Tensor
    grad: Tensor | None
    requires_grad: bool
    marks: dict[str, object]
    trained: list[_Trained]


class _Expert(NamedTuple):
    """An expert's state, by name. On its way, a ``_Sent`` stands for each tensor."""

    parameters: dict[str, _Parameter]
    buffers: dict[str, Tensor]
    training: dict[str, bool]


def register(experts: nn.Module) -> None:
    _ages[experts] = next(_counter)


def rebalance(
    ep: ExpertParallel,
    experts: nn.Module,
    in_use: set[Tensor],
    make_expert: Callable[[int], nn.Module],
    load: Tensor,
    optimizer: Optimizers,
    spare_slots: int,
    averaged: bool,
) -> ExpertParallel:
    """The layer that ``experts`` now belongs to.

    Args:
        in_use: All of the ``MoE``'s parameters.
        load: ``[E]``, as this rank has counted it for all.
        averaged: Whether no backward pass can have followed ``average_gradients``.
    """
    layer, operation = interface_of(ep), "rebalance"
    state = layer.state
    with errors_shared(state, operation):
        groups, spare = _groups_of(optimizer), as_int("spare_slots", spare_slots, 0)
        _check_experts(experts)
        signature = {"layer": layer.name, "spare_slots": spare}
        signature["number_of_parameter_groups"] = len(groups)
        work = add_up(state, operation, load.numpy() * (state.rank == 0), signature)
        placement = balance_experts(
            work, state.size, spare_slots=spare, previous=ep.placement, nodes=layer.nodes
        )
        before = layer.holders
        after = as_placement(placement, ep.num_experts, state.size).holders()
        if after == before:
            return ep

        new = ep._placed(placement)
        ages = {it: age for module, age in _ages.items() for it in module.parameters()}
        trained, old = _trained(groups, ages), list(experts.parameters())
        if groups and any(it.requires_grad for it in old) and trained.keys().isdisjoint(old):
            raise ValueError(
                "optimizer has none of this MoE's experts; pass the one that trains them, or None"
            )
        tensors: dict[int, list[Tensor]] = {expert: [] for expert in ep.local_experts}
        notes = {}
        for expert in (it for it in ep.local_experts if before[it] != after[it]):
            module = experts.get_submodule(str(expert))
            if not averaged and len(before[expert]) + len(after[expert]) > 2:
                _check_no_gradients(expert, module)
            notes[expert] = _take_apart(module, trained, tensors[expert])
        tensors, notes = state.run(operation, move, tensors, ep, new, notes)

        modules = {}
        for expert in new.local_experts:
            if expert in notes:
                fresh = make_expert(expert)
                if any(it in in_use or it in trained for it in fresh.parameters()):
                    raise ValueError(_SHARED)
                module = _put_together(expert, fresh, notes[expert], tensors.pop(expert), trained)
            else:
                module = experts.get_submodule(str(expert))
            modules[str(expert)] = module
        if isinstance(experts, GroupedSwiGLU):
            stack_weights(list(modules.values()))
        add_up(state, operation, [])

    kept = list(nn.ModuleDict(modules).parameters())
    _regroup(groups, old, kept, trained, {it: age < _ages[experts] for it, age in ages.items()})
    for gone in set(old) - set(kept):
        if gone.requires_grad:
            gone.register_hook(lambda _: _orphaned.add(experts))  # type: ignore[no-untyped-call]
    experts._modules.clear()
    experts._modules.update(modules)
    if isinstance(experts, GroupedSwiGLU):
        experts.ep = new
    return new


def check_no_gradient_was_lost(experts: list[nn.Module]) -> None:
    if any(it in _orphaned for it in experts):
        _orphaned.difference_update(experts)
        raise RuntimeError(
            "rebalance came between a forward pass and its backward pass, so the experts that "
            "moved lack their gradients; call zero_grad and repeat the step, and rebalance between "
            "steps"
        )


def _groups_of(optimizer: Optimizers) -> list[tuple[Optimizer, Group]]:
    given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    groups = []
    for it in () if optimizer is None else given:
        if not isinstance(it, Optimizer):
            raise TypeError(
                f"optimizer is of type {type(it).__name__}; pass a torch.optim.Optimizer, or a list"
            )
        groups += [(it, group) for group in it.param_groups]
    return groups


def _check_experts(experts: nn.Module) -> None:
    if not isinstance(experts, SeparateExperts | GroupedSwiGLU):
        raise TypeError(
            f"the experts are a {type(experts).__name__}, which rebalance cannot take apart; use "
            "make_expert or GroupedSwiGLU, or move them with moempi.migrate"
        )
    each = [it for key in experts._modules for it in experts.get_submodule(key).parameters()]
    if len(each) != len(set(each)):
        raise ValueError(_SHARED)
    if any(getattr(it, "_ddp_ignored", False) for it in experts.buffers()):
        raise ValueError(
            "DistributedDataParallel knows the experts' buffers by name, and would overwrite those "
            "that arrive; use average_gradients without it"
        )


def _check_no_gradients(expert: int, module: nn.Module) -> None:
    if any(it.grad is not None and it.grad.any() for it in module.parameters()):
        raise RuntimeError(
            f"expert {expert} would gain or lose a copy while its gradients are still being "
            "summed; call rebalance after zero_grad, or after average_gradients with no forward "
            "pass under autograd since"
        )


def _trained(
    groups: list[tuple[Optimizer, Group]], of_experts: Container[object]
) -> dict[Tensor, list[_Trained]]:
    found: dict[Tensor, list[_Trained]] = {}
    for index, (optimizer, group) in enumerate(groups):
        # A checkpoint from another placement leaves any number of names.
        names = dict(zip(group["params"], group.get("param_names", ()), strict=False))
        dense = 0
        for parameter in group["params"]:
            name = names.get(parameter, "")
            state = optimizer.state.get(parameter, {})
            found.setdefault(parameter, []).append(_Trained(index, dense, name, state))
            dense += parameter not in of_experts
    return found


def _take_apart(
    module: nn.Module, trained: dict[Tensor, list[_Trained]], tensors: list[Tensor]
) -> bytes:
    """Describe an expert, and add what the description stands for to ``tensors``."""

    def send(tensor: Tensor) -> _Sent:
        tensors.append(tensor)
        return _Sent(len(tensors) - 1)

    parameters = {}
    for name, it in module.named_parameters():
        marks = {key: getattr(it, key) for key in _MARKS if getattr(it, key, it.dtype) != it.dtype}
        parameters[name] = _Parameter(it, it.grad, it.requires_grad, marks, trained.get(it, []))
    modes = {name: it.training for name, it in module.named_modules()}
    expert, note = _Expert(parameters, dict(module.named_buffers()), modes), io.BytesIO()
    torch.save(tree_map_only(Tensor, send, expert), note)
    return note.getvalue()


def _put_together(
    expert: int,
    module: nn.Module,
    note: bytes,
    tensors: list[Tensor],
    trained: dict[Tensor, list[_Trained]],
) -> nn.Module:
    """A copy of a module, with the tensors that have arrived. Its parameters join ``trained``."""
    with torch.serialization.safe_globals([_Expert, _Parameter, _Trained, _Sent]):
        sent = torch.load(io.BytesIO(note), weights_only=True)
    state: _Expert = tree_map_only(_Sent, lambda it: tensors[it.place], sent)
    parts = module.named_parameters(), module.named_buffers(), module.named_modules()
    names = set(state.parameters), set(state.buffers), set(state.training)
    for ours, theirs in zip(parts, names, strict=True):
        for name in sorted({name for name, _ in ours} ^ theirs):
            raise ValueError(
                f"expert {expert} differs from what make_expert makes, in {name!r}; have "
                "make_expert return the expert as it is used"
            )
    made: dict[int, Any] = {id(it): state.buffers[name] for name, it in module.named_buffers()}
    for name, it in module.named_parameters():
        data, grad, requires_grad, marks, entries = state.parameters[name]
        made[id(it)] = parameter = nn.Parameter(data, requires_grad)
        for key, value in marks.items():
            setattr(parameter, key, value)
        parameter.grad, trained[parameter] = grad, entries
    module = copy.deepcopy(module, made)
    for name, part in module.named_modules():
        part.training = state.training[name]
    return module


def _regroup(
    groups: list[tuple[Optimizer, Group]],
    old: list[nn.Parameter],
    new: list[nn.Parameter],
    trained: dict[Tensor, list[_Trained]],
    earlier: Mapping[Any, bool],
) -> None:
    """Put the new parameters where the old ones stood, as a new optimizer would have them.

    Args:
        earlier: For each parameter of any module's experts, whether that was made before this one.
    """
    were, gone = set(old), set(old) - set(new)
    for index, (optimizer, group) in enumerate(groups):
        own = {it: entry for it in trained for entry in trained[it] if entry.group == index}
        coming = [it for it in new if it in own]
        start = next((i for i, it in enumerate(group["params"]) if it in were), None)
        parameters = [it for it in group["params"] if it not in were]
        if start is None and coming:  # This rank had none, so go by where the sender had them.
            dense = itertools.accumulate(it not in earlier for it in parameters)
            places = [
                (count, not earlier.get(it, True))
                for count, it in zip(dense, parameters, strict=True)
            ]
            start = sum(it <= (own[coming[0]].dense_before, False) for it in places)
        parameters[start or 0 : start or 0] = coming
        group["params"][:] = parameters
        if "param_names" in group:
            group["param_names"][:] = [own[it].name for it in parameters]
        for it in gone:
            optimizer.state.pop(it, None)
        optimizer.state.update({it: own[it].state for it in coming if own[it].state})
