"""A router's auxiliary losses. The mean of each over the ranks is one process's."""

from typing import NamedTuple

import torch
from torch import Tensor

_FAINT = 2.0**-60


class Routed(NamedTuple):
    """What a ``MoE``'s call has found out about its T tokens."""

    logits: Tensor
    scores: Tensor
    padding: Tensor | None
    """``[T, 1]`` bool."""
    load: Tensor
    """``[E]`` all ranks' slots, on the host."""
    k: int
    ranks: int
    sigmoid: bool

    def balancing_loss(self) -> Tensor:
        scores, (slots, tokens_a_rank) = self.scores, self._totals()
        factors = self.load * (torch.full_like(slots, len(self.load)) / slots / tokens_a_rank)
        if self.sigmoid:
            scores = self._sigmoid_shares()
        factors = factors.to(scores.dtype).to(scores.device, non_blocking=True)
        return (self._real(scores).sum(0) * factors).sum()

    def z_loss(self) -> Tensor:
        squares = self.logits.logsumexp(-1, keepdim=True).square()
        return self._real(squares).sum() / self._totals()[1].to(squares.dtype)

    def detached(self) -> "Routed":
        return self._replace(logits=self.logits.detach(), scores=self.scores.detach())

    def _sigmoid_shares(self) -> Tensor:
        """Each score over its token's sum. Tiny ones may underflow, but are as ``e ** x``."""
        total = self.scores.sum(-1, keepdim=True)
        faint = total < _FAINT
        of_faint = self.logits.where(faint, 0).softmax(-1, dtype=total.dtype)
        return of_faint.where(faint, self.scores / total.clamp_min(_FAINT))

    def _totals(self) -> tuple[Tensor, Tensor]:
        """All slots, and the mean number of tokens on a rank."""
        slots = self.load.sum(dtype=torch.float64).clamp_min(1)
        return slots, slots / self.k / self.ranks

    def _real(self, values: Tensor) -> Tensor:
        return values if self.padding is None else values.masked_fill(self.padding, 0)
