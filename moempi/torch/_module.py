"""A Mixture-of-Experts layer as a module."""

import copy
import itertools
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from moempi.devices._arguments import as_int
from moempi.ops._counting import number_count
from moempi.parallel._batch import Batch
from moempi.parallel._layer import ExpertParallel
from moempi.torch._combine import combine
from moempi.torch._dispatch import dispatch
from moempi.torch._gate import topk_gate
from moempi.torch._ranks import add_up, check_tensor, eager, errors_shared, state_of_layer
from moempi.torch._replicas import copy_from_first_rank, describe_tensors, seeded

_GATE_OPTIONS = ("score", "normalize", "num_groups", "topk_groups", "scaling")
_DISPATCH_OPTIONS = ("capacity", "drop", "fp8")
_OPTIONS = (*_GATE_OPTIONS, "bias", *_DISPATCH_OPTIONS)


class MoE(nn.Module):
    """A linear router on every rank, and each expert on one. Making and calling it are collective.

    The router, the bias and the shared expert start as rank 0's. Each expert is made under a seed
    of its own, which follows from rank 0's generator and its id. So ``torch.manual_seed`` gives the
    same model on any number of ranks.

    Args:
        ep: The layer. Several modules may share one.
        hidden_size: H.
        k: Experts for each token.
        make_expert: Given a local expert's global id, returns a module from ``[n, H]`` to
            ``[n, H]``. In grad mode n may be 0.
        shared_expert: A module that every rank has, whose result is added for every token.
        options: Those of ``topk_gate``, and ``capacity``, ``drop`` and ``fp8``.

    Attributes:
        router: A linear map from H to E, with no bias.
        experts: This rank's experts, under their global ids as strings.
        bias: A buffer with the gate's ``bias``, or None.
        aux_loss: The last call's balancing loss, ``E * sum(f * p)``. ``f`` is each expert's share
            of all ranks' slots, before drops. ``p`` is its share of each token's scores, summed
            over this rank's tokens and divided by the mean number of tokens on a rank. The mean of
            this loss over the ranks is that of one process with all tokens, and 1 at an even load.
    """

    bias: Tensor | None

    def __init__(
        self,
        ep: ExpertParallel,
        hidden_size: int,
        k: int,
        make_expert: Callable[[int], nn.Module],
        *,
        shared_expert: nn.Module | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        state = state_of_layer(ep)
        with errors_shared(state, "MoE"):
            self.ep, self.k = ep, k
            self.hidden_size = as_int("hidden_size", hidden_size, 1)
            self._set_options(options)
            self.router = nn.Linear(self.hidden_size, ep.num_experts, bias=False)
            if shared_expert is not None:
                _check_module("shared_expert is", shared_expert)
            self.shared_expert = shared_expert
            self.aux_loss = torch.zeros(())

            replicated = [*self.named_parameters(), *self.named_buffers()]
            signature = {"hidden_size": self.hidden_size, "k": str(k)}
            signature["gate_setting"] = str(self._gate_options)
            signature["replicated_state"] = describe_tensors(replicated)
            drawn = int(torch.randint(2**62, (), device="cpu"))
            (seed,) = add_up(state, "MoE", [drawn * (state.rank == 0)], signature).tolist()
            for _, tensor in replicated:
                if not tensor.is_meta:
                    copy_from_first_rank(state, "MoE", tensor)

            self.experts = nn.ModuleDict()
            for expert in ep.local_experts:
                with seeded(seed + expert):
                    module = make_expert(expert)
                _check_module(f"make_expert({expert}) returned an object", module)
                self.experts[str(expert)] = module
            add_up(state, "MoE", [])

    def _set_options(self, options: dict[str, Any]) -> None:
        for name in options:
            if name not in _OPTIONS:
                raise TypeError(f"{name} is no option of MoE; pass any of {', '.join(_OPTIONS)}")
        self._gate_options = {name: options[name] for name in _GATE_OPTIONS if name in options}
        self._dispatch_options = {it: options[it] for it in _DISPATCH_OPTIONS if it in options}
        bias = options.get("bias")
        if bias is not None:
            check_tensor("bias", bias)
        self.register_buffer("bias", None if bias is None else bias.detach().clone())
        # The gate's own checks, so that a mistake shows where it was made.
        logits = torch.empty((0, self.ep.num_experts), device="cpu")
        like_bias = None if bias is None else torch.empty_like(bias, device="cpu")
        topk_gate(logits, self.k, bias=like_bias, **self._gate_options)

    @eager
    def forward(self, x: Tensor) -> Tensor:
        """The layer's output for ``[..., H]`` tokens, in their shape and dtype."""
        with errors_shared(state_of_layer(self.ep), "MoE"):
            check_tensor("x", x)
            if x.shape[-1:] != (self.hidden_size,):
                raise ValueError(f"x has shape {tuple(x.shape)}; pass [..., {self.hidden_size}]")
            tokens = x.reshape(-1, self.hidden_size)
            # Rounding the logits would change the choice of experts.
            with torch.autocast(x.device.type, enabled=False):
                logits = self.router(tokens.to(self.router.weight.dtype))
            ids, weights, scores = topk_gate(logits, self.k, bias=self.bias, **self._gate_options)
            self.aux_loss = self._balancing_loss(ids, scores)
            shared = None
            if self.shared_expert is not None:
                shared = _run("shared_expert", self.shared_expert, tokens)
            batch = dispatch(self.ep, tokens, ids, weights, **self._dispatch_options)
            out = combine(self.ep, self._run_experts(batch), batch)
        return (out if shared is None else out + shared).view(x.shape)

    def _balancing_loss(self, ids: Tensor, scores: Tensor) -> Tensor:
        state, experts = state_of_layer(self.ep), self.ep.num_experts
        mine = number_count(ids, experts).cpu().numpy()
        load = add_up(state, "MoE.forward", mine, {"number_of_experts": experts})
        slots = max(int(load.sum()), 1)
        tokens_a_rank = slots / ids.shape[1] / state.size
        factors = torch.from_numpy(load * (experts / slots / tokens_a_rank)).to(scores)
        if self._gate_options.get("score") == "sigmoid":
            scores = scores / scores.sum(-1, keepdim=True).clamp_min(1e-20)
        return (scores.sum(0) * factors).sum()

    def _run_experts(self, batch: Batch) -> Tensor:
        # One split has one backward step, where each slice would fill a tensor of all the rows.
        padding = np.diff(batch.offsets) - batch.counts
        sizes = list(itertools.chain(*zip(batch.counts.tolist(), padding.tolist(), strict=True)))
        if not sizes:
            rows: Tensor = batch.x
            return rows
        pieces = list(batch.x.split(sizes))
        for index, expert in enumerate(self.ep.local_experts):
            # An expert with no rows still runs in grad mode, so that its gradients are zeros.
            if sizes[2 * index] or torch.is_grad_enabled():
                module = self.experts[str(expert)]
                pieces[2 * index] = _run(f"expert {expert}", module, pieces[2 * index])
        return torch.cat(pieces)

    def extra_repr(self) -> str:
        options = {"k": self.k} | self._gate_options | self._dispatch_options
        return ", ".join([repr(self.ep), *(f"{name}={it!r}" for name, it in options.items())])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy has its own weights and the same ``ep``."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        memo[id(self.ep)] = self.ep
        twin.__dict__ = copy.deepcopy(self.__dict__ | {"aux_loss": self.aux_loss.detach()}, memo)
        return twin


def _check_module(what: str, module: object) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"{what} of type {type(module).__name__}; it must be a torch.nn.Module")


def _run(name: str, module: nn.Module, rows: Tensor) -> Tensor:
    """A module's result in its input's dtype, which is all that a rank with no experts can know."""
    out = module(rows)
    if not isinstance(out, Tensor):
        raise TypeError(f"{name} returned a {type(out).__name__}; it must return a tensor")
    if out.shape != rows.shape:
        raise ValueError(
            f"{name} returned shape {tuple(out.shape)}; it must keep its input's, which is "
            f"{tuple(rows.shape)}"
        )
    return out.to(rows.dtype)
