"""Generation in which ranks run a model different numbers of times."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from moempi.comm._join import joined
from moempi.torch._module import MoE
from moempi.torch._ranks import state_of_layer

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


@contextlib.contextmanager
def join(model: nn.Module) -> Iterator[None]:
    """Let each rank run ``model`` as often as it needs, and then serve those that need more.

    A rank that has left the block runs each ``MoE`` on no tokens whenever the others run it, until
    all have left. Gradients are off throughout.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; pass a torch.nn.Module")
    layers = [module for module in model.modules() if isinstance(module, MoE)]
    states = {state_of_layer(layer.ep) for layer in layers}
    if len(states) != 1:
        found = f"MoE layers on {len(states)} groups" if states else "no MoE"
        raise ValueError(f"the model has {found}; pass one whose MoE layers share a group")

    def announce(layer: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        dtype = getattr(args[0] if args else kwargs.get("x"), "dtype", None)
        step(numbers[layer] * len(_DTYPES) + (_DTYPES.index(dtype) if dtype in _DTYPES else 0))

    def idle(number: int) -> None:
        layer, dtype = layers[number // len(_DTYPES)], _DTYPES[number % len(_DTYPES)]
        device = next(layer.parameters(), torch.empty(0)).device
        layer(torch.empty((0, layer.hidden_size), dtype=dtype, device=device))

    numbers: dict[nn.Module, int] = {layer: index for index, layer in enumerate(layers)}
    with (
        torch.no_grad(),
        joined(states.pop(), idle, exact=True) as step,
        contextlib.ExitStack() as hooks,
    ):
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(announce, with_kwargs=True))
        yield
