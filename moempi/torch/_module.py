"""A Mixture-of-Experts layer as a module."""

import copy
import math
import numbers
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from moempi.comm._group import GroupLike, state_of
from moempi.devices._arguments import as_int
from moempi.ops._gate import DEFAULTS
from moempi.parallel import Batch, ExpertParallel
from moempi.torch import _start
from moempi.torch._dispatch import SUMMABLE, Request
from moempi.torch._experts import SeparateExperts, check_module, like_rows, name_for
from moempi.torch._gate import topk_gate
from moempi.torch._grouped import GroupedSwiGLU, holder_of
from moempi.torch._losses import Routed
from moempi.torch._pipeline import round_trip
from moempi.torch._ranks import (
    add_up,
    check_tensor,
    eager,
    errors_shared,
    members_among,
    recomputing,
    state_of_layer,
)
from moempi.torch._rebalance import Optimizers, rebalance, register
from moempi.torch._router import logits_of
from moempi.torch._wrappers import check_wrappers, left_alone

_GATE_OPTIONS = tuple(name for name in DEFAULTS if name != "bias")
_DISPATCH_OPTIONS = ("capacity", "drop", "fp8")
_OPTIONS = (*_GATE_OPTIONS, "bias", *_DISPATCH_OPTIONS)

_twins: weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[nn.Module]] = (
    weakref.WeakKeyDictionary()
)
"""The deep copies of each module."""


