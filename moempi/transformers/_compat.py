"""All that moempi uses of transformers beyond its ``EPImplementation`` hook. Tried with 5.27.1.

The hook sees one experts module at a time, and before its weights are read. So three steps of
``from_pretrained`` are wrapped, in which the whole model can be had. Other models pass through them
unchanged.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from transformers import core_model_loading as loading
from transformers import modeling_utils
from transformers.distributed.mixin import DistributedMixin
from transformers.distributed.sharding_utils import DtensorShardOperation, _dtensor_from_local_like
from transformers.integrations.moe import _grouped_linear as grouped_linear

__all__ = ["grouped_linear"]  # The matrix product of all experts, as their own `forward` calls it.


def after_spreading(hook: Callable[[Any], None]) -> None:
    """Call ``hook(model)`` once ``from_pretrained`` has sharded a model, still without weights."""
    original = DistributedMixin.maybe_distribute_model.__func__

    @functools.wraps(original)
    def wrapped(*args: Any, **options: Any) -> Any:
        model = original(*args, **options)
        hook(model)
        return model

    DistributedMixin.maybe_distribute_model = classmethod(wrapped)


def around_reading(
    context: Callable[[Any, Iterable[str], list[Any]], AbstractContextManager[None]],
) -> None:
    """Read each checkpoint within ``context(model, the checkpoint's keys, their conversions)``."""
    original = modeling_utils.convert_and_load_state_dict_in_model

    @functools.wraps(original)
    def wrapped(model: Any, state_dict: dict[str, Any], load_config: Any, **options: Any) -> Any:
        with context(model, state_dict, load_config.weight_mapping or []):
            return original(model, state_dict, load_config, **options)

    modeling_utils.convert_and_load_state_dict_in_model = wrapped


def around_initializing(context: Callable[[Any], AbstractContextManager[None]]) -> None:
    """Draw the weights that a checkpoint lacks within ``context(model)``."""
    original = modeling_utils.PreTrainedModel._initialize_missing_keys

    @functools.wraps(original)
    def wrapped(model: Any, *args: Any, **options: Any) -> Any:
        with context(model):
            return original(model, *args, **options)

    modeling_utils.PreTrainedModel._initialize_missing_keys = wrapped


def config_of(model: Any) -> Any:
    """The ``DistributedConfig`` by which this model has been spread, if it has."""
    return model.config.distributed_config if getattr(model, "_mesh_manager", None) else None


def tensor_parallel_mesh(model: Any) -> DeviceMesh:
    """The ranks that share this one's batch."""
    mesh: DeviceMesh = model._mesh_manager.get_mesh("tp")
    return mesh


def has_spread_experts(module: nn.Module) -> bool:
    """Whether its own parameters are those of this rank's experts."""
    return bool(getattr(module, "_is_expert_parallel", False))


def follows_a_plan(module: nn.Module) -> bool:
    """Whether a rule for tensor or expert parallelism applies to it, or to a parameter of its."""
    return "_is_hooked" in module.__dict__


def converted(model: Any, keys: Iterable[str], conversions: list[Any]) -> Iterator[tuple[str, Any]]:
    """The name of each of the model's tensors that is made of a checkpoint's, and its steps."""
    renamings = [it for it in conversions if isinstance(it, loading.WeightRenaming)]
    converters = [it for it in conversions if isinstance(it, loading.WeightConverter)]
    by_pattern = {pattern: it for it in converters for pattern in it.source_patterns}
    rules, tensors = (renamings, converters, model.base_model_prefix), model.state_dict()
    for key in keys if converters else ():
        first, pattern = loading.rename_source_key(key, *rules, tensors)
        if pattern is not None and first in tensors:
            targets = by_pattern[pattern].target_patterns
            names = {first.replace(targets[0], target) for target in targets}
            yield from ((name, by_pattern[pattern].operations) for name in names & tensors.keys())


def axes_changed(step: Any, ndim: int) -> set[int]:
    """Those along which a step of a conversion moves values, in a tensor with so many."""
    if isinstance(step, loading.Concatenate | loading.Chunk):
        return {step.dim % ndim}
    if isinstance(step, loading.Transpose):
        return {step.dim0 % ndim, step.dim1 % ndim}
    # A quantizer's steps are written for shards, and transformers reads a list's items one by one.
    if type(step).__module__ != loading.__name__ or isinstance(step, loading.MergeModulelist):
        return set()
    return set(range(ndim))


def shard_like(whole: Tensor, like: DTensor) -> DTensor:
    """This rank's part, as transformers reads it from a checkpoint that needs no conversion."""
    part = DtensorShardOperation(like).shard_tensor(whole)
    sharded: DTensor = _dtensor_from_local_like(part.clone(), like)
    return sharded


def to_be_drawn(model: Any) -> list[Tensor]:
    """The parameters that were not read, and are not about to be tied to one that was."""
    return [it for it in model.parameters() if not getattr(it, "_is_hf_initialized", False)]


def mark_loaded(parameter: nn.Parameter) -> nn.Parameter:
    """Otherwise transformers would initialize it."""
    parameter.__dict__["_is_hf_initialized"] = True
    return parameter
