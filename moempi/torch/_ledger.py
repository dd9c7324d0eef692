"""Whether an expert's gradient is still a sum over the ranks' losses, or already their mean.

A backward pass adds to an expert's ``grad`` the sum, over the layer's ranks, of what their losses
ask of this copy. Averaging turns that into a mean. If another backward pass follows, the mean is
first turned back, so averaging may be done after every micro-batch, or twice.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from moempi.comm._state import GroupState

UNAVERAGED = (
    "the experts' gradients are still sums over the ranks; call moempi.torch.average_gradients("
    "model) after the backward pass"
)


class Account:
    """What is known of one parameter's gradient."""

    def __init__(self, parameter: Tensor, state: GroupState) -> None:
        self._parameter = weakref.ref(parameter, functools.partial(_accounts.pop, id(parameter)))
        self.state = state
        """The ranks that the layer is spread over."""
        self.owed = False
        """Whether a backward pass has reached it since it was averaged."""
        self.mean_of = 0
        """If it is a mean, of how many ranks' losses."""
        self.factor = 1.0
        """What turns that mean back into this copy's share of the sum."""
        self.stepped = False
        """Whether an optimizer has ever updated the parameter."""
        parameter.register_hook(self)  # type: ignore[no-untyped-call]

    def __call__(self, _: Tensor | None = None) -> None:
        """Make the gradient a sum again, before more is added to it."""
        grad = getattr(self._parameter(), "grad", None)
        if self.mean_of and self.factor != 1 and grad is not None:
            grad.detach().mul_(self.factor)
        self.owed, self.mean_of = True, 0

    def settle(self, ranks: int, factor: float) -> None:
        self.owed, self.mean_of, self.factor = False, ranks, factor


_accounts: dict[int, Account] = {}
"""By a live parameter's id, which is ten times as quick to look up as a weak key."""


def account_of(parameter: Tensor) -> Account | None:
    return _accounts.get(id(parameter))


def open_account(parameter: Tensor, state: GroupState) -> Account | None:
    """The parameter's account. One that has never needed gradients has none."""
    account = _accounts.get(id(parameter))
    if account is None and parameter.requires_grad and not parameter.is_inference():
        account = _accounts[id(parameter)] = Account(parameter, state)
    return account


def is_mean(parameter: Tensor, ranks: int | None = None) -> bool:
    """Whether its gradient has been averaged, and if given over so many ``ranks``."""
    account = _accounts.get(id(parameter))
    return account is not None and account.mean_of > 0 and ranks in (None, account.mean_of)


def first_owed(parameters: Iterable[Tensor]) -> Account | None:
    """That of a parameter whose gradient would be wrong to use. Only then is a GPU waited for."""
    for parameter in parameters:
        account = _accounts.get(id(parameter))
        owed = account is not None and account.owed and account.state.size > 1
        if owed and parameter.grad is not None and parameter.grad.any():
            return account
    return None