class MoE(nn.Module):
    """A router on every rank, and each expert on one. Making and calling it are collective.

    The router, the bias and the shared expert start as rank 0's. Each expert is made under a seed
    of its own, which follows from rank 0's generator and its id. So ``torch.manual_seed`` gives the
    same model on any number of ranks.

    Args:
        ep: The layer. Several modules may share one.
        hidden_size: H.
        k: Experts for each token.
        make_expert: Given a local expert's global id, returns a module from ``[n, H]`` to
            ``[n, H]``. In grad mode n may be 0. It is kept, for ``rebalance``.
        experts: In place of ``make_expert``, one module from a batch to its ``[R, H]`` rows.
        router: A module from ``[T, H]`` tokens to ``[T, E]`` logits; by default a linear map with
            no bias. It runs in float32 at least.
        shared_expert: A module that every rank has, whose result is added for every token.
        chunks: Into how many parts to cut the tokens, so that one travels while another computes.
        options: Those of ``topk_gate``, and ``capacity``, ``drop`` and ``fp8``.

    Attributes:
        experts: This rank's experts. Those of ``make_expert`` are under their ids as strings.
        bias: A buffer with the gate's ``bias``, which no cast takes below float32, or None.
        aux_loss: The last call's balancing loss, ``E * sum(f * p)``. ``f`` is each expert's share
            of all ranks' slots, before drops. ``p`` is its share of each token's scores, summed
            over this rank's tokens and divided by the mean number of tokens on a rank. The mean of
            this loss over the ranks is that of one process with all tokens, and 1 at an even load.
    """

    bias: Tensor | None
    experts: nn.Module

    def __init__(
        self,
        ep: ExpertParallel,
        hidden_size: int,
        k: int,
        make_expert: Callable[[int], nn.Module] | None = None,
        *,
        experts: nn.Module | None = None,
        router: nn.Module | None = None,
        shared_expert: nn.Module | None = None,
        chunks: int = 1,
        **options: Any,
    ) -> None:
        super().__init__()
        state = state_of_layer(ep)
        with errors_shared(state, "MoE"):
            self.ep, self.k = ep, k
            self.hidden_size = as_int("hidden_size", hidden_size, 1)
            self._chunks = as_int("chunks", chunks, 1)
            self._set_options(options)
            given = {"experts": experts, "router": router, "shared_expert": shared_expert}
            _check_modules(ep, make_expert, given)
            if router is None:
                router = nn.Linear(self.hidden_size, ep.num_experts, bias=False)
            self.router = router
            self.shared_expert = shared_expert
            self._forget()

            # A model on the meta device starts in reset_parameters, from the same generator.
            deferred = any(it.is_meta for it in self.parameters())
            with torch.random.fork_rng([], enabled=deferred):
                seed = self._start_replicas("MoE", _start.tensors_of(self))
            self._make_expert, self._seed, self._deferred = _Kept(make_expert), seed, deferred
            if make_expert is not None:
                made = {str(it): _make(make_expert, it, seed) for it in ep.local_experts}
                self.experts = SeparateExperts(made)
            elif experts is not None:
                self.add_module(name := name_for(experts, ep.local_experts), experts)
                if name != "experts":
                    vars(self)["experts"] = experts
            add_up(state, "MoE", [])
        register(self.experts)
        if k == 1 and self._gate_options.get("normalize", True):
            warnings.warn(
                "with k=1, normalized weights are all equal, so the router learns nothing from the "
                "output; pass normalize=False",
                stacklevel=2,
            )

    def _set_options(self, options: dict[str, Any]) -> None:
        for name in options:
            if name not in _OPTIONS:
                raise TypeError(f"{name} is no option of MoE; pass any of {', '.join(_OPTIONS)}")
        self._gate_options = {name: options[name] for name in _GATE_OPTIONS if name in options}
        self._dispatch_options = {it: options[it] for it in _DISPATCH_OPTIONS if it in options}
        if self._chunks > 1 and options.get("capacity") is not None:
            raise ValueError(
                "capacity limits a whole batch, of which each of the chunks sees only a part; "
                "pass one of the two"
            )
        bias = options.get("bias")
        if bias is not None:
            check_tensor("bias", bias)
        # The gate's own checks, so that a mistake shows where it was made.
        logits = torch.empty((0, self.ep.num_experts), device="cpu")
        like_bias = None if bias is None else torch.empty_like(bias, device="cpu")
        topk_gate(logits, self.k, bias=like_bias, **self._gate_options)
        self.register_buffer("bias", None if bias is None else _widened(bias.detach().clone()))
        self._first_bias = None if bias is None or bias.is_meta else bias.tolist()

    def _forget(self) -> None:
        self.aux_loss = torch.zeros((), device="cpu")
        self._routed: Routed | None = None
        self._load = torch.zeros(self.ep.num_experts, dtype=torch.int64, device="cpu")
        """All ranks' slots in training mode, since the bias last changed."""
        self._rows = self._load.clone()
        """Those that the experts have kept, in any mode, since the last ``rebalance``."""
        self._bias_is_new = False
        self._averaged = False
        """Whether no gradient can have been added since ``average_gradients``."""
        self._has_trained = False

    def _start_replicas(self, operation: str, replicated: list[tuple[str, Tensor]]) -> int:
        """Copy some tensors from rank 0, and return its seed for the experts."""
        state = state_of_layer(self.ep)
        signature = {"hidden_size": self.hidden_size, "k": str(self.k), "chunks": self._chunks}
        signature["gate_setting"] = str(self._gate_options)
        signature["replicated_state"] = _start.describe_tensors(replicated)
        drawn = _start.draw_seed()
        seed: int = add_up(state, operation, [drawn * (state.rank == 0)], signature).item()
        for _, tensor in replicated:
            if not tensor.is_meta:
                _start.copy_from_first_rank(state, operation, tensor)
        return seed

    @eager
    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Collective: start as the constructor would from the generator's present state.

        This is for a module that was made on the meta device, after ``to_empty``. ``experts``,
        ``router`` and ``shared_expert`` are taken to have been made in that order.
        """
        state, operation, experts = state_of_layer(self.ep), "reset_parameters", self.experts
        dense = {"router": self.router, "shared_expert": self.shared_expert}
        if type(self.router) is nn.Linear and self.router.bias is None:  # The constructor's own.
            dense["router"] = dense.pop("router")
        modules = {name: module for name, module in dense.items() if module is not None}
        with errors_shared(state, operation), _start.unsharded(modules.values()):
            if isinstance(experts, GroupedSwiGLU):
                experts.reset_parameters()
            for name, module in modules.items():
                _start.reset(name, module)
            tensors = [it for module in modules.values() for it in _start.tensors_of(module)]
            if self.bias is not None:
                self.bias.copy_(self.bias.new_tensor(self._first_bias or 0))
                tensors.append(("bias", self.bias))
            self._seed = seed = self._start_replicas(operation, tensors)
            if isinstance(experts, SeparateExperts):
                make_expert = self._make_expert.function if self._deferred else None
                for name, expert in experts.items():
                    _restart(expert, int(name), seed, make_expert)
            elif self.ep.local_experts and not isinstance(experts, GroupedSwiGLU):
                with _start.seeded(seed + self.ep.local_experts[0]):
                    _start.reset("experts", experts)
            self._forget()
            add_up(state, operation, [])

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """The layer's output for ``[..., H]`` tokens, in their shape and dtype.

        Args:
            mask: ``[...]`` bool or integer, False or 0 at padding. That goes to no expert, adds to
                no load or loss, and gets an output of zero.
        """
        if torch.compiler.is_compiling() and self._traceable(x):
            out, routed = self._compute(x, mask)
            self._record(routed, routed.balancing_loss())
            return out
        return self._eager_forward(x, mask)

    def _traceable(self, x: object) -> bool:
        if isinstance(self.experts, SeparateExperts) or not isinstance(x, Tensor):
            return False
        return x.dtype in SUMMABLE and (
            state_of_layer(self.ep).size == 1 or left_alone(self.experts)
        )

    @eager
    def _eager_forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        state, again = state_of_layer(self.ep), recomputing()
        with errors_shared(state, "MoE"):
            if state.size > 1:
                check_wrappers(self.experts)
            if again and self._bias_is_new:
                raise RuntimeError(
                    "update_bias has changed the routes that activation checkpointing must repeat; "
                    "call it after the backward pass"
                )
            out, routed = self._compute(x, mask)
        aux_loss = routed.balancing_loss()  # Checkpointing needs the same steps both times.
        if not again:
            self._record(routed, aux_loss)
            return out
        self._averaged = False
        if aux_loss.requires_grad and self.training and not self.aux_loss.requires_grad:
            warnings.warn(
                "under reentrant checkpointing, aux_loss and z_loss have no gradient; pass "
                "use_reentrant=False",
                stacklevel=1,
            )
        return out

    def _compute(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Routed]:
        _check_inputs(x, mask, self.hidden_size)
        tokens = x.reshape(-1, self.hidden_size)
        padding = None if mask is None else (mask == 0).reshape(-1, 1)
        if padding is not None:  # It may hold NaN, which would reach the weights' gradients.
            tokens = tokens.masked_fill(padding, 0)
        logits = logits_of(self.router, tokens, self.ep.num_experts)
        ids, weights, scores = topk_gate(logits, self.k, bias=self.bias, **self._gate_options)
        if padding is not None:
            ids = ids.masked_fill(padding, -1)

        options = dict(self._dispatch_options)
        request = Request(self.ep, tokens, ids, weights, options.pop("fp8", False), options)
        shared = None if self.shared_expert is None else lambda: self._run_shared(tokens)
        out, load = round_trip(request, self._run_experts, shared, self._chunks)
        if padding is not None and shared is not None:
            out = out.masked_fill(padding, 0)
        sigmoid, ranks = self._gate_options.get("score") == "sigmoid", state_of_layer(self.ep).size
        # To autograd this is no view, which would lose FSDP's hook when it is written to.
        out = torch.ops.aten._unsafe_view(out, x.shape)
        return out, Routed(logits, scores, padding, load, ids.shape[1], ranks, sigmoid)

    def _run_experts(self, batch: Batch) -> Tensor:
        return like_rows("experts", self.experts(batch), batch.x)

    def _run_shared(self, tokens: Tensor) -> Tensor:
        module: Any = self.shared_expert
        # It may write to its input, which the router has saved and the dispatch may be reading.
        return like_rows("shared_expert", module(tokens.clone()), tokens)

    def _record(self, routed: Routed, aux_loss: Tensor) -> None:
        vars(self)["aux_loss"], vars(self)["_routed"] = aux_loss, routed
        vars(self)["_bias_is_new"] = False
        if torch.is_grad_enabled():
            vars(self)["_averaged"] = False
        capacity = self._dispatch_options.get("capacity")
        rows = routed.load if capacity is None else routed.load.clamp(max=capacity)
        vars(self)["_rows"] = self._rows + rows
        if self.training:
            vars(self)["_load"] = self._load + routed.load

    @property
    def z_loss(self) -> Tensor:
        """The last call's ``logsumexp(logits) ** 2``, averaged over tokens like ``aux_loss``."""
        return torch.zeros((), device="cpu") if self._routed is None else self._routed.z_loss()

    @eager
    @torch.no_grad()
    def update_bias(self, rate: float, group: GroupLike = None) -> None:
        """Collective: lower each busy expert's bias by ``rate``, and raise each idle one's.

        An expert is busy if, in training mode and since the last update, it got more slots than
        the mean. Call this after the backward pass.

        Args:
            group: As for ``average_gradients``: all ranks that train the model.
        """
        own, state = state_of_layer(self.ep), state_of(group)
        with errors_shared(state, "update_bias"):
            members_among(own, state, "this MoE")
            if self.bias is None:
                raise ValueError("the MoE has no bias; make it with bias=torch.zeros(num_experts)")
            if isinstance(rate, bool) or not isinstance(rate, numbers.Real):
                raise TypeError(f"rate is of type {type(rate).__name__}; pass a number")
            if not 0 <= float(rate) < math.inf:
                raise ValueError(f"rate is {rate}; pass a finite number from 0 up")
            signature = {"number_of_experts": self.ep.num_experts, "rate": float(rate)}
            load = add_up(state, "update_bias", self._load.numpy() * (own.rank == 0), signature)
        self.bias = _widened(self.bias)
        signs = torch.from_numpy(np.sign(load.sum() - load * len(load)))
        self.bias.add_(signs.to(self.bias), alpha=float(rate))
        self._load, self._bias_is_new = torch.zeros_like(self._load), True

    @eager
    def rebalance(self, optimizer: Optimizers = None, *, spare_slots: int = 0) -> None:
        """Collective: place the experts by this module's load since the last time, and move them.

        If any moves, the module gets a new ``ep``. After an error it is as it was. Call this
        between steps.

        Args:
            optimizer: The one that trains the experts, or a list of them. Its parameters and its
                state follow the experts.
            spare_slots: As for ``balance_experts``. With 0, experts lose any copies.
        """

        def make(expert: int) -> nn.Module:
            function = self._make_expert.function
            return holder_of() if function is None else _make(function, expert, self._seed)

        old, parameters = self.ep, set[Tensor](self.parameters())
        given = old, self.experts, parameters, make, self._rows, optimizer, spare_slots
        with torch.inference_mode(any(map(Tensor.is_inference, parameters))), torch.no_grad():
            self.ep = rebalance(*given, self._averaged)
            self._rows = torch.zeros_like(self._rows)
        if self.ep is old or not self._has_trained:
            return
        if optimizer is None:
            warnings.warn(
                "experts have moved without their optimizer, so it will not train those that "
                "arrived, and copies will drift apart; pass it, or [] if there is none",
                stacklevel=1,
            )
        if _twins.get(self):
            warnings.warn(
                "a deep copy of this MoE keeps the old placement, so pairing their parameters by "
                "position, as AveragedModel does, now mixes experts up; make that copy anew",
                stacklevel=1,
            )

    def extra_repr(self) -> str:
        options = {"k": self.k} | self._gate_options | self._dispatch_options
        options |= {"chunks": self._chunks} if self._chunks > 1 else {}
        return ", ".join([repr(self.ep), *(f"{name}={it!r}" for name, it in options.items())])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        bias = self.bias
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if bias is not None and self.bias is not None and self.bias.itemsize < 4:
            self.bias = bias.to(self.bias.device, torch.float32)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy has its own weights, the same ``ep``, and no part in the last call's graph."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        routed = None if self._routed is None else self._routed.detached()
        state = self.__dict__ | {"aux_loss": self.aux_loss.detach(), "_routed": routed}
        twin.__dict__ = copy.deepcopy(state | {"_compiled_call_impl": None}, memo)
        register(twin.experts)
        _twins.setdefault(self, weakref.WeakSet()).add(twin)
        return twin


