"""The gate and the expert-parallel layer under PyTorch's autograd."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("moempi.torch needs PyTorch: pip install 'moempi[torch]'")
    raise

from moempi.torch._combine import combine, start_combine
from moempi.torch._dispatch import dispatch, start_dispatch
from moempi.torch._distributed import group_of, init_process_group
from moempi.torch._gate import topk_gate
from moempi.torch._gradients import average_gradients
from moempi.torch._join import join
from moempi.torch._module import MoE

__all__ = [
    "MoE",
    "average_gradients",
    "combine",
    "dispatch",
    "group_of",
    "init_process_group",
    "join",
    "start_combine",
    "start_dispatch",
    "topk_gate",
]
