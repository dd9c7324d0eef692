"""Numbers that show whether ranks hold equal tensors, and a way to read them with no wait."""

import collections
import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

SAMPLE = 128
"""How many of a tensor's values make its fingerprint."""
TOLERANCE = 256
LAG = 2
"""How many calls late a GPU's numbers are read. By then it has long been done with them."""

_PRIME = 2654435761
_TRUSTED_BITS = {8: 32, 4: 16}
"""By a value's bytes, the bits of a tensor's size that rounding is not expected to reach."""


def fingerprint(tensors: Sequence[Tensor]) -> Tensor:
    """An int64 for each tensor, from a fixed sample of its values. It is on a GPU if any is."""
    values = samples(tensors)
    return (values.view(torch.int32) * _factors(values.device)).sum(1)


def measure(tensors: Sequence[Tensor]) -> Tensor:
    """Likewise, but tensors that differ only by rounding get numbers within ``TOLERANCE``.

    Replicas need that: an optimizer's last bits depend on the processor and its threads.
    """
    values = samples(tensors)
    norms = torch.linalg.vector_norm(values, dim=1).clamp_(1e-150, 1e150)
    signs = _factors(values.device)[:SAMPLE].sign()
    sizes = ((values * signs).sum(1) / norms + norms.log()).nan_to_num_(0, 0, 0)
    units = [TOLERANCE << _TRUSTED_BITS.get(it.dtype.to_real().itemsize, 9) for it in tensors]
    scales = torch.tensor(units, dtype=torch.int64, device="cpu")
    return torch.mul(sizes, scales.to(sizes.device, non_blocking=True)).long()


@torch.no_grad()
def samples(tensors: Sequence[Tensor]) -> Tensor:
    """``[n, SAMPLE]`` finite float64 values from fixed places, on a GPU if any tensor is."""
    place = next((it.device for it in tensors if it.is_cuda), torch.device("cpu"))
    if not tensors:
        return torch.empty((0, SAMPLE), dtype=torch.float64, device=place)
    return torch.stack([_sample(it, place) for it in tensors]).nan_to_num_()


def _sample(tensor: Tensor, place: torch.device) -> Tensor:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    if not plain or tensor.is_meta or not tensor.numel():
        return torch.zeros(SAMPLE, dtype=torch.float64, device=place)
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    elif tensor.itemsize == 1:  # `take` knows no float8.
        tensor = tensor.view(torch.uint8)
    values = tensor.take(_places(tensor.numel(), tensor.device))
    return values.to(place, torch.float64, non_blocking=True)


@functools.lru_cache(maxsize=1024)
def _places(size: int, device: torch.device) -> Tensor:
    return torch.arange(SAMPLE, device=device) * _PRIME % size


@functools.cache
def _factors(device: torch.device) -> Tensor:
    return torch.full((2 * SAMPLE,), _PRIME, device=device).cumprod(0)


class Late:
    """Brings a series of tensors to the host, without holding up the GPU that computes them."""

    def __init__(self) -> None:
        self._coming: collections.deque[tuple[Tensor, torch.cuda.Event]] = collections.deque()

    def swap(self, value: Tensor) -> Tensor | None:
        """A host tensor itself. For one on a GPU, that of ``LAG`` calls ago, or at first None."""
        if not value.is_cuda:
            return value
        copy = value.to("cpu", non_blocking=True)  # To pinned memory.
        self._coming.append((copy, torch.cuda.current_stream(value.device).record_event()))
        if len(self._coming) <= LAG:
            return None
        earlier, copied = self._coming.popleft()
        copied.synchronize()
        return earlier