class _Kept(NamedTuple):
    """A function that copies of its module share. It may be a module itself."""

    function: Callable[[int], nn.Module] | None

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _check_modules(ep: ExpertParallel, make_expert: object, given: dict[str, Any]) -> None:
    if isinstance(make_expert, GroupedSwiGLU):
        raise TypeError("make_expert is a GroupedSwiGLU; pass it as experts=")
    if (make_expert is None) == (given["experts"] is None):
        raise TypeError("pass one of make_expert and experts")
    for name, module in given.items():
        if module is not None:
            check_module(f"{name} is", module)
    if isinstance(given["experts"], GroupedSwiGLU) and given["experts"].ep is not ep:
        raise ValueError("experts was made for another ExpertParallel; pass the same ep to both")


def _check_inputs(x: Tensor, mask: Tensor | None, width: int) -> None:
    check_tensor("x", x)
    if x.shape[-1:] != (width,):
        raise ValueError(f"x has shape {tuple(x.shape)}; pass [..., {width}]")
    if mask is not None:
        check_tensor("mask", mask)
        if mask.is_floating_point() or mask.is_complex():  # In an additive mask, 0 is no padding.
            raise TypeError(f"mask has dtype {mask.dtype}; pass bool, with False at padding")
        if mask.shape != x.shape[:-1]:
            raise ValueError(f"mask has shape {tuple(mask.shape)}; pass {tuple(x.shape[:-1])}")


def _widened(bias: Tensor) -> Tensor:
    return bias.to(torch.promote_types(bias.dtype, torch.float32))


def _make(make_expert: Callable[[int], nn.Module], expert: int, seed: int) -> nn.Module:
    cuda_is_up: Callable[[], bool] = torch.cuda.is_initialized
    was_up = cuda_is_up()
    with _start.seeded(seed + expert):
        module = make_expert(expert)
    check_module(f"make_expert({expert}) returned an object", module)
    # If this was what started CUDA, its generator had no seed of ours yet.
    return module if cuda_is_up() == was_up else _make(make_expert, expert, seed)


def _restart(
    module: nn.Module, expert: int, seed: int, make_expert: Callable[[int], nn.Module] | None
) -> None:
    fresh = [] if make_expert is None else _start.tensors_of(_make(make_expert, expert, seed))
    ours = dict(_start.tensors_of(module))
    if fresh and not any(it.is_meta or it is ours.get(name) for name, it in fresh):
        for tensor, (_, value) in zip(ours.values(), fresh, strict=True):
            tensor.copy_(value)
    else:
        with _start.seeded(seed + expert):
            _start.reset(f"expert {expert}", module)
