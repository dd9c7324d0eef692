"""Make what several ranks each hold a copy of equal: weights, and the random number generators."""

import zlib
from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from moempi.comm._group import Group
from moempi.comm.collectives._allgather import all_gather
from moempi.transformers._compat import follows_a_plan

_SHARED = "_moempi_shared"


class NewWeights:
    """The parameters that have been made or resized since the last ``share``.

    Those that no checkpoint gave, such as a new head or new tokens' embeddings, were drawn by each
    rank for itself. As under DDP, the first rank's count. Without gradients, those that have been
    written to are new as well. With them, that would be all of them after each optimizer step.
    """

    def __init__(self, model: nn.Module, tp_mesh: DeviceMesh) -> None:
        self._tp_mesh, self._found = tp_mesh, list(_new_parameters(model, "", False))

    def digest(self) -> int:
        forms = [(name, it.shape, it.dtype) for name, it, _ in self._found]
        return zlib.crc32(repr(forms).encode())

    def share(self) -> None:
        """Collective. On a GPU the transfers are only queued."""
        for _, parameter, planned in self._found:
            local, groups = parameter.data, []
            if isinstance(local, DTensor):
                mesh, placements, local = local.device_mesh, local.placements, local.to_local()
                groups = [mesh.get_group(i) for i, it in enumerate(placements) if it.is_replicate()]
            if not planned:
                groups.append(self._tp_mesh.get_group())
            for group in groups:
                _broadcast(local, group, self._tp_mesh.device_type)
            parameter.__dict__[_SHARED] = parameter.shape, _writes(parameter)


def _new_parameters(
    module: nn.Module, path: str, planned: bool
) -> Iterator[tuple[str, nn.Parameter, bool]]:
    """Each with whether a plan may have split it among the tensor-parallel ranks."""
    planned = planned or follows_a_plan(module)
    # This runs at each call of the model, and `named_parameters` is several times as slow.
    for name, parameter in module._parameters.items():
        if parameter is not None and _is_new(parameter):
            yield path + name, parameter, planned
    for name, child in module._modules.items():
        if child is not None:
            yield from _new_parameters(child, f"{path}{name}.", planned)


def _is_new(parameter: Tensor) -> bool:
    shape, writes = parameter.__dict__.get(_SHARED, (None, 0))
    return shape != parameter.shape or not (torch.is_grad_enabled() or writes == _writes(parameter))


def _writes(parameter: Tensor) -> int:
    return 0 if parameter.is_inference() else parameter._version


def _broadcast(tensor: Tensor, group: dist.ProcessGroup, device: str) -> None:
    if group.size() == 1 or not tensor.numel():
        return
    staged = tensor.to(device).contiguous()  # FSDP may keep it on the host.
    dist.broadcast(staged.view(-1).view(torch.uint8), group=group, group_src=0)
    if staged is not tensor:
        tensor.copy_(staged)


class Generators:
    """torch's default ones, for the host and for a device. The host holds the state of both."""

    def __init__(self, device: torch.device) -> None:
        self._all = [torch.default_generator]
        if device.type == "cuda":
            self._all.append(torch.cuda.default_generators[device.index])

    def digest(self) -> int:
        return zlib.crc32(np.concatenate([it.get_state().numpy() for it in self._all]).data)

    def share(self, group: Group) -> None:
        """Collective. Every rank gets the first one's states."""
        for generator in self._all:
            states = all_gather(generator.get_state().numpy()[None], group)
            generator.set_state(torch.from_numpy(states[0].copy()))
