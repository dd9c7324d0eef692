"""Make a ``MoE``'s separate experts, each under a seed of its own."""

import copy
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import nn

from moempi.torch import _start
from moempi.torch._experts import check_module
from moempi.torch._moving import note_as_made


class Maker(NamedTuple):
    """The user's ``make_expert``, which may be a module itself."""

    function: Callable[[int], nn.Module]
    deferred: bool
    """Whether the ``MoE`` was made on the meta device."""
    for_copy: bool = False
    """Whether this is a deep copy's. The function may hand out one module twice."""

    def __deepcopy__(self, memo: object) -> Self:
        return self._replace(for_copy=True)

    def make(self, expert: int, seed: int) -> nn.Module:
        cuda_is_up: Callable[[], bool] = torch.cuda.is_initialized
        was_up = cuda_is_up()
        with _start.seeded(seed + expert):
            module = self.function(expert)
        check_module(f"make_expert({expert}) returned an object", module)
        if cuda_is_up() != was_up:  # Its generator had no seed of ours yet.
            return self.make(expert, seed)
        note_as_made(module)
        return copy.deepcopy(module) if self.for_copy else module

    def restart(self, module: nn.Module, expert: int, seed: int) -> None:
        """Give an expert the values that it would have been made with."""
        fresh = _start.tensors_of(self.make(expert, seed)) if self.deferred else []
        ours = dict(_start.tensors_of(module))
        if fresh and not any(it.is_meta or it is ours.get(name) for name, it in fresh):
            for tensor, (_, value) in zip(ours.values(), fresh, strict=True):
                tensor.copy_(value)
        else:
            with _start.seeded(seed + expert):
                _start.reset(f"expert {expert}", module)
