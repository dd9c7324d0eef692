"""A Mixture-of-Experts layer as a module."""

import copy
import math
import numbers
import weakref
from collections.abc import Callable
from typing import Any, Self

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
from moempi.torch._followers import owner_of
from moempi.torch._gate import topk_gate
from moempi.torch._grouped import GroupedSwiGLU, holder_of
from moempi.torch._holders import apply_apart, hold, holdings, note_as_given
from moempi.torch._losses import Routed, refusing_gradients
from moempi.torch._make import Maker
from moempi.torch._monitor import Monitor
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
from moempi.torch._rebalance import Optimizers, rebalance
from moempi.torch._router import let_one_choice_learn, logits_of
from moempi.torch._state_dict import IN_MOE, keep_own_experts

_GATE_OPTIONS = tuple(name for name in DEFAULTS if name != "bias")
_DISPATCH_OPTIONS = ("capacity", "drop", "fp8")
_OPTIONS = (*_GATE_OPTIONS, "bias", *_DISPATCH_OPTIONS)
_Seen = weakref.WeakKeyDictionary[torch.optim.Optimizer, None]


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
            self._monitor, self._spare_slots = Monitor(self), None
            self._routed: Routed | None = None
            self._replayed: Routed | None = None
            """The last call, as activation checkpointing has repeated it."""
            self._source: Callable[[], MoE | None] = _nothing
            """Gives the module that this is a copy of."""
            self._optimizers: _Seen = weakref.WeakKeyDictionary()
            """Those that ``rebalance`` has met, since a rank may lose all of their parameters."""

            # A model on the meta device starts in reset_parameters, from the same generator.
            deferred = any(it.is_meta for it in self.parameters())
            with torch.random.fork_rng([], enabled=deferred):
                self._seed = self._start_replicas("MoE", _start.tensors_of(self))
            self._maker = None if make_expert is None else Maker(make_expert, deferred)
            if make_expert is not None:
                made = {str(it): self._new_expert(it) for it in ep.local_experts}
                self.experts = SeparateExperts(made)
            elif experts is not None:
                self.add_module(name := name_for(experts, ep.local_experts), experts)
                if name != "experts":
                    vars(self)["experts"] = experts
            hold(self.experts, ep, self)
            add_up(state, "MoE", [])
        self._monitor.take_name(state)
        self.register_load_state_dict_post_hook(_after_loading)  # type: ignore[no-untyped-call]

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

    def _new_expert(self, expert: int) -> nn.Module:
        return holder_of() if self._maker is None else self._maker.make(expert, self._seed)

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
            if self._maker is not None:
                for name, expert in experts.named_children():
                    self._maker.restart(expert, int(name), seed)
            elif self.ep.local_experts and not isinstance(experts, GroupedSwiGLU):
                with _start.seeded(seed + self.ep.local_experts[0]):
                    _start.reset("experts", experts)
            note_as_given(experts)
            add_up(state, operation, [])
        self._routed, self._monitor.load[:], self._monitor.rows[:] = None, 0, 0
        self._monitor.restart_audits()

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        """As for any module, but ``fn`` draws each expert's values under a seed of its own."""
        for child in self.children():
            if child is self.experts:
                apply_apart(child, fn)
            else:
                child.apply(fn)
        fn(self)
        return self

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """The layer's output for ``[..., H]`` tokens, in their shape and dtype.

        Args:
            mask: ``[...]`` bool or integer, False or 0 at padding. That goes to no expert, adds to
                no load or loss, and gets an output of zero.
        """
        traceable = isinstance(x, Tensor) and x.dtype in SUMMABLE and self._maker is None
        if not (traceable and torch.compiler.is_compiling()):
            return self._eager_forward(x, mask)
        out, vars(self)["_routed"] = self._compute(x, mask)
        return out

    @eager
    def _eager_forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        with errors_shared(state_of_layer(self.ep), "MoE"):
            out, routed = self._compute(x, mask)
        if not recomputing():
            vars(self)["_routed"], vars(self)["_replayed"] = routed, None
        else:  # Only a reentrant checkpoint uses the second graph, and frees it.
            vars(self)["_replayed"] = routed if self._monitor.untracked else routed.detached(True)
        return out

    def _compute(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Routed]:
        _check_inputs(x, mask, self.hidden_size)
        tokens = x.reshape(-1, self.hidden_size)
        padding = None if mask is None else (mask == 0).reshape(-1, 1)
        if padding is not None:  # It may hold NaN, which would reach the weights' gradients.
            tokens = tokens.masked_fill(padding, 0)
        logits = logits_of(self.router, tokens, self.ep.num_experts)
        ids, weights, scores = topk_gate(logits, self.k, bias=self.bias, **self._gate_options)
        sigmoid = self._gate_options.get("score") == "sigmoid"
        if self.k == 1 and self._gate_options.get("normalize", True) and logits.requires_grad:
            weights = let_one_choice_learn(weights, logits, ids, sigmoid)
        if padding is not None:
            ids = ids.masked_fill(padding, -1)

        options = dict(self._dispatch_options)
        request = Request(self.ep, tokens, ids, weights, options.pop("fp8", False), options)
        shared = None if self.shared_expert is None else lambda: self._run_shared(tokens)
        out, load = round_trip(request, self._monitor, self._run_experts, shared, self._chunks)
        if padding is not None and shared is not None:
            out = out.masked_fill(padding, 0)
        # To autograd this is no view, which would lose FSDP's hook when it is written to.
        out = torch.ops.aten._unsafe_view(out, x.shape)
        sizes = ids.shape[1], state_of_layer(self.ep).size
        return out, Routed(logits, scores, padding, load, *sizes, sigmoid).with_aux_loss()

    def _run_experts(self, batch: Batch) -> Tensor:
        return like_rows("experts", self.experts(batch), batch.x)

    def _run_shared(self, tokens: Tensor) -> Tensor:
        module: Any = self.shared_expert
        # It may write to its input, which the router has saved and the dispatch may be reading.
        return like_rows("shared_expert", module(tokens.clone()), tokens)

    @property
    def aux_loss(self) -> Tensor:
        """The last call's balancing loss, ``E * sum(f * p)``, which is 1 at an even load.

        ``f`` is each expert's share of all ranks' slots, before drops. ``p`` is its share of each
        token's scores, summed over this rank's tokens and divided by the mean number of tokens on a
        rank. The mean of this loss over the ranks is that of one process with all tokens.
        """
        return self._loss(z=False)

    @property
    def z_loss(self) -> Tensor:
        """The last call's ``logsumexp(logits) ** 2``, averaged over tokens like ``aux_loss``."""
        return self._loss(z=True)

    def _loss(self, z: bool) -> Tensor:
        routed = self._routed
        if not torch.compiler.is_compiling() and recomputing():
            routed = self._replayed or routed
        if routed is None:
            return torch.zeros((), device="cpu")
        loss: Tensor = routed.z_loss() if z else routed.aux_loss
        lost = torch.is_grad_enabled() and not loss.requires_grad and self._monitor.untracked
        return refusing_gradients(loss) if lost else loss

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
            signature: dict[str, object] = {
                "number_of_experts": self.ep.num_experts,
                "rate": float(rate),
            }
            signature["module"] = self._monitor.name if own.size == state.size else ""
            load = add_up(state, "update_bias", self._monitor.load * (own.rank == 0), signature)
        self.bias = _widened(self.bias)
        signs = torch.from_numpy(np.sign(load.sum() - load * len(load)))
        self.bias.add_(signs.to(self.bias), alpha=float(rate))
        self._monitor.load[:], self._monitor.bias_is_new = 0, True

    @eager
    def rebalance(self, optimizer: Optimizers = None, *, spare_slots: int | None = None) -> None:
        """Collective: place the experts by this module's load since the last time, and move them.

        If any moves, the module gets a new ``ep``. Its optimizers follow, and so do its copies that
        none trains, such as a weight average. After an error all are as they were. Call this
        between steps.

        Args:
            optimizer: One that trains the experts, or a list of them. Those that have any of the
                module's parameters on every rank are found without being named.
            spare_slots: As for ``balance_experts``; by default as before. With 0, experts lose any
                copies.
        """
        inference = any(it.is_inference() for it in self.parameters())
        with torch.inference_mode(inference), torch.no_grad():
            rebalance(self, optimizer, spare_slots)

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

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        keep_own_experts(self, self.ep, IN_MOE, state_dict, prefix, rest[2])
        for name, _ in self.router.named_parameters():
            if (source := owner_of(state_dict.get(f"{prefix}router.{name}"), self)) is not None:
                self._source = weakref.ref(source)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy has its own weights, the same ``ep``, and no part in the last call's graph."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        own = dict.fromkeys(["_compiled_call_impl", "_monitor", "_optimizers", "_replayed"])
        own["_routed"] = None if self._routed is None else self._routed.detached()
        twin.__dict__ = copy.deepcopy(self.__dict__ | own, memo)
        twin._monitor, twin._source = Monitor(twin, self._monitor), weakref.ref(self)
        twin._optimizers = weakref.WeakKeyDictionary()
        hold(twin.experts, twin.ep, twin)
        holdings[twin.experts].given = holdings[self.experts].given
        return twin


def _nothing() -> None:
    return None


def _after_loading(module: MoE, _: object) -> None:
    note_as_given(module.experts)
    module._monitor.restart_audits()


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
