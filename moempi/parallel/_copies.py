"""Turn the experts that tokens name into physical experts, where some have copies."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from moempi.devices._buffer import Buffer
from moempi.devices._device import Device
from moempi.devices._dtypes import INT32, INT64, HostArray
from moempi.devices._limits import MAX_ROWS
from moempi.parallel._counts import EXPERTS
from moempi.parallel._cut import best_cut
from moempi.parallel._expert_map import ExpertMap
from moempi.parallel._inputs import Layer
from moempi.parallel._slots import upload_tables

if TYPE_CHECKING:
    from moempi.comm._collective import Collective


class Ranked(NamedTuple):
    """As much of a ``Counted`` as a cut needs."""

    position: Buffer
    sent: HostArray
    numbers: HostArray


def rank_slots(device: Device, firsts: ExpertMap, ids: Buffer) -> Ranked:
    """Count ``[T, K]`` ids, ten times as fast as ``count_routes``, which will check them later."""
    position, tally = device.kernels.rank_slots(ids.reshape((ids.size,)), firsts.num_experts)
    sent, by_rank = device.arrays.download(tally)[:-1], firsts.experts_by_rank
    numbers = np.zeros((firsts.size, EXPERTS + by_rank.shape[1]), INT64)
    numbers[:, EXPERTS:] = sent.take(by_rank)
    return Ranked(position.reshape(ids.shape), sent, numbers)


def choose(
    call: Collective, layer: Layer, ids: Buffer, position: Buffer, theirs: HostArray
) -> Buffer:
    """The physical experts for ``[T, K]`` ids, whose counts have gone to the first holders.

    Those tell each rank their experts' totals, and how many slots come before that rank's.
    """
    device, firsts, placement = call.device, layer.first_holders, layer.experts.placement
    width = firsts.experts_by_rank.shape[1]
    by_source = theirs[:, EXPERTS : EXPERTS + width]
    numbers = np.empty((firsts.size, 2, width), INT64)
    ends = np.add.accumulate(by_source)
    numbers[:, 0], numbers[:, 1] = ends[-1], ends - by_source
    told = call.swap(numbers.reshape(firsts.size, -1)).reshape(numbers.shape)
    totals, earlier = told[firsts.owner, :, firsts.local_index].T

    # In the joined order of all slots, by expert: where each run ends, and this rank's slots start.
    stops = np.add.accumulate(best_cut(placement, totals).lengths)
    stops -= (np.add.accumulate(totals) - totals + earlier)[placement.expert]
    # A position is an int32, but all ranks' slots together may be more.
    stops = np.minimum(np.maximum(stops, 0), MAX_ROWS)
    first, count, bounds = upload_tables(device, placement.first, placement.num_copies, stops)
    chosen = device.arrays.empty(ids.shape, INT32)
    device.kernels.pick_copies(ids, first, count, chosen, runs=(position, bounds))
    return chosen
