"""What ``moempi.torch`` needs of torch that is private, or that only some releases have.

Each was tried on torch 2.11 and 2.13.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._library.custom_ops import CustomOpDef
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils._python_dispatch import _disable_current_modes

MODULE_TABLES = ("_parameters", "_buffers", "_modules", "_compiled_call_impl")
"""Where a module keeps its tensors, its children and its compiled call."""
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
"""Where a tensor keeps its hooks."""


def host_op(name: str) -> Callable[[Callable[..., Any]], CustomOpDef]:
    """``custom_op`` for a call that needs the host, so that no CUDA graph may hold it.

    Before torch 2.8, which has the tag, a host tensor among its inputs rules the whole graph out.
    """
    tags: Any = {"tags": [torch.Tag.cudagraph_unsafe]} if torch.__version__ >= "2.8" else {}
    return lambda function: torch.library.custom_op(name, function, mutates_args=(), **tags)


def allow_recompilation() -> None:
    """Raise ``torch.compile``'s limits by one, for a change of shapes that is not the user's."""
    config: Any = torch._dynamo.config
    config.cache_size_limit += 1
    config.accumulated_cache_size_limit += 1


def has_hooks(module: nn.Module) -> bool:
    """Whether calling a module does more than its class's ``forward``."""
    forward = module._forward_pre_hooks or module._forward_hooks or "forward" in vars(module)
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


def backward_pass() -> int | None:
    """The number of the one that this thread is in."""
    number = torch._C._current_graph_task_id()
    return None if number == -1 else number


def after_backward(callback: Callable[[], None]) -> None:
    """Call a function when this backward pass is done. If that raises, the function is dropped."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def inside_autograd_function() -> bool:
    """Whether gradients are off for its ``forward``, as under reentrant checkpointing."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def unobserved() -> contextlib.AbstractContextManager[Any]:
    """Hide a block's operators from dispatch modes, such as selective checkpointing's."""
    return _disable_current_modes()


def active_ddp() -> DistributedDataParallel | None:
    """The one whose forward pass this is."""
    return DistributedDataParallel._active_ddp_module


def managed_by(ddp: DistributedDataParallel) -> list[Tensor]:
    """The parameters and buffers that it has not been told to ignore."""
    return [*ddp._module_parameters, *ddp.modules_buffers]


def under_fsdp(module: nn.Module) -> bool:
    """One part shows it. FSDP marks any module with buffers, even if it leaves it alone."""
    for part in module.modules():
        if part._parameters and not list(part.buffers()):
            return getattr(part, "_is_fsdp_managed_module", False)
    return False


def on_new_optimizer(callback: Callable[[Optimizer], None]) -> None:
    """Call a function with each optimizer that is made. torch's global hooks see only steps."""
    make = Optimizer.__init__

    @functools.wraps(make)
    def make_and_tell(self: Optimizer, *args: Any, **kwargs: Any) -> None:
        make(self, *args, **kwargs)
        callback(self)

    Optimizer.__init__ = make_and_tell  # type: ignore[method-assign]


def before_clipping(callback: Callable[[list[Tensor]], None]) -> None:
    """Call a function with the parameters of torch's ``clip_grad_norm_``, however it is imported.

    ``clip_grads_with_norm_``, whose norm is the caller's, is left alone.
    """
    module: Any = torch.nn.utils.clip_grad
    clip = module._clip_grads_with_norm_

    @functools.wraps(clip)
    def tell_and_clip(parameters: list[Tensor], *args: Any, **kwargs: Any) -> None:
        callback(parameters)
        clip(parameters, *args, **kwargs)

    module._clip_grads_with_norm_ = tell_and_clip
