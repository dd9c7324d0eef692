"""What ``moempi.torch`` needs of torch that is private, or that only some releases have.

Each was tried on torch 2.11 and 2.13.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._library.custom_ops import CustomOpDef


def host_op(name: str) -> Callable[[Callable[..., Any]], CustomOpDef]:
    """``custom_op`` for a call that needs the host, so that no CUDA graph may hold it.

    Before torch 2.8, which has the tag, a host tensor among its inputs rules the whole graph out.
    """
    tags: Any = {"tags": [torch.Tag.cudagraph_unsafe]} if torch.__version__ >= "2.8" else {}
    return lambda function: torch.library.custom_op(name, function, mutates_args=(), **tags)


def has_hooks(module: nn.Module) -> bool:
    """Whether calling a module does more than its class's ``forward``."""
    forward = module._forward_pre_hooks or module._forward_hooks or "forward" in vars(module)
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)
