"""What a framework's adapter needs of a layer, beyond the public calls."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from moempi.devices._buffer import Array
from moempi.devices._dtypes import HostArray
from moempi.parallel._backward import NOT_KEPT, CombineBackward, DispatchBackward
from moempi.parallel._combine import Combine
from moempi.parallel._dispatch import Dispatch
from moempi.parallel._inputs import Layer
from moempi.parallel._plan import Handle

if TYPE_CHECKING:
    from moempi.comm._work import Task


class LayerInterface:
    """Each call is a ``Task``, whose making checks and takes the arguments.

    The adapter runs or starts it on ``state``, and may add to its signature and its flags.
    """

    def __init__(self, layer: Layer) -> None:
        self._layer, self.state = layer, layer.state
        self.name = str(layer.signature.values["layer"])
        """The same on all ranks, and different for each of the group's layers."""
        self.holders = layer.experts.placement.holders()
        """Each expert's ranks, ascending."""
        self.has_copies = layer.experts.placement.has_copies
        self.nodes = layer.experts.node_of
        """``[W]`` each rank's node."""

    def dispatch(
        self,
        x: Array,
        topk_idx: Array,
        topk_weights: Array,
        *,
        copy: bool = False,
        counted: bool = True,
        totals: HostArray | None = None,
        **options: Any,
    ) -> Task[Any]:
        """A dispatch with ``options``.

        Args:
            copy: Whether the caller may write to the inputs before the task has run.
            counted: Whether the slots add to the layer's load.
            totals: ``[E + n]`` int64, on all ranks or on none; the signature must settle n. The
                first E are zeros, and become all ranks' slots before drops. Each of the rest
                becomes the bitwise or of all ranks' values. This adds no round.
        """
        task = Dispatch(self._layer, x, topk_idx, topk_weights, **options)
        task.counted, task.load = counted, totals
        return task.copy_inputs() if copy else task

    def combine(self, y: Array, handle: Handle, weighted: bool, *, copy: bool = False) -> Task[Any]:
        task = Combine(self._layer, y, handle, weighted)
        return task.copy_inputs() if copy else task

    def dispatch_backward(self, grad_rows: Array, handle: Handle) -> Task[Any]:
        return DispatchBackward(self._layer, grad_rows, handle, None)

    def combine_backward(self, grad_out: Array, y: Array | None, handle: Handle) -> Task[Any]:
        """``y`` is None for a combine without weights, where each row gets its token's gradient."""
        rows = NOT_KEPT if y is None else y
        return CombineBackward(self._layer, grad_out, rows, handle, y is not None)


def experts_of(handle: Handle) -> list[int]:
    """The ids of this rank's experts in a handle's layer. No GPU is waited for."""
    return handle.experts.local_experts
