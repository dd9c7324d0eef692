"""Refuse DDP and FSDP round the experts: they take what differs between ranks for copies."""

from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

FSDP_REMEDY = (
    "fully_shard has sharded a MoE's experts, which differ between ranks, and so has lost some. "
    "Build the model again, and pass ignored_params=moempi.torch.expert_parameters(model)"
)
_DDP_REMEDY = (
    "DistributedDataParallel has overwritten a MoE's experts, which differ between ranks. Build "
    "the model again, and before wrapping it call DistributedDataParallel."
    "_set_params_and_buffers_to_ignore_for_model(model, names) with the names in "
    "moempi.torch.expert_parameters(model).values(), and those of the experts' buffers"
)


def check_ddp(ddp: Any, experts: nn.Module) -> None:
    checked = vars(ddp).setdefault("_moempi_checked", [])
    if experts not in checked:
        managed = {*ddp._module_parameters, *ddp.modules_buffers}
        if not managed.isdisjoint([*experts.parameters(), *experts.buffers()]):
            raise RuntimeError(_DDP_REMEDY)
        checked.append(experts)


def check_wrappers(experts: nn.Module) -> None:
    """In a forward pass."""
    if (ddp := DistributedDataParallel._active_ddp_module) is not None:
        check_ddp(ddp, experts)
    if _under_fsdp(experts):
        raise RuntimeError(FSDP_REMEDY)


def left_alone(experts: nn.Module) -> bool:
    """Whether ``check_wrappers`` is sure to pass, in terms that ``torch.compile`` can trace."""
    in_ddp = DistributedDataParallel._active_ddp_module is not None
    if in_ddp and not all(getattr(it, "_ddp_ignored", False) for it in experts.parameters()):
        return False
    return not _under_fsdp(experts)


def _under_fsdp(experts: nn.Module) -> bool:
    """One expert shows it. FSDP marks any module with buffers, even if it leaves it alone."""
    for module in experts.modules():
        if module._parameters and not list(module.buffers()):
            return getattr(module, "_is_fsdp_managed_module", False)
    return False
